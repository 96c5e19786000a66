"""PPO for envs that are written in JAX. Envs and learner are one compiled program (Anakin).

PPO: Schulman et al. 2017, arxiv.org/abs/1707.06347
Anakin: Hessel et al. 2021, arxiv.org/abs/2104.06272

    host: log, evaluate, save <--> each device: vmap over seeds (loop over cycles (rollout, updates))
                                   on its share of the seeds and envs, with gradients averaged

    python algos/anakin_ppo.py --env-id Breakout-MinAtar --num-seeds 16
    python algos/anakin_ppo.py --resume runs/NAME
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
class Args(utils.JaxArgs, utils.RunArgs, utils.CnnArgs):  # the flags of the env, seeds, devices and the run
    env_id: str = "CartPole-v1"  # a gymnax id, module:name, or one of playground/, craftax/, jumanji/, pgx/
    preset: Literal["default", "cleanrl", "gpu"] = "default"  # gpu: sizes that are large enough for one

    num_envs: utils.Count = AUTO  # per seed, over all devices
    num_steps: utils.Count = AUTO  # per env in a rollout
    update_epochs: Annotated[int, (1, 10_000)] = AUTO  # passes over each rollout
    num_minibatches: utils.Count = AUTO  # updates in each pass
    learning_rate: utils.Positive = AUTO  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    gamma: utils.Fraction = 0.99  # discount
    gae_lambda: utils.Fraction = 0.95  # 0 trusts the critic, 1 the rewards
    clip_coef: utils.Positive = AUTO  # how far the probability ratio may move from 1
    target_kl: utils.Positive | None = None  # take no step on a minibatch whose approx_kl is above this
    clip_vloss: bool = AUTO  # clip the value's change by the same amount
    ent_coef: utils.Weight = AUTO  # of the entropy bonus
    vf_coef: utils.Weight = 0.5  # of the value loss
    max_grad_norm: utils.Positive = AUTO  # longer gradients are scaled down to this
    norm_adv: bool = True  # centre each rollout's advantages, and divide them by their running deviation
    damp_outliers: bool = AUTO  # as CleanRL: standardise advantages per minibatch, and clip scaled rewards
    norm_obs: bool = AUTO  # standardise the observation's vector, or else its pixels; on for vectors
    norm_reward: bool = AUTO  # divide rewards by the running deviation of the discounted return
    shared_torso: bool = AUTO  # one torso for policy and value
    hidden_sizes: tuple[utils.Size, ...] = (64, 64)  # of the torso on vectors
    relu: bool = AUTO  # in that torso, instead of tanh
    init_std: utils.Positive = AUTO  # the first deviation of a continuous action, whose bounds are -1 and 1


DEFAULTS = {  # "mixed" is an image beside a vector
    "kind":             ("pixels",   "mixed",    "grid",     "discrete", "continuous"),
    "total_timesteps":  (10_000_000, 10_000_000, 10_000_000, 500_000,    1_000_000),
    "num_envs":         (8,          8,          64,         16,         16),
    "num_steps":        (128,        128,        128,        64,         128),
    "update_epochs":    (4,          4,          4,          4,          10),
    "num_minibatches":  (4,          4,          8,          4,          16),
    "learning_rate":    (2.5e-4,     1e-3,       5e-3,       2e-3,       4e-4),
    "clip_coef":        (0.1,        0.2,        0.2,        0.2,        0.2),
    "clip_vloss":       (True,       False,      False,      False,      False),
    "damp_outliers":    (True,       False,      False,      False,      False),
    "max_grad_norm":    (0.5,        5.0,        5.0,        5.0,        5.0),
    "ent_coef":         (0.01,       0.01,       0.01,       0.01,       0.0),
    "norm_reward":      (False,      True,       True,       True,       True),
    "shared_torso":     (True,       True,       False,      False,      False),
    "relu":             (False,      False,      True,       False,      False),
    "checkpoint_every": (100_000,    100_000,    1_000_000,  100_000,    100_000),
    "eval_every":       (1_000_000,  1_000_000,  1_000_000,  125_000,    200_000),
}  # fmt: skip
PRESETS = {  # what each changes of the defaults
    "cleanrl": dict(  # the settings of its ppo.py
        num_envs=4,
        num_steps=128,
        update_epochs=4,
        num_minibatches=4,
        learning_rate=2.5e-4,
        clip_vloss=True,
        max_grad_norm=0.5,
        damp_outliers=True,
        norm_obs=False,
        norm_reward=False,
        relu=False,
    ),
    "cleanrl pixels": dict(num_envs=8, clip_coef=0.1),  # on top of those, as in its ppo_atari.py
    "cleanrl continuous": dict(  # as in its ppo_continuous_action.py
        num_envs=1,
        num_steps=2048,
        update_epochs=10,
        num_minibatches=32,
        learning_rate=3e-4,
        norm_obs=True,
        norm_reward=True,
        init_std=1.0,
    ),
    "gpu": dict(
        total_timesteps=50_000_000,
        num_envs=2048,
        num_steps=10,
        update_epochs=4,
        num_minibatches=32,
        learning_rate=3e-4,
        checkpoint_every=10_000_000,
        eval_every=10_000_000,
        chunk_cycles=16,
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

    def sample(self, normal_noise: Array) -> Array:
        return self.mean + jnp.exp(self.log_std) * normal_noise

    def log_prob(self, action: Array) -> Array:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return -(z**2 / 2 + self.log_std + math.log(2 * math.pi) / 2).sum(-1)

    def entropy(self) -> Array:
        return (self.log_std + math.log(2 * math.pi * math.e) / 2).sum(-1)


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


class ActorCritic(nn.Module):
    num_actions: int
    discrete: bool
    shared_torso: bool
    hidden_sizes: tuple[int, ...]
    relu: bool
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, obs: utils.Obs) -> tuple[Categorical | Gaussian, Array]:
        """Returns the action distribution and the value [B] of prepared observations."""
        features = Encoder(self.hidden_sizes, self.relu, self.dtype)(obs)
        head = nn.Dense(self.num_actions, kernel_init=orthogonal(0.01), name="policy")(features)
        if not self.shared_torso:
            features = Encoder(self.hidden_sizes, self.relu, self.dtype)(obs)
        value = nn.Dense(1, kernel_init=orthogonal(1.0), name="value")(features)[:, 0]
        if not self.discrete:
            log_std = self.param("log_std", nn.initializers.zeros, (self.num_actions,))
            return Gaussian(head, log_std), value
        return Categorical(masked_logits(head, obs.mask)), value


def masked_logits(head: Array, mask: Array | None) -> Array:
    """Reshapes [B, K * A] to [B, K, A], and gives an illegal action no chance.

    Several choices always have a mask: it pads those with fewer options, and its shape gives A.
    """
    if mask is None:
        return head[:, None]
    return jnp.where(mask.reshape(head.shape), head, -1e9).reshape(len(head), -1, mask.shape[-1])


def build_network(args: Args, spaces: utils.Spaces, training: bool = True) -> ActorCritic:
    dtype = jnp.bfloat16 if args.bfloat16 and training else jnp.float32  # so it plays alike on any machine
    return ActorCritic(
        spaces.num_actions, spaces.discrete, args.shared_torso, args.hidden_sizes, args.relu, dtype
    )


# ---------------------------------------------------------------------------------------------- Maths


class Policy(NamedTuple):
    """Holds all that acting needs."""

    params: optax.Params
    obs_moments: utils.Moments | None


class Rollout(NamedTuple):
    """Holds T steps in each of B envs, [T, B, ...]."""

    obs: utils.Obs  # as the env gave it, not yet prepared
    action: Array
    log_prob: Array  # under the policy that acted
    value: Array
    next_value: Array  # of what the action led to, even at a time limit; meaningless after a termination
    reward: Array
    terminated: Array
    truncated: Array  # by a time limit
    return_so_far: Array  # discounted, for scaling rewards


class Batch(NamedTuple):
    """Holds N steps to learn from, [N, ...]."""

    obs: utils.Obs  # prepared
    action: Array
    log_prob: Array
    value: Array
    advantage: Array
    target: Array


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
    log_ratio = dist.log_prob(batch.action) - batch.log_prob
    ratio = jnp.exp(log_ratio)
    clipped_ratio = jnp.clip(ratio, 1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -jnp.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage).mean()

    error = (value - batch.target) ** 2
    if args.clip_vloss:
        clipped_value = jnp.clip(value, batch.value - args.clip_coef, batch.value + args.clip_coef)
        error = jnp.maximum(error, (clipped_value - batch.target) ** 2)
    value_loss = error.mean() / 2

    entropy = dist.entropy().mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": (ratio != clipped_ratio).mean(),
    }


# ---------------------------------------------------------------------------------------------- Actor


def noise_of(spaces: utils.Spaces) -> utils.Noise:
    return utils.Noise("gumbel" if spaces.discrete else "normal", (spaces.num_actions,))


def act(network: ActorCritic, policy: Policy, obs: utils.Obs, noise: Array) -> tuple[Array, Array]:
    """Returns the actions for a batch of observations, and their log-probabilities."""
    dist, _ = network.apply(policy.params, utils.prepare(obs, policy.obs_moments))
    action = dist.sample(noise)
    return action, dist.log_prob(action)


def own_envs(x: Array) -> Array:
    """Picks this device's envs from an array [T, B, ...], so that the layout cannot change what is drawn."""
    count = x.shape[1] // lax.axis_size("learner")
    return lax.dynamic_slice_in_dim(x, count * lax.axis_index("learner"), count, axis=1)


def collect(
    args: Args, env: utils.JaxEnv, network: ActorCritic, policy: Policy, envs: utils.JaxEnvs, key: Array
) -> tuple[utils.JaxEnvs, Rollout, Metrics]:
    """Returns the envs after a rollout, the rollout, and the scores of the episodes that ended in it."""

    def advance(envs: utils.JaxEnvs, drawn: utils.Tree) -> tuple[utils.JaxEnvs, utils.Tree]:
        for_envs, noise = drawn
        action, log_prob = act(network, policy, envs.obs, noise)
        after, step, episodes = env.advance(for_envs, envs, action)
        return after, (envs.obs, action, log_prob, step._replace(obs=utils.Obs()), episodes)

    def value_of(obs: utils.Obs) -> Array:  # after the loop, as one large batch is faster
        _, value = network.apply(policy.params, utils.prepare(utils.merge_axes(obs), policy.obs_moments))
        return value.reshape(args.num_steps, -1)

    env_key, noise_key = jax.random.split(key)
    for_envs = env.draw(env_key, args.num_steps, args.num_envs, own_envs)  # keys, and first states
    noises = own_envs(noise_of(env.spaces).draw(noise_key, args.num_steps, args.num_envs))
    envs, (obs, action, log_prob, step, episodes) = lax.scan(advance, envs, (for_envs, noises))
    carried, so_far = utils.returns_so_far(
        envs.carried, step.reward, step.terminated | step.truncated, args.gamma
    )
    rollout = Rollout(
        obs=obs,
        action=action,
        log_prob=log_prob,
        value=value_of(obs),
        next_value=value_of(step.final_obs),
        reward=step.reward,
        terminated=step.terminated,
        truncated=step.truncated,
        return_so_far=so_far,
    )
    return envs._replace(carried=carried), rollout, episodes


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
def init_state(args: Args, spaces: utils.Spaces, key: Array) -> LearnerState:
    network_key, key = jax.random.split(key)
    params = build_network(args, spaces).init(network_key, utils.channels_last(spaces.blank_obs))
    if not spaces.discrete:
        params["params"]["log_std"] += jnp.log(args.init_std)
    policy = Policy(params, utils.no_obs_moments(spaces.blank_obs) if args.norm_obs else None)
    return_moments = utils.no_moments() if args.norm_reward else None
    return LearnerState(policy, make_optimizer(args).init(params), utils.no_moments(), return_moments, key)


def flatten(x: Array) -> Array:
    """Reshapes [T, B, ...] to [B * T, ...], env by env."""
    return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])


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
        batch = batch._replace(
            advantage=utils.standardise(batch.advantage, utils.batch_moments(batch.advantage))
        )

    def loss(params: optax.Params) -> tuple[Array, Metrics]:
        dist, value = network.apply(params, batch.obs)
        return ppo_loss(dist, value, batch, args)

    grads, metrics = lax.pmean(jax.grad(loss, has_aux=True)(state.policy.params), "learner")
    direction, opt_state = make_optimizer(args).update(grads, state.opt_state)
    params = optax.tree.add_scale(state.policy.params, -learning_rate, direction)
    updated = state._replace(policy=state.policy._replace(params=params), opt_state=opt_state)
    if args.target_kl is not None:
        updated = optax.tree.where(metrics["losses/approx_kl"] > args.target_kl, state, updated)
    return updated, metrics


def update_normalisers(state: LearnerState, rollout: Rollout) -> LearnerState:
    if state.policy.obs_moments is not None:
        moments = utils.update_obs_moments(state.policy.obs_moments, rollout.obs)
        state = state._replace(policy=state.policy._replace(obs_moments=moments))
    if state.return_moments is not None:
        new = utils.batch_moments(rollout.return_so_far.ravel())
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
    state = update_normalisers(state, rollout)
    if state.return_moments is not None:
        rollout = rollout._replace(reward=scale_rewards(args, rollout.reward, state.return_moments))

    advantage = gae(rollout, args.gamma, args.gae_lambda)
    target = advantage + rollout.value
    own_moments = utils.batch_moments(advantage.ravel())
    unexplained = own_moments.var / (utils.batch_moments(target.ravel()).var + 1e-8)
    if args.norm_adv and not args.damp_outliers:
        state, advantage = scale_advantages(state, advantage, own_moments)
    steps = Batch(
        utils.channels_last(rollout.obs), rollout.action, rollout.log_prob, rollout.value, advantage, target
    )
    steps = jax.tree.map(flatten, steps)
    learning_rate = args.learning_rate * (1 - progress) if args.anneal_lr else args.learning_rate

    def update_on(state: LearnerState, rows: Array) -> tuple[LearnerState, Metrics]:
        batch = utils.take(steps, rows)
        batch = batch._replace(obs=utils.normalised(batch.obs, actor_moments))  # so far, images were uint8
        return update(args, network, state, batch, learning_rate)

    key, shuffle_key = jax.random.split(state.key)
    minibatches = shuffle(shuffle_key, args, args.num_envs * args.num_steps)
    state, metrics = lax.scan(update_on, state._replace(key=key), minibatches)
    return state, jax.tree.map(jnp.mean, metrics) | {
        "losses/explained_variance": 1 - unexplained,
        "losses/policy_norm": optax.tree.norm(state.policy.params),
        "charts/learning_rate": learning_rate,
    }


LAYOUT = utils.Agents(P("seed"), P("seed", "learner"), P("seed"))  # over the mesh's two axes


def state_sharding(mesh: Mesh) -> utils.Agents:
    """Returns where `Agents` lie between chunks. In a job each process has all, so that one can save."""
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec if jax.process_count() == 1 else P()), LAYOUT)


@functools.partial(jax.jit, static_argnames="env")
def init_agents(args: Args, env: utils.JaxEnv) -> utils.Agents:
    def init_agent(key: Array) -> tuple[LearnerState, utils.JaxEnvs]:
        key, env_key = jax.random.split(key)
        envs = env.start(env_key, args.num_envs)
        return init_state(args, env.spaces, key), envs._replace(carried=jnp.zeros(args.num_envs))

    return utils.for_each_seed(args, init_agent)


def cycle(
    args: Args, env: utils.JaxEnv, state: LearnerState, envs: utils.JaxEnvs, progress: Array
) -> tuple[LearnerState, utils.JaxEnvs, Metrics, Metrics]:
    """Makes one seed's rollout and updates, with their metrics and episodes. `progress` runs from 0 to 1."""
    network = build_network(args, env.spaces)
    key, collect_key = jax.random.split(state.key)
    envs, rollout, episodes = collect(args, env, network, state.policy, envs, collect_key)
    state, metrics = learn_from_rollout(
        args, network, state._replace(key=key), rollout, state.policy.obs_moments, progress
    )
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
    network: ActorCritic, policy: Policy, memory: None, obs: utils.Obs, reward: Array, noise: Array
) -> tuple[None, Array]:
    """Takes a step of the `Player`, which has no memory and no use for the last reward."""
    action, _ = act(network, policy, obs, noise)
    return None, action


def player(args: Args, spaces: utils.Spaces, policy: Policy, deterministic: bool) -> utils.Player:
    """Returns the agent as it plays in evaluation, from `load_policy` and in an ONNX file."""
    return utils.Player(
        choose=functools.partial(choose, build_network(args, spaces, training=False), policy),
        draw_noise=noise_of(spaces),
        deterministic=deterministic,
    )


def load_policy(
    run_dir: str | Path, best: bool = False, deterministic: bool = False, seed: int | None = None
) -> utils.SavedPolicy:
    """Returns a run's latest or best policy, by default of its first seed. It acts as in evaluation."""
    return utils.load_policy(__file__, Args, init_state, player, run_dir, best, deterministic, seed)


# ----------------------------------------------------------------------------------------------- Main


def with_defaults(args: Args, env: utils.JaxEnv) -> Args:
    args = utils.with_precision(args, has_cnn=env.spaces.pixels)
    found = {"init_std": min(1, math.sqrt(2 / env.spaces.num_actions))}  # with many joints, less does better
    has_vector = env.spaces.blank_obs.vector is not None
    found["norm_obs"] = has_vector and not env.is_unit_grid  # on MinAtar it would halve the score
    kind = "mixed" if env.spaces.pixels and has_vector else env.kind
    return utils.fill_defaults(args, kind, DEFAULTS, PRESETS, found)


def split_devices(args: Args) -> Args:
    """Takes as many devices as can share the seeds, unless ids were given. A CPU makes one per core."""
    if args.learner_device_ids:
        return args

    def most_that_divide(limit: int) -> int:
        return max(n for n in range(1, limit + 1) if args.num_seeds % n == 0)

    utils.make_cpu_devices(most_that_divide(min(os.cpu_count() or 1, 16)))
    return replace(args, learner_device_ids=tuple(range(most_that_divide(jax.local_device_count()))))


def learner_mesh(args: Args) -> Mesh:
    """Spreads the seeds over the devices first, which needs no communication, and then each seed's envs."""
    devices = [jax.local_devices(p)[i] for p in range(args.num_processes) for i in args.learner_device_ids]
    grid = np.reshape(devices, (math.gcd(args.num_seeds, len(devices)), -1))
    return Mesh(grid, ("seed", "learner"), axis_types=(AxisType.Auto, AxisType.Auto))


def check(args: Args, env: utils.JaxEnv) -> None:
    """Refuses flags that this method cannot work with."""
    learners = learner_mesh(args).shape["learner"]
    utils.require_multiple("--num-envs", args.num_envs, learners, f"{learners} learner device(s) share them")

    parts = args.num_minibatches * learners
    reason = f"for {args.num_envs} envs to fill {args.num_minibatches} minibatches on {learners} device(s)"
    utils.require_multiple("--num-steps", args.num_steps, parts // math.gcd(parts, args.num_envs), reason)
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
    args = split_devices(args)  # before JAX starts, which fixes the number of its devices
    args, env = utils.find_jax_env(args, saved)
    args = with_defaults(args, env)
    if saved and args.evaluate:
        shapes = utils.state_shapes(init_state, args, env.spaces)
        return utils.evaluate_saved_agents(args, saved, env, player, shapes.policy)

    minibatch = args.num_envs * args.num_steps // args.num_minibatches
    utils.fit_threads_to_env(args, env, minibatch, args.hidden_sizes)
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
