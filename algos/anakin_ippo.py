"""Multi-agent and recurrent PPO (IPPO, MAPPO) for envs in JAX: `anakin_ppo.py` with agents and a memory.

IPPO: de Witt et al. 2020, arxiv.org/abs/2011.09533
MAPPO, with --centralized-critic: Yu et al. 2021, arxiv.org/abs/2103.01955
Anakin: Hessel et al. 2021, arxiv.org/abs/2104.06272

    host: log, evaluate, save <--> each device: vmap over seeds (loop over cycles (rollout, updates))
                                   on its share of the seeds and envs, with gradients averaged

An env for one agent is a team of one, so this is also Anakin's recurrent PPO.

    python algos/anakin_ippo.py --env-id jaxmarl/smax_2s3z --centralized-critic
    python algos/anakin_ippo.py --env-id MemoryChain-bsuite --num-seeds 8
    python algos/anakin_ippo.py --resume runs/NAME
"""

import functools
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.linen.initializers import orthogonal
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding

import cleanpod_utils as utils

AUTO = utils.AUTO  # a flag with this default takes its value from DEFAULTS, by the kind of env
Array = utils.Array
Metrics = dict[str, Array]  # by their tags in the log


@dataclass
class Args(utils.JaxArgs, utils.OpponentArgs, utils.RunArgs, utils.CnnArgs):  # env, seeds, devices, the run
    env_id: str = "jaxmarl/MPE_simple_spread_v3"  # of jaxmarl/, jumanji/ or pgx/, module:name, or a gymnax id
    preset: Literal["default", "gpu"] = "default"  # gpu: defaults that are large enough to keep one busy

    num_envs: utils.Count = AUTO  # per seed, over all devices
    num_steps: utils.Count = AUTO  # per env in a rollout, and as far as gradients reach back
    update_epochs: Annotated[int, (1, 10_000)] = AUTO  # passes over each rollout
    num_minibatches: utils.Count = AUTO  # updates in each pass
    learning_rate: utils.Positive = AUTO  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    gamma: utils.Fraction = 0.99  # discount; under a short time limit, as MPE has, 1 - 1 / that limit
    gae_lambda: utils.Fraction = 0.95  # 0 trusts the critic, 1 the rewards
    clip_coef: utils.Positive = AUTO  # how far the probability ratio may move from 1
    target_kl: utils.Positive | None = None  # take no step on a minibatch whose approx_kl is above this
    clip_vloss: bool = False  # clip the value's change by the same amount
    ent_coef: utils.Weight = AUTO  # of the entropy bonus
    vf_coef: utils.Weight = 0.5  # of the value loss
    max_grad_norm: utils.Positive = AUTO  # longer gradients are scaled down to this
    norm_adv: bool = True  # centre each rollout's advantages, and divide them by their running deviation
    damp_outliers: bool = AUTO  # as CleanRL: standardise advantages per minibatch, and clip scaled rewards
    norm_obs: bool = AUTO  # standardise vector observations by their running moments
    norm_reward: bool = AUTO  # divide rewards by the running deviation of the discounted return
    team_reward: bool = AUTO  # learn from the sum of all agents' rewards; by default in a cooperative env
    policy_per_agent: bool = False  # each has its own networks and optimiser, instead of sharing
    centralized_critic: bool = False  # MAPPO: the critic also sees the env's state, or all observations
    shared_torso: bool = AUTO  # the critic reads only the memory; by default unless it is centralised
    hidden_sizes: tuple[utils.Size, ...] = AUTO  # of a torso on vectors
    cell: Literal["gru", "lstm", "none"] = "gru"  # the recurrent layer, after the policy's torso
    recurrent_size: utils.Size = 64  # units in that layer
    head_sizes: tuple[utils.Size, ...] = (64,)  # of the policy's and the critic's own layers after it
    relu: bool = True  # in those, instead of tanh
    init_std: utils.Positive = AUTO  # the first deviation of a continuous action, whose bounds are -1 and 1


DEFAULTS = {
    "kind":             ("pixels",  "discrete", "continuous"),
    "total_timesteps":  (3_000_000, 3_000_000,  1_000_000),
    "num_envs":         (8,         64,         16),
    "num_steps":        (128,       32,         128),
    "update_epochs":    (4,         2,          10),
    "num_minibatches":  (4,         4,          4),
    "learning_rate":    (2.5e-4,    2e-3,       1e-3),
    "clip_coef":        (0.1,       0.2,        0.2),
    "damp_outliers":    (True,      False,      False),
    "max_grad_norm":    (0.5,       5.0,        5.0),
    "ent_coef":         (0.01,      0.01,       0.0),
    "norm_reward":      (True,      True,       True),
    "hidden_sizes":     ((64,),     (64,),      (64,)),
    "checkpoint_every": (200_000,   200_000,    200_000),
    "eval_every":       (200_000,   200_000,    200_000),
}  # fmt: skip
PRESETS = {  # what each changes of the defaults
    "gpu": dict(  # JaxMARL's settings for IPPO on SMAX
        total_timesteps=10_000_000,
        num_envs=128,
        num_steps=128,
        update_epochs=4,
        num_minibatches=4,
        learning_rate=4e-3,
        clip_coef=0.05,
        max_grad_norm=0.25,
        hidden_sizes=(128,),
        recurrent_size=128,
        head_sizes=(128,),
        checkpoint_every=1_000_000,
        eval_every=1_000_000,
    ),
}


# ------------------------------------------------------------------------------------------- Networks


class Categorical(NamedTuple):
    """Makes K independent choices among A options each. K is 1 unless the action has several parts."""

    logits: Array  # [B, K, A]; an action is an index for each choice, [B, K]

    def sample(self, gumbel_noise: Array) -> Array:
        return jnp.argmax(self.logits + gumbel_noise.reshape(-1, *self.logits.shape[1:]), axis=-1)

    def log_prob(self, action: Array) -> Array:
        chosen = action[..., None] == jnp.arange(self.logits.shape[-1])
        return jnp.where(chosen, jax.nn.log_softmax(self.logits), 0).sum((1, 2))

    def entropy(self) -> Array:
        log_probs = jax.nn.log_softmax(self.logits)
        return -(jnp.exp(log_probs) * log_probs).sum((1, 2))


class Gaussian(NamedTuple):
    mean: Array  # [B, A]; the env's bounds are at -1 and 1
    log_std: Array  # [A]
    mask: Array  # [B, A]: the numbers that this agent's action has

    def sample(self, normal_noise: Array) -> Array:
        return self.mean + jnp.exp(self.log_std) * normal_noise

    def log_prob(self, action: Array) -> Array:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return -(z**2 / 2 + self.log_std + math.log(2 * math.pi) / 2).sum(-1, where=self.mask)

    def entropy(self) -> Array:
        return (self.mask * (self.log_std + math.log(2 * math.pi * math.e) / 2)).sum(-1)


class Encoder(nn.Module):
    hidden_sizes: tuple[int, ...]
    relu: bool
    dtype: type = jnp.float32  # of the CNN's arithmetic. Its parameters and its output are always float32

    @nn.compact
    def __call__(self, obs: utils.Obs) -> Array:
        """Maps images [B, H, W, C], vectors [B, D] or both to features [B, F]."""
        init = orthogonal(math.sqrt(2))
        features = []
        if obs.image is not None:
            conv = functools.partial(nn.Conv, padding="VALID", kernel_init=init, dtype=self.dtype)
            # The Nature CNN covers 36 + 8k pixels each way, as 84 are. It would be blind to any left over.
            margins = [(0, max(36 - size, (36 - size) % 8)) for size in obs.image.shape[1:3]]
            x = nn.relu(conv(32, (8, 8), strides=4, padding=margins)(obs.image / 255))
            x = nn.relu(conv(64, (4, 4), strides=2)(x))
            x = nn.relu(conv(64, (3, 3), strides=1)(x))
            x = nn.relu(nn.Dense(512, kernel_init=init, dtype=self.dtype)(x.reshape(len(x), -1)))
            features.append(jnp.float32(x))
        if obs.vector is not None:
            x = obs.vector
            for size in self.hidden_sizes:
                x = nn.Dense(size, kernel_init=init)(x)
                x = nn.relu(x) if self.relu else nn.tanh(x)
            features.append(x)
        return jnp.hstack(features)


def lstm_step(memory: Array, drive: Array, own: Array) -> Array:
    """Advances a memory [output | cell] by a step. The gates sum the input's `drive` and its `own`."""
    _, cell = jnp.split(memory, 2, axis=-1)
    write, keep, new, show = jnp.split(drive + own, 4, axis=-1)
    cell = nn.sigmoid(keep + 1) * cell + nn.sigmoid(write) * nn.tanh(new)  # + 1: it starts out remembering
    return jnp.hstack([nn.sigmoid(show) * nn.tanh(cell), cell])


def gru_step(memory: Array, drive: Array, own: Array) -> Array:
    read, keep, new = jnp.split(drive, 3, axis=-1)
    own_read, own_keep, own_new = jnp.split(own, 3, axis=-1)
    keep = nn.sigmoid(keep + own_keep + 1)
    return keep * memory + (1 - keep) * nn.tanh(new + nn.sigmoid(read + own_read) * own_new)


class Recurrent(nn.Module):
    cell: str
    size: int

    @nn.compact
    def __call__(self, x: Array, first: Array, memory: Array) -> tuple[Array, Array]:
        """Maps inputs [T * B, F] and a memory [B, M] to the outputs and the memory after them."""
        cell, gates = (lstm_step, 4) if self.cell == "lstm" else (gru_step, 3)
        drives = nn.Dense(gates * self.size, kernel_init=orthogonal())(x)  # for all steps at once
        kernel = self.param("recurrent_kernel", orthogonal(), (self.size, gates * self.size))

        def step(memory: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            drive, first = now
            memory = jnp.where(first[:, None], 0, memory)
            memory = cell(memory, drive, memory[:, : len(kernel)] @ kernel)
            return memory, memory[:, : self.size]

        by_time = drives.reshape(-1, len(memory), gates * self.size), first.reshape(-1, len(memory))
        memory, outputs = lax.scan(step, memory, by_time)
        return utils.merge_axes(outputs), memory


class ActorCritic(nn.Module):
    num_actions: int
    discrete: bool
    own_size: int  # the policy sees this much of a vector, and the critic all
    own_channels: int  # of an image; the critic sees the others, if there are any
    shared_torso: bool
    hidden_sizes: tuple[int, ...]
    cell: str
    recurrent_size: int
    head_sizes: tuple[int, ...]
    relu: bool
    policy_per_agent: bool  # then each array of the learner's state has the agents as its first axis
    dtype: type = jnp.float32

    @nn.compact
    def __call__(
        self, obs: utils.Obs, first: Array, memory: Array
    ) -> tuple[Categorical | Gaussian, Array, Array]:
        """Returns the action distribution, the value and the last memory, for observations [T * B].

        A row is one agent's. Its memory [B, M] is cleared where a step is the `first` of an episode.
        """
        own = obs._replace(vector=obs.vector[:, : self.own_size])
        if obs.image is not None and obs.image.shape[-1] > self.own_channels:
            own = own._replace(image=obs.image[..., : self.own_channels])
            obs = obs._replace(image=obs.image[..., self.own_channels :])
        features = Encoder(self.hidden_sizes, self.relu, self.dtype)(own)
        for_critic = [] if self.shared_torso else [Encoder(self.hidden_sizes, self.relu, self.dtype)(obs)]
        if self.cell != "none":
            features, memory = Recurrent(self.cell, self.recurrent_size)(features, first, memory)
        if self.cell != "none" or self.shared_torso:
            for_critic.append(features)

        features = Encoder(self.head_sizes, self.relu)(utils.Obs(features))
        head = nn.Dense(self.num_actions, kernel_init=orthogonal(0.01), name="policy")(features)
        features = Encoder(self.head_sizes, self.relu)(utils.Obs(jnp.hstack(for_critic)))
        value = nn.Dense(1, kernel_init=orthogonal(1.0), name="value")(features)[:, 0]
        if not self.discrete:
            log_std = self.param("log_std", nn.initializers.zeros, (self.num_actions,))
            return Gaussian(head, log_std, obs.mask), value, memory
        return Categorical(masked_logits(head, obs.mask)), value, memory


def masked_logits(head: Array, mask: Array | None) -> Array:
    """Reshapes [B, K * A] to [B, K, A], and gives an illegal action no chance.

    Several choices always have a mask: it pads those with fewer options, and its shape gives A.
    """
    if mask is None:
        return head[:, None]
    return jnp.where(mask.reshape(head.shape), head, -1e9).reshape(len(head), -1, mask.shape[-1])


def build_network(args: Args, spaces: utils.TeamSpaces, training: bool = True) -> ActorCritic:
    dtype = jnp.bfloat16 if args.bfloat16 and training else jnp.float32  # so it plays alike on any machine
    return ActorCritic(
        spaces.num_actions,
        spaces.discrete,
        spaces.own_size,
        spaces.own_channels,
        args.shared_torso,
        args.hidden_sizes,
        args.cell,
        args.recurrent_size,
        args.head_sizes,
        args.relu,
        args.policy_per_agent,
        dtype,
    )


def blank_memory(network: ActorCritic, *leading: int) -> Array:
    size = network.recurrent_size * (2 if network.cell == "lstm" else 1)
    return None if network.cell == "none" else np.zeros((*leading, size), np.float32)


# ---------------------------------------------------------------------------------------------- Maths


class Policy(NamedTuple):
    """Holds all that acting needs."""

    params: optax.Params
    obs_moments: utils.Moments | None


class Rollout(NamedTuple):
    """Holds T steps of N agents in each of B envs, [T, B, N, ...]."""

    obs: utils.Obs  # not yet prepared. Its mask allows nothing to an opponent, or an agent that has left
    first: Array  # of an episode
    memory: Array  # [1, B, N, M]: only that before the first step
    action: Array
    log_prob: Array  # under the policy that acted
    value: Array
    next_value: Array  # of what the action led to, even at a time limit; meaningless after a termination
    reward: Array
    terminated: Array
    truncated: Array  # by a time limit
    return_so_far: Array  # discounted, for scaling rewards


class Batch(NamedTuple):
    """Holds N whole sequences to learn from, [T * N, ...]."""

    obs: utils.Obs  # prepared
    first: Array
    memory: Array  # [N, M], before each
    action: Array
    log_prob: Array
    value: Array
    advantage: Array
    target: Array


def is_present(obs: utils.Obs, axes: int = 1) -> Array:
    """Returns whether each agent is in its episode, for observations with so many leading axes."""
    return obs.mask.reshape(*obs.mask.shape[:axes], -1).any(-1)


def present_mean(x: Array, obs: utils.Obs) -> Array:
    """Averages over the rows whose agent is present. Its mean over the learner devices covers them all."""
    share = jnp.maximum(lax.pmean(is_present(obs).mean(), "learner"), 1e-9)
    return jnp.where(is_present(obs), x, 0).mean() / share


def gae(rollout: Rollout, gamma: float, gae_lambda: float) -> Array:
    """Returns A_t = delta_t + gamma lambda A_t+1, with delta_t = r_t + gamma V(s_t+1) - V(s_t). [T, B]

    A termination has no future value; a time limit has. Either one ends the sum.
    """
    delta = rollout.reward + gamma * jnp.where(rollout.terminated, 0, rollout.next_value) - rollout.value
    decay = jnp.where(rollout.terminated | rollout.truncated, 0, gamma * gae_lambda)

    def step_back(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, decay = now
        advantage = delta + decay * later
        return advantage, advantage

    _, advantages = lax.scan(step_back, jnp.zeros_like(delta[0]), (delta, decay), reverse=True)
    return advantages


# In compiled code `args` is `utils.traced(args)`, whose floats are traced: use jnp.where on them, not `if`.
def ppo_loss(dist: Categorical | Gaussian, value: Array, batch: Batch, args: Args) -> tuple[Array, Metrics]:
    """Returns -min(ratio A, clip(ratio) A) + vf_coef (V - target)^2 / 2 - ent_coef H, and its metrics."""
    mean = functools.partial(present_mean, obs=batch.obs)
    log_ratio = dist.log_prob(batch.action) - batch.log_prob
    ratio = jnp.exp(log_ratio)
    clipped_ratio = jnp.clip(ratio, 1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -mean(jnp.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage))

    error = (value - batch.target) ** 2
    if args.clip_vloss:
        clipped_value = jnp.clip(value, batch.value - args.clip_coef, batch.value + args.clip_coef)
        error = jnp.maximum(error, (clipped_value - batch.target) ** 2)
    value_loss = mean(error) / 2

    entropy = mean(dist.entropy())
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": mean(ratio - 1 - log_ratio),
        "losses/clipfrac": mean(ratio != clipped_ratio),
    }


# ---------------------------------------------------------------------------------------------- Actor


class Carried(NamedTuple):
    """Holds what each agent keeps from one rollout to the next, [B, N, ...]."""

    memory: Array
    return_so_far: Array


class Acted(NamedTuple):
    value: Array
    log_prob: Array
    action: Array
    memory: Array  # after the step


def noise_of(spaces: utils.TeamSpaces) -> utils.Noise:
    return utils.Noise("gumbel" if spaces.discrete else "normal", (len(spaces.agents), spaces.num_actions))


def act(
    network: ActorCritic, policy: Policy, obs: utils.Obs, first: Array, memory: Array, noise: Array
) -> Acted:
    """Chooses an action for each agent in each env, [B, N, ...]."""

    def act_in_rows(params: optax.Params, obs: utils.Obs, first: Array, memory: Array, noise: Array) -> Acted:
        dist, value, memory = network.apply(params, obs, first, memory)
        action = dist.sample(noise)
        return Acted(value, dist.log_prob(action), action, memory)

    inputs = utils.prepare(obs, policy.obs_moments), first, memory, noise
    if network.policy_per_agent:  # not by vmap, whose convolutions convert wrongly to ONNX
        agents = range(noise.shape[1])
        each = [act_in_rows(utils.take(policy.params, n), *utils.take(inputs, np.s_[:, n])) for n in agents]
        return jax.tree.map(lambda *x: jnp.stack(x, axis=1), *each)
    acted = act_in_rows(policy.params, *utils.merge_axes(inputs))
    return jax.tree.map(lambda x: x.reshape(*noise.shape[:2], *x.shape[1:]), acted)


def as_one_team(rollout: Rollout) -> Rollout:
    """Gives each agent the sum of all rewards, until the last one's episode ends.

    For one that has left, the mean value of those that stay stands in: they all foresee the same return.
    """
    left = rollout.terminated
    ended = (left | rollout.truncated).all(-1, keepdims=True)
    stayers = jnp.maximum((~left).sum(-1, keepdims=True), 1)
    stand_in = rollout.next_value.sum(-1, keepdims=True, where=~left) / stayers
    value = rollout.value.at[1:].set(jnp.where((left & ~ended)[:-1], stand_in[:-1], rollout.value[1:]))
    terminated = left & left.all(-1, keepdims=True)
    return rollout._replace(
        value=value,
        next_value=jnp.where(left, stand_in, rollout.next_value),
        reward=jnp.broadcast_to(rollout.reward.sum(-1, keepdims=True), left.shape),
        terminated=terminated,
        truncated=rollout.truncated | ended & ~terminated,
    )


def own_envs(x: Array) -> Array:
    """Picks this device's envs from an array [T, B, ...], so that the layout cannot change what is drawn."""
    count = x.shape[1] // lax.axis_size("learner")
    return lax.dynamic_slice_in_dim(x, count * lax.axis_index("learner"), count, axis=1)


def collect(
    args: Args, env: utils.JaxEnv, network: ActorCritic, policy: Policy, envs: utils.JaxEnvs, key: Array
) -> tuple[utils.JaxEnvs, Rollout, Metrics]:
    """Returns the envs after a rollout, the rollout, and the scores of the episodes that ended in it."""

    def advance(carry: tuple[utils.JaxEnvs, Array], drawn: utils.Tree) -> tuple[utils.Tree, utils.Tree]:
        envs, memory = carry
        for_envs, noise = drawn
        first = jnp.broadcast_to(envs.length[:, None] == 0, noise.shape[:2])
        acted = act(network, policy, envs.obs, first, memory, noise)
        after, step, episodes = env.advance(for_envs, envs, acted.action)
        return (after, acted.memory), (envs.obs, first, acted, step._replace(obs=utils.Obs()), episodes)

    env_key, noise_key = jax.random.split(key)
    for_envs = env.draw(env_key, args.num_steps, args.num_envs, own_envs)  # keys, and first states
    noises = own_envs(noise_of(env.spaces).draw(noise_key, args.num_steps, args.num_envs))
    (envs, memory), (obs, first, acted, step, episodes) = lax.scan(
        advance, (envs, envs.carried.memory), (for_envs, noises)
    )
    # What each step led to is valued with the memory that the step left.
    following = utils.merge_axes((step.final_obs, jnp.zeros_like(first), acted.memory, noises))
    rollout = Rollout(
        obs=obs,
        first=first,
        memory=utils.take(envs.carried.memory, None),
        action=acted.action,
        log_prob=acted.log_prob,
        value=acted.value,
        next_value=act(network, policy, *following).value.reshape(first.shape),
        reward=step.reward,
        terminated=step.terminated,
        truncated=step.truncated,
        return_so_far=None,  # filled in below
    )
    if args.team_reward:
        rollout = as_one_team(rollout)
    ended = rollout.terminated | rollout.truncated
    carried, so_far = utils.returns_so_far(envs.carried.return_so_far, rollout.reward, ended, args.gamma)
    return envs._replace(carried=Carried(memory, carried)), rollout._replace(return_so_far=so_far), episodes


# -------------------------------------------------------------------------------------------- Learner


class LearnerState(NamedTuple):
    policy: Policy
    opt_state: optax.OptState
    advantage_moments: utils.Moments
    return_moments: utils.Moments | None
    key: Array


def make_optimizer(args: Args) -> optax.GradientTransformation:
    """Returns Adam without its learning rate. It works on one flat vector, which is faster."""
    clip = optax.clip_by_global_norm(args.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=1e-5)))


@functools.partial(jax.jit, static_argnames="spaces")
def init_state(args: Args, spaces: utils.TeamSpaces, key: Array) -> LearnerState:
    """Gives each agent its own normalisers, [N, ...], and with --policy-per-agent its own networks too."""
    network = build_network(args, spaces)
    obs = utils.channels_last(utils.merge_axes(spaces.blank_obs))
    agents = len(spaces.agents)

    def init_networks(key: Array) -> LearnerState:
        network_key, key = jax.random.split(key)
        params = network.init(network_key, obs, np.ones(agents, bool), blank_memory(network, agents))
        if not spaces.discrete:
            params["params"]["log_std"] += jnp.log(args.init_std)
        return LearnerState(
            Policy(params, None), make_optimizer(args).init(params), utils.no_moments(), None, key
        )

    # Not by vmap: batched QR factorisations can deadlock a CPU's threads.
    state = (
        lax.map(init_networks, jax.random.split(key, agents)) if args.policy_per_agent else init_networks(key)
    )
    policy = Policy(state.policy.params, utils.no_obs_moments(spaces.blank_obs) if args.norm_obs else None)
    return state._replace(
        policy=policy, return_moments=utils.no_moments((agents,)) if args.norm_reward else None
    )


def shuffle(key: Array, args: Args, total_rows: int) -> Array:
    """Returns this device's rows for each update, [updates, rows]. Each epoch uses each row once.

    The envs form groups that never span two devices. Each group is shuffled by itself, and gives an equal
    share to each minibatch. So no row has to move, and minibatches are the same on any number of devices.
    """
    minibatch = total_rows // args.num_minibatches
    groups = math.gcd(args.num_envs, minibatch)  # the most that divide both
    group_rows = total_rows // groups
    local_groups = groups // lax.axis_size("learner")
    keys = jax.random.split(key, (groups, args.update_epochs))
    keys = lax.dynamic_slice_in_dim(keys, local_groups * lax.axis_index("learner"), local_groups)
    rows = jax.vmap(jax.vmap(lambda key: jax.random.permutation(key, group_rows)))(keys)
    rows += group_rows * jnp.arange(local_groups)[:, None, None]  # [local groups, epochs, rows of a group]
    updates = args.update_epochs * args.num_minibatches
    return rows.reshape(local_groups, updates, -1).swapaxes(0, 1).reshape(updates, -1)


def update(
    args: Args, network: ActorCritic, state: LearnerState, batch: Batch, learning_rate: Array
) -> tuple[LearnerState, Metrics]:
    """Takes one gradient step on a minibatch, of which each device has a share."""
    if args.norm_adv and args.damp_outliers:
        moments = utils.batch_moments(batch.advantage, is_present(batch.obs))
        batch = batch._replace(advantage=utils.standardise(batch.advantage, moments))

    def loss(params: optax.Params) -> tuple[Array, Metrics]:
        dist, value, _ = network.apply(params, batch.obs, batch.first, batch.memory)
        return ppo_loss(dist, value, batch, args)

    grads, metrics = lax.pmean(jax.grad(loss, has_aux=True)(state.policy.params), "learner")
    direction, opt_state = make_optimizer(args).update(grads, state.opt_state)
    params = optax.tree.add_scale(state.policy.params, -learning_rate, direction)
    updated = state._replace(policy=state.policy._replace(params=params), opt_state=opt_state)
    if args.target_kl is not None:
        updated = optax.tree.where(metrics["losses/approx_kl"] > args.target_kl, state, updated)
    return updated, metrics


def rollout_moments(x: Array, rollout: Rollout) -> utils.Moments:
    """Returns the moments of an array [T, B, N], over the agents that were in their episodes."""
    return utils.batch_moments(x.ravel(), is_present(rollout.obs, axes=3).ravel())


def update_normalisers(
    args: Args, network: ActorCritic, state: LearnerState, rollout: Rollout
) -> LearnerState:
    """Updates each agent's from its own steps."""
    present = is_present(rollout.obs, axes=3)
    if (old := state.policy.obs_moments) is not None:
        new = utils.update_obs_moments(old, rollout.obs, present)
        ids = np.s_[:, network.own_size - len(old.mean) : network.own_size]  # constants, so left as they are
        moments = jax.tree.map(lambda old, new: new.at[ids].set(old[ids]), old, new)
        state = state._replace(policy=state.policy._replace(obs_moments=moments))
    if state.return_moments is not None:
        new = utils.batch_moments(*utils.merge_axes((rollout.return_so_far, present)))
        state = state._replace(return_moments=utils.update_moments(state.return_moments, new))
    return state


def scale_rewards(args: Args, reward: Array, returns: utils.Moments) -> Array:
    reward = reward * lax.rsqrt(returns.var + 1e-8)
    return jnp.clip(reward, -10, 10) if args.damp_outliers else reward


def scale_advantages(state: LearnerState, advantage: Array, own: utils.Moments) -> tuple[LearnerState, Array]:
    """Centres advantages on their `own` mean, and divides them by the deviation of the last 30 cycles or so.

    Their own deviation would shrink just those that hold a rare, large reward, and so hide the risk of it.
    """
    earlier = state.advantage_moments
    moments = utils.merge_moments(earlier._replace(total=0.97 * earlier.total), own)
    return state._replace(advantage_moments=moments), utils.standardise(
        advantage, moments._replace(mean=own.mean)
    )


def learn_from_rollout(
    args: Args,
    network: ActorCritic,
    state: LearnerState,
    rollout: Rollout,
    actor_moments: utils.Moments | None,
    progress: Array,
) -> tuple[LearnerState, Metrics]:
    """Makes one cycle's updates, on one device's envs.

    Observations are standardised as the actors saw them, or the ratio would not start at 1.
    """
    if state.return_moments is not None:
        rollout = rollout._replace(reward=scale_rewards(args, rollout.reward, state.return_moments))

    advantage = gae(rollout, args.gamma, args.gae_lambda)
    target = advantage + rollout.value
    own_moments = rollout_moments(advantage, rollout)
    unexplained = own_moments.var / (rollout_moments(target, rollout).var + 1e-8)
    if args.norm_adv and not args.damp_outliers:
        state, advantage = scale_advantages(state, advantage, own_moments)
    steps = Batch(
        utils.channels_last(rollout.obs),
        rollout.first,
        rollout.memory,
        rollout.action,
        rollout.log_prob,
        rollout.value,
        advantage,
        target,
    )
    learning_rate = args.learning_rate * (1 - progress) if args.anneal_lr else args.learning_rate

    def update_on(state: LearnerState, rows: Array) -> tuple[LearnerState, Metrics]:
        batch = utils.take(steps, np.s_[:, rows])  # a row is an env's whole sequence
        batch = batch._replace(obs=utils.normalised(batch.obs, actor_moments))  # so far, images were uint8
        return update(args, network, state, utils.merge_axes(utils.merge_axes(batch)), learning_rate)

    key, shuffle_key = jax.random.split(state.key)
    minibatches = shuffle(shuffle_key, args, args.num_envs)
    state, metrics = lax.scan(update_on, state._replace(key=key), minibatches)
    return state, jax.tree.map(jnp.mean, metrics) | {
        "losses/explained_variance": 1 - unexplained,
        "losses/policy_norm": optax.tree.norm(state.policy.params),
        "charts/learning_rate": learning_rate,
    }


def learn_as_agents(
    args: Args,
    network: ActorCritic,
    state: LearnerState,
    rollout: Rollout,
    actor_moments: utils.Moments | None,
    progress: Array,
) -> tuple[LearnerState, Metrics]:
    """Calls `learn_from_rollout` for all agents together, or for each as a team of one."""
    state = update_normalisers(args, network, state, rollout)
    learn = functools.partial(learn_from_rollout, args, network, progress=progress)
    if not network.policy_per_agent:
        return learn(state, rollout, actor_moments)
    alone = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0)[:, :, :, None], rollout)  # [N, T, B, 1, ...]
    state, metrics = lax.map(lambda own: learn(*own), (state, alone, actor_moments))
    rows = jax.vmap(rollout_moments)(alone.reward, alone).total  # an opponent has none
    return state, jax.tree.map(lambda x: jnp.average(x, weights=rows + 1e-9), metrics)


LAYOUT = utils.Agents(P("seed"), P("seed", "learner"), P("seed"))  # over the mesh's two axes


def state_sharding(mesh: Mesh) -> utils.Agents:
    """Returns where `Agents` lie between chunks. In a job each process has all, so that one can save."""
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec if jax.process_count() == 1 else P()), LAYOUT)


@functools.partial(jax.jit, static_argnames="env")
def init_agents(args: Args, env: utils.JaxEnv) -> utils.Agents:
    def init_agent(key: Array) -> tuple[LearnerState, utils.JaxEnvs]:
        key, env_key = jax.random.split(key)
        envs = env.start(env_key, args.num_envs)
        memory = blank_memory(build_network(args, env.spaces), *envs.returns.shape)
        return init_state(args, env.spaces, key), envs._replace(
            carried=Carried(memory, jnp.zeros_like(envs.returns))
        )

    return utils.for_each_seed(args, init_agent)


def cycle(
    args: Args, env: utils.JaxEnv, state: LearnerState, envs: utils.JaxEnvs, progress: Array
) -> tuple[LearnerState, utils.JaxEnvs, Metrics, Metrics]:
    """Makes one seed's rollout and updates, with their metrics and episodes. `progress` runs from 0 to 1."""
    network = build_network(args, env.spaces)
    key = state.key[0] if args.policy_per_agent else state.key
    collect_key = jax.random.fold_in(key, 2)  # the learner goes on with the key's first two children
    envs, rollout, episodes = collect(args, env, network, state.policy, envs, collect_key)
    state, metrics = learn_as_agents(args, network, state, rollout, state.policy.obs_moments, progress)
    return state, envs, metrics, lax.psum(jax.tree.map(jnp.sum, episodes), "learner")


@functools.partial(jax.jit, static_argnames=("env", "mesh"))
def run_chunk(
    args: Args, env: utils.JaxEnv, mesh: Mesh, agents: utils.Agents, first: int, count: int
) -> tuple[utils.Agents, utils.Tree]:
    """Runs `count` cycles from the cycle `first` on, and sums each seed's metrics and episodes."""

    def on_device(
        args: Args, agents: utils.Agents, first: int, count: int
    ) -> tuple[utils.Agents, utils.Tree]:
        return utils.repeat_cycle(args, functools.partial(cycle, args, env), agents, first, count)

    in_specs = (P(), LAYOUT, P(), P())
    sharded = jax.shard_map(
        on_device, mesh=mesh, in_specs=in_specs, out_specs=(LAYOUT, P("seed")), check_vma=False
    )
    agents, sums = sharded(args, agents, first, count)
    return lax.with_sharding_constraint((agents, sums), (state_sharding(mesh), NamedSharding(mesh, P())))


def train(args: Args, env: utils.JaxEnv, run: utils.Run) -> None:
    mesh = learner_mesh(args)
    agents = jax.device_put(run.state, state_sharding(mesh))  # on a resume, the checkpoint's
    while True:
        if run.evaluation_due:
            utils.evaluate_agents(args, run, env, player)
        if run.finished:
            return

        first, count = utils.next_chunk(args, run)
        agents, sums = run_chunk(utils.traced(args), env, mesh, agents, first, count)
        utils.end_chunk(args, run, env, agents, sums, count)


# -------------------------------------------------------------------------------------------- Playing


@functools.partial(jax.jit, static_argnames="network")
def choose(
    network: ActorCritic, policy: Policy, memory: Array, obs: utils.Obs, reward: Array, noise: Array
) -> tuple[Array, Array]:
    """Takes a step of the `Player`, which has no use for the last reward."""
    acted = act(network, policy, obs, np.zeros(noise.shape[:2], bool), memory, noise)
    return acted.memory, acted.action


def player(args: Args, spaces: utils.TeamSpaces, policy: Policy, deterministic: bool) -> utils.Player:
    """Returns the agent as it plays in evaluation, from `load_policy` and in an ONNX file."""
    network = build_network(args, spaces, training=False)
    return utils.Player(
        choose=functools.partial(choose, network, policy),
        draw_noise=noise_of(spaces),
        deterministic=deterministic,
        memory=blank_memory(network, 1, len(spaces.agents)),
    )


def load_policy(
    run_dir: str | Path, best: bool = False, deterministic: bool = False, seed: int | None = None
) -> utils.SavedPolicy:
    """Returns a run's latest or best policy, by default of its first seed. It acts as in evaluation."""
    return utils.load_policy(__file__, Args, init_state, player, run_dir, best, deterministic, seed)


# ----------------------------------------------------------------------------------------------- Main


def with_defaults(args: Args, env: utils.JaxEnv) -> Args:
    args = utils.with_precision(args, has_cnn=env.spaces.pixels)
    found: dict[str, object] = {"norm_obs": not env.spaces.pixels, "team_reward": env.spaces.cooperative}
    found["shared_torso"] = not args.centralized_critic
    found["init_std"] = min(1, math.sqrt(2 / env.spaces.num_actions))  # with many joints, less does better
    if env.spaces.turn_based:  # so that a saved policy need not be shown the others' turns
        found |= {"cell": "none", "shared_torso": False}
    if env.time_limit:  # a longer horizon would rest on values beyond it, which no step ever checks
        found["gamma"] = min(0.99, round(1 - 1 / env.time_limit, 2))
    if args.zero_sum:  # with less, self-play circles or collapses (Rudolph et al. 2025)
        found["ent_coef"] = 0.15
    return utils.fill_defaults(args, env.spaces.kind, DEFAULTS, PRESETS, found)


def split_devices(args: Args) -> Args:
    """Takes the most devices that each get a seed or 4 envs of a minibatch, unless ids were given."""

    def can_share(devices: int) -> bool:
        per_seed = devices // math.gcd(args.num_seeds, devices) * args.num_processes
        envs = args.num_envs // args.num_minibatches
        return devices == 1 or per_seed == 1 or envs % (4 * per_seed) == 0

    count = max(n for n in range(1, jax.local_device_count() + 1) if can_share(n))
    return replace(args, learner_device_ids=args.learner_device_ids or tuple(range(count)))


def learner_mesh(args: Args) -> Mesh:
    """Spreads the seeds over the devices first, which needs no communication, and then each seed's envs."""
    devices = [jax.local_devices(p)[i] for p in range(args.num_processes) for i in args.learner_device_ids]
    grid = np.reshape(devices, (math.gcd(args.num_seeds, len(devices)), -1))
    return Mesh(grid, ("seed", "learner"), axis_types=(AxisType.Auto, AxisType.Auto))


def check(args: Args, env: utils.JaxEnv) -> None:
    """Refuses flags that this method cannot work with."""
    hint = "a centralised critic needs a torso of its own; leave out --shared-torso."
    utils.require(not (args.centralized_critic and args.shared_torso), hint)
    learners = learner_mesh(args).shape["learner"]
    reason = f"{args.num_minibatches} minibatches of whole sequences, on {learners} learner device(s)"
    utils.require_multiple("--num-envs", args.num_envs, args.num_minibatches * learners, reason)
    hint = "a minibatch of one step has no spread; lower --num-minibatches, or use --no-norm-adv."
    utils.require(args.num_envs * args.num_steps > args.num_minibatches or not args.norm_adv, hint)

    agents = jax.eval_shape(lambda args: init_agents(args, env), utils.traced(args))
    rollout = 3 * args.num_steps * utils.bytes_of((agents.actors.obs, agents.actors.carried))
    first_states = args.num_steps // env.steps_per_reset * utils.bytes_of(agents.actors.env_state)
    shuffles = 16 * args.update_epochs * args.num_seeds * args.num_envs * args.num_steps
    size = utils.bytes_of(agents.learner) + rollout + first_states + shuffles
    flags = "--num-seeds, --num-envs, --num-steps, --update-epochs or --hidden-sizes"
    utils.require_memory("training", size, flags, on_devices=learner_mesh(args).size)


def main(args: Args, on_evaluation: utils.Hook = None) -> utils.Result:
    args, saved = utils.start(args, __file__)  # `saved` is a checkpoint to resume, evaluate or start from
    if not args.learner_device_ids:  # before JAX starts. Cores do more as devices than as threads of one
        utils.make_cpu_devices(min(os.cpu_count() or 1, 16))
    args, env = utils.find_jax_team(args, saved, args.centralized_critic)
    args = split_devices(with_defaults(args, env))
    env = utils.with_opponents(args, env, load_policy)
    if saved and args.evaluate:
        shapes = utils.state_shapes(init_state, args, env.spaces)
        return utils.evaluate_saved_agents(args, saved, env, player, shapes.policy)

    check(args, env)
    agents = init_agents(utils.traced(args), env)
    learned = "policy", "return_moments"
    learner = utils.warm_start(
        args, saved, agents.learner, *learned, seeds=args.num_seeds, set_by={"log_std": "init_std"}
    )
    agents = agents._replace(learner=learner)
    with utils.Run(args, __file__, agents, env.spaces, on_evaluation) as run:
        train(args, env, run)
    return run.result()


if __name__ == "__main__":
    utils.cli(main, Args, DEFAULTS, PRESETS)
