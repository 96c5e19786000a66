"""Recurrent PPO, for envs on the host that need a memory: `sebulba_ppo.py` with an LSTM or GRU.
This one has a memory. A diff with sebulba_ppo.py shows what that takes.

PPO: Schulman et al. 2017, arxiv.org/abs/1707.06347
Sebulba: Hessel et al. 2021, arxiv.org/abs/2104.06272

    actor threads --- rollout k ----------> learner, data-parallel
    own envs each <-- policy k - lag ------ over the learner devices

The policy that collects rollout k has learned from k - lag rollouts: with --policy-lag 0 actors and
learner take turns, and with 1 they overlap.

    python algos/sebulba_ppo_rnn.py --env-id Breakout-v5 --cell gru
"""

import contextlib
import functools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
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
class Args(utils.HostArgs, utils.CnnArgs):  # the flags of the env, devices, run folder and evaluation
    env_id: str = "Breakout-v5"  # an envpool or Gymnasium id, module:Class or module:make_env
    preset: Literal["default", "fast", "cleanrl", "gpu"] = "default"  # fast: learns images sooner

    num_envs: utils.Count = AUTO  # over all actor threads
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
    norm_obs: bool = AUTO  # standardise the observation's vector, or else its pixels
    norm_reward: bool = AUTO  # divide rewards by the running deviation of the discounted return
    shared_torso: bool = AUTO  # one torso for policy and value
    hidden_sizes: tuple[utils.Size, ...] = (64, 64)  # of the torso on vectors
    relu: bool = False  # in that torso, instead of tanh
    init_std: utils.Positive = AUTO  # the first deviation of a continuous action, whose bounds are -1 and 1
    cell: Literal["lstm", "gru"] = "lstm"  # the recurrent layer, after each torso
    recurrent_size: utils.Size = AUTO  # units in that layer
    feed_action: bool = True  # that layer is also fed the previous action
    feed_reward: bool = False  # and the previous reward, which a user of `load_policy` must then give


DEFAULTS = {  # "mixed" is an image beside a vector
    "kind":             ("pixels",   "mixed",    "discrete", "continuous"),
    "total_timesteps":  (10_000_000, 10_000_000, 500_000,    1_000_000),
    "num_envs":         (8,          8,          16,         16),
    "num_steps":        (128,        128,        128,        128),
    "update_epochs":    (4,          4,          4,          10),
    "num_minibatches":  (4,          4,          4,          4),
    "learning_rate":    (2.5e-4,     1e-3,       2e-3,       1e-3),
    "clip_coef":        (0.1,        0.2,        0.2,        0.2),
    "clip_vloss":       (True,       False,      False,      False),
    "damp_outliers":    (True,       False,      False,      False),
    "max_grad_norm":    (0.5,        5.0,        5.0,        5.0),
    "ent_coef":         (0.01,       0.01,       0.01,       0.0),
    "norm_obs":         (False,      True,       True,       True),
    "norm_reward":      (False,      True,       True,       True),
    "shared_torso":     (True,       True,       False,      False),
    "recurrent_size":   (128,        128,        64,         64),
    "policy_lag":       (1,          1,          0,          0),
    "checkpoint_every": (100_000,    100_000,    100_000,    100_000),
    "eval_every":       (1_000_000,  1_000_000,  125_000,    200_000),
}  # fmt: skip
PRESETS = {  # what each changes of the defaults
    "fast": dict(
        total_timesteps=3_000_000,
        num_envs=32,
        num_steps=32,
        update_epochs=2,
        learning_rate=8e-4,
        gae_lambda=0.8,
        clip_coef=0.2,
        clip_vloss=False,
        norm_obs=True,
    ),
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
        feed_action=False,
    ),
    "cleanrl pixels": dict(num_envs=8, clip_coef=0.1),  # on top of those, as in its ppo_atari_lstm.py
    "cleanrl continuous": dict(  # as in its ppo_continuous_action.py, but with a sequence for each minibatch
        num_envs=32,
        num_steps=64,
        update_epochs=10,
        num_minibatches=32,
        learning_rate=3e-4,
        norm_obs=True,
        norm_reward=True,
        init_std=1.0,
    ),
    "gpu": dict(
        total_timesteps=10_000_000,
        num_envs=128,
        num_steps=128,
        update_epochs=4,
        num_minibatches=32,
        policy_lag=1,
        checkpoint_every=1_000_000,
        eval_every=2_000_000,
    ),
    "gpu pixels": dict(total_timesteps=50_000_000, num_minibatches=4),  # on top of "gpu", for images
}
ATARI = {"episodic_life": True, "reward_clip": True, "repeat_action_probability": 0.0}  # --env-kwargs wins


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
        """Maps inputs [B * T, F] and a memory [B, M] to the outputs and the memory after them."""
        cell, gates = (lstm_step, 4) if self.cell == "lstm" else (gru_step, 3)
        drives = nn.Dense(gates * self.size, kernel_init=orthogonal())(x)  # for all steps at once
        kernel = self.param("recurrent_kernel", orthogonal(), (self.size, gates * self.size))

        def step(memory: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            drive, first = now
            memory = jnp.where(first[:, None], 0, memory)
            memory = cell(memory, drive, memory[:, : len(kernel)] @ kernel)
            return memory, memory[:, : self.size]

        def by_time(x: Array) -> Array:
            return x.reshape(len(memory), -1, *x.shape[1:]).swapaxes(0, 1)

        memory, outputs = lax.scan(step, memory, (by_time(drives), by_time(first)))
        return flatten(outputs), memory


class Past(NamedTuple):
    """Holds what each env's step inherits from the one before."""

    action: Array
    reward: Array
    first: Array  # of an episode: the memory is cleared, and the two above are ignored


class ActorCritic(nn.Module):
    num_actions: int
    discrete: bool
    shared_torso: bool
    hidden_sizes: tuple[int, ...]
    relu: bool
    cell: str
    recurrent_size: int
    feed_action: bool
    feed_reward: bool
    dtype: type = jnp.float32

    @nn.compact
    def __call__(
        self, obs: utils.Obs, past: Past, memory: Array
    ) -> tuple[Categorical | Gaussian, Array, Array]:
        """Returns the action distribution, the value and the last memory, for observations [B * T].

        The memory is [B, 2, M]: that of the policy, and that of the value.
        """
        fed = []
        if self.feed_action:
            choices = nn.one_hot(past.action.astype(int), self.num_actions // past.action.shape[1])
            fed.append(choices.reshape(len(choices), -1) if self.discrete else past.action)
        if self.feed_reward:
            fed.append(jnp.arcsinh(past.reward[:, None]))

        def torso(memory: Array) -> tuple[Array, Array]:
            features = Encoder(self.hidden_sizes, self.relu, self.dtype)(obs)
            features = jnp.hstack([features, *(jnp.where(past.first[:, None], 0, x) for x in fed)])
            return Recurrent(self.cell, self.recurrent_size)(features, past.first, memory)

        features, policy_memory = torso(memory[:, 0])
        head = nn.Dense(self.num_actions, kernel_init=orthogonal(0.01), name="policy")(features)
        value_memory = policy_memory
        if not self.shared_torso:
            features, value_memory = torso(memory[:, 1])
        value = nn.Dense(1, kernel_init=orthogonal(1.0), name="value")(features)[:, 0]
        memory = jnp.stack([policy_memory, value_memory], axis=1)
        if not self.discrete:
            log_std = self.param("log_std", nn.initializers.zeros, (self.num_actions,))
            return Gaussian(head, log_std), value, memory
        return Categorical(masked_logits(head, obs.mask)), value, memory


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
        spaces.num_actions,
        spaces.discrete,
        args.shared_torso,
        args.hidden_sizes,
        args.relu,
        args.cell,
        args.recurrent_size,
        args.feed_action,
        args.feed_reward,
        dtype,
    )


def no_past(args: Args, spaces: utils.Spaces, count: int) -> tuple[Past, Array]:
    """Returns the past and the memory of envs that begin an episode."""
    action = np.zeros((count, spaces.action_width), np.float32)
    memory = np.zeros((count, 2, args.recurrent_size * (2 if args.cell == "lstm" else 1)), np.float32)
    return Past(action, np.zeros(count, np.float32), np.ones(count, bool)), memory


# ---------------------------------------------------------------------------------------------- Maths


class Policy(NamedTuple):
    """Holds all that acting needs."""

    params: optax.Params
    obs_moments: utils.Moments | None


class Rollout(NamedTuple):
    """Holds T steps in each of B envs, [T, B, ...]."""

    obs: utils.Obs  # as the env gave it, not yet prepared
    past: Past
    memory: Array  # [1, B, 2, M]: only that before the first step
    action: Array
    log_prob: Array  # under the policy that acted
    value: Array
    next_value: Array  # of what the action led to, even at a time limit; meaningless after a termination
    reward: Array
    terminated: Array
    truncated: Array  # by a time limit
    return_so_far: Array  # discounted, for scaling rewards


class Batch(NamedTuple):
    """Holds N whole sequences to learn from, [N * T, ...]."""

    obs: utils.Obs  # prepared
    past: Past
    memory: Array  # [N, 2, M], before each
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


class Acted(NamedTuple):
    """Holds what `act` returns. It reaches the host as one array, so even an index is a float."""

    value: Array
    log_prob: Array
    action: Array
    memory: Array  # after the step; it stays on the device


def noise_of(spaces: utils.Spaces) -> utils.Noise:
    return utils.Noise("gumbel" if spaces.discrete else "normal", (spaces.num_actions,))


def act(
    network: ActorCritic, policy: Policy, obs: utils.Obs, past: Past, memory: Array, noise: Array
) -> Acted:
    dist, value, memory = network.apply(policy.params, utils.prepare(obs, policy.obs_moments), past, memory)
    action = dist.sample(noise)
    return Acted(value, dist.log_prob(action), action, memory)


def local_copy(policy: Policy, device: jax.Device) -> Policy:
    """Copies a policy from the learner to one device. JAX can fail if several threads do that at once."""
    return jax.device_put(jax.tree.map(lambda x: x.addressable_data(0), policy), device)


class Actor(threading.Thread):
    """Steps its own envs in its own thread, one rollout at a time."""

    def __init__(
        self, args: Args, env: utils.HostEnv, device: jax.Device, indices: Array, first_step: int
    ) -> None:
        """Makes the actor of the envs `indices`. `first_step` is where this launch began."""
        super().__init__(daemon=True)  # unlike an executor's, so an env that hangs cannot hold the process
        self.args = args
        self.spaces = env.spaces
        self.device = device
        self.network = build_network(args, env.spaces)
        self.rngs = [np.random.default_rng(utils.seed_for(args.seed, "act", i, first_step)) for i in indices]
        self.carried_return = 0.0  # from one rollout to the next, for `Rollout.return_so_far`
        self.past, memory = no_past(args, env.spaces, len(indices))
        self.memory = jax.device_put(memory, device)
        self.jobs: queue.SimpleQueue = queue.SimpleQueue()
        self.waited = 0.0  # seconds, for its latest job
        self.stopping = False
        self.opened = contextlib.ExitStack()
        seeds = [utils.seed_for(args.seed, "train", i, first_step) for i in indices]
        self.envs = self.submit(self.opened.enter_context, env.for_training(seeds))

    def submit(self, work: Callable, argument: object) -> Future:
        """Has the thread call `work(argument)` after its earlier jobs."""
        future: Future = Future()
        self.jobs.put((future, work, argument))
        return future

    def run(self) -> None:
        with self.opened:
            idle_since = time.perf_counter()
            for future, work, argument in iter(self.jobs.get, None):
                self.waited = time.perf_counter() - idle_since
                try:
                    future.set_result(work(argument))
                except BaseException as error:
                    future.set_exception(error)
                idle_since = time.perf_counter()

    def collect(self, policy: Policy) -> tuple[Rollout, list[utils.Episode]]:
        """Returns one rollout, and the episodes that ended in it."""
        envs = self.envs.result()
        act_now = utils.bind_and_fetch(act, self.network, policy, Acted)
        rows = []
        final_inputs = []
        first_memory = self.memory
        for noise in noise_of(self.spaces).for_steps(self.args.num_steps, self.rngs):
            if self.stopping:
                raise InterruptedError
            obs = envs.obs
            if obs.image is not None:  # it goes to the device once, for acting and learning
                obs = obs._replace(image=jax.device_put(obs.image, self.device))
            past = self.past
            acted = act_now(obs, past, self.memory, noise)
            self.memory = acted.memory
            step = envs.step(acted.action)
            self.past = Past(acted.action, step.reward, step.terminated | step.truncated)
            final_inputs.append(
                (step.final_obs, Past(acted.action, step.reward, step.terminated), self.memory)
            )
            rows.append(
                Rollout(
                    obs=obs,
                    past=past,
                    memory=None,
                    action=acted.action,
                    log_prob=acted.log_prob,
                    value=acted.value,
                    next_value=None,  # filled in below, as is the last
                    reward=step.reward,
                    terminated=step.terminated,
                    truncated=step.truncated,
                    return_so_far=None,
                )
            )
        rollout = utils.stack(rows)._replace(memory=np.asarray(first_memory)[None])

        # What an action led to is the next step's observation, unless a time limit reset the env.
        # Only values are needed here, so any noise will do.
        last = act_now(envs.obs, self.past, self.memory, noise)
        next_value = np.concatenate([rollout.value[1:], last.value[None]])
        for t in set(rollout.truncated.nonzero()[0]):
            final = act_now(*final_inputs[t], noise)
            next_value[t] = np.where(rollout.truncated[t], final.value, next_value[t])
        ended = rollout.terminated | rollout.truncated
        self.carried_return, so_far = utils.returns_so_far(
            self.carried_return, rollout.reward, ended, self.args.gamma
        )
        return rollout._replace(next_value=next_value, return_so_far=so_far), envs.episodes.take()


@contextlib.contextmanager
def start_actors(args: Args, env: utils.HostEnv, first_step: int) -> Iterator[list[Actor]]:
    local = jax.local_devices(backend="cpu" if args.cpu_actors else None)
    devices = [local[i] for i in args.actor_device_ids for _ in range(args.num_actor_threads)]
    indices = np.arange(args.num_envs).reshape(args.num_processes, len(devices), -1)[args.process_id]
    actors = [Actor(args, env, device, own, first_step) for device, own in zip(devices, indices)]
    for actor in actors:
        actor.start()
    try:
        yield actors
    finally:
        for actor in actors:
            actor.stopping = True
            actor.jobs.put(None)
        deadline = time.monotonic() + 3
        for actor in actors:
            actor.join(max(0, deadline - time.monotonic()))


def receive(actors: list[Actor], futures: list[Future], run: utils.Run) -> tuple[tuple, list, Metrics]:
    """Returns each actor's rollout, all their episodes, and how long each side waited."""
    began = time.perf_counter()
    rollouts, episodes = zip(*run.wait_for(futures))
    waits = {
        "time/learner_wait": time.perf_counter() - began,
        "time/actor_wait": np.mean([actor.waited for actor in actors]),
    }
    return rollouts, sum(episodes, []), waits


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
    params = build_network(args, spaces).init(
        network_key, utils.channels_last(spaces.blank_obs), *no_past(args, spaces, 1)
    )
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
        dist, value, _ = network.apply(params, batch.obs, batch.past, batch.memory)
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
        utils.channels_last(rollout.obs),
        rollout.past,
        rollout.memory,
        rollout.action,
        rollout.log_prob,
        rollout.value,
        advantage,
        target,
    )
    steps = jax.tree.map(lambda x: x.swapaxes(0, 1), steps)  # a row is an env's whole sequence
    learning_rate = args.learning_rate * (1 - progress) if args.anneal_lr else args.learning_rate

    def update_on(state: LearnerState, rows: Array) -> tuple[LearnerState, Metrics]:
        batch = utils.merge_axes(utils.take(steps, rows))
        batch = batch._replace(obs=utils.normalised(batch.obs, actor_moments))  # so far, images were uint8
        return update(args, network, state, batch, learning_rate)

    key, shuffle_key = jax.random.split(state.key)
    minibatches = shuffle(shuffle_key, args, args.num_envs)
    state, metrics = lax.scan(update_on, state._replace(key=key), minibatches)
    return state, jax.tree.map(jnp.mean, metrics) | {
        "losses/explained_variance": 1 - unexplained,
        "losses/policy_norm": optax.tree.norm(state.policy.params),
        "charts/learning_rate": learning_rate,
    }


BY_ENV = P(None, "learner")  # how the learner devices share out a rollout; P() is a copy on each


@functools.partial(jax.jit, static_argnames=("mesh", "network"))
def learn_on_mesh(
    mesh: Mesh,
    args: Args,
    network: ActorCritic,
    state: LearnerState,
    rollout: Rollout,
    actor_moments: utils.Moments | None,
    progress: float,
) -> tuple[LearnerState, Metrics]:
    """Runs `learn_from_rollout` on every learner device, each with its share of the rollout's envs."""
    in_specs = (P(), None, P(), BY_ENV, P(), P())  # one for each argument
    # Without check_vma, `grad` gives each device's own gradient, which the update then averages.
    learn = jax.shard_map(learn_from_rollout, mesh=mesh, in_specs=in_specs, out_specs=P(), check_vma=False)
    return learn(args, network, state, rollout, actor_moments, progress)


def join_rollouts(rollouts: Sequence[Rollout], actors: list[Actor], mesh: Mesh) -> Rollout:
    """Joins the actors' rollouts, and shares them out over the learner devices of all processes."""
    if len(actors) == 1 and [actors[0].device] == list(mesh.devices):
        return rollouts[0]  # which is whole, and in its place
    parts = jax.device_put(rollouts, mesh.local_devices[0])
    rollout = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), *parts)
    return jax.make_array_from_process_local_data(NamedSharding(mesh, BY_ENV), rollout)


def train(args: Args, env: utils.HostEnv, actors: list[Actor], run: utils.Run) -> None:
    network = build_network(args, env.spaces)
    mesh = learner_mesh(args)
    state = jax.device_put(run.state, NamedSharding(mesh, P()))  # on a resume, the checkpoint's
    cycle_steps = args.num_envs * args.num_steps
    under_way: deque = deque()  # for each rollout, the policy that collects it and a future from each actor
    while True:
        if run.evaluation_due:
            policy = local_copy(state.policy, actors[0].device)
            run.evaluate(env, player(args, env.spaces, policy, args.deterministic))
        if run.finished:
            return

        # 1 + policy_lag rollouts are under way, so thread timing cannot change which policy acts.
        cycles_left = (args.total_timesteps - run.step) / cycle_steps
        while len(under_way) < min(1 + args.policy_lag, cycles_left):
            futures = [
                actor.submit(actor.collect, local_copy(state.policy, actor.device)) for actor in actors
            ]
            under_way.append((state.policy, futures))
        acting_policy, futures = under_way.popleft()
        rollouts, episodes, waits = receive(actors, futures, run)

        rollout = join_rollouts(rollouts, actors, mesh)
        progress = run.step / args.total_timesteps
        state, metrics = learn_on_mesh(
            mesh, utils.traced(args), network, state, rollout, acting_policy.obs_moments, progress
        )
        run.end_cycle(state, cycle_steps, metrics | waits, episodes)


# -------------------------------------------------------------------------------------------- Playing


@functools.partial(jax.jit, static_argnames="network")
def choose(
    network: ActorCritic,
    policy: Policy,
    kept: tuple[Past, Array],
    obs: utils.Obs,
    reward: Array,
    noise: Array,
) -> tuple[tuple[Past, Array], Array]:
    """Takes a step of the `Player`."""
    past, memory = kept
    acted = act(network, policy, obs, past._replace(reward=reward), memory, noise)
    past = Past(jnp.float32(acted.action), reward, jnp.zeros_like(past.first))
    return (past, acted.memory), acted.action


def player(args: Args, spaces: utils.Spaces, policy: Policy, deterministic: bool) -> utils.Player:
    """Returns the agent as it plays in evaluation, from `load_policy` and in an ONNX file."""
    return utils.Player(
        choose=functools.partial(choose, build_network(args, spaces, training=False), policy),
        draw_noise=noise_of(spaces),
        deterministic=deterministic,
        memory=no_past(args, spaces, 1),
        reads_reward=args.feed_reward,
    )


def load_policy(run_dir: str | Path, best: bool = False, deterministic: bool = False) -> utils.SavedPolicy:
    """Returns a run's latest or best policy. It samples, as in evaluation, unless `deterministic`."""
    return utils.load_policy(__file__, Args, init_state, player, run_dir, best, deterministic)


# ----------------------------------------------------------------------------------------------- Main


def with_defaults(args: Args, env: utils.HostEnv) -> Args:
    args = utils.with_precision(args, has_cnn=env.spaces.pixels)
    found = {"init_std": min(1, math.sqrt(2 / env.spaces.num_actions))}  # with many joints, less does better
    kind = "mixed" if env.spaces.pixels and env.spaces.blank_obs.vector is not None else env.spaces.kind
    return utils.fill_defaults(args, kind, DEFAULTS, PRESETS, found)


def split_devices(args: Args, parts: int, has_image: bool) -> Args:
    """Fills in the device ids that were not given. An update divides into at most `parts` equal parts."""

    def ids_that_divide(work: int, limit: int) -> tuple[int, ...]:
        return tuple(range(max(n for n in range(1, limit + 1) if work // args.num_processes % n == 0)))

    # Of several accelerators all learn, and a quarter also act. A vector is not worth the round trip.
    if args.cpu_actors is AUTO:
        args = replace(args, cpu_actors=not (has_image or args.actor_device_ids) and utils.can_use_cpu())
    count = 1 if jax.default_backend() == "cpu" else jax.local_device_count()
    acting = 1 if args.cpu_actors else max(1, count // 4)
    actor_ids = args.actor_device_ids or ids_that_divide(args.num_envs // args.num_actor_threads, acting)
    learner_ids = args.learner_device_ids or ids_that_divide(parts, count)
    return replace(args, actor_device_ids=actor_ids, learner_device_ids=learner_ids)


def learner_mesh(args: Args) -> Mesh:
    """Returns a mesh of the learner devices of all processes."""
    devices = [jax.local_devices(p)[i] for p in range(args.num_processes) for i in args.learner_device_ids]
    return Mesh(devices, ("learner",), axis_types=(AxisType.Auto,))


def check(args: Args, env: utils.HostEnv) -> None:
    """Refuses flags that this method cannot work with."""
    utils.require(env.spaces.pixels or args.preset != "fast", "--preset fast is for images; leave it out.")
    threads = args.num_processes * len(args.actor_device_ids) * args.num_actor_threads
    learners = args.num_processes * len(args.learner_device_ids)
    reason = f"{threads} actor thread(s) and {learners} learner device(s) share them"
    utils.require_multiple("--num-envs", args.num_envs, math.lcm(threads, learners), reason)

    parts = args.num_minibatches * learners
    reason = f"{args.num_minibatches} minibatches of whole sequences on {learners} device(s)"
    utils.require_multiple("--num-envs", args.num_envs, math.lcm(threads, parts), reason)
    hint = "a minibatch of one step has no spread; lower --num-minibatches, or use --no-norm-adv."
    utils.require(args.num_envs * args.num_steps > args.num_minibatches or not args.norm_adv, hint)

    steps = args.num_envs * args.num_steps // args.num_processes
    obs_bytes = utils.bytes_of(env.spaces.blank_obs) * (1 + args.policy_lag)  # of each rollout under way
    noise_bytes = 4 * env.spaces.num_actions
    shuffle_bytes = 16 * args.update_epochs
    size = steps * (obs_bytes + noise_bytes + shuffle_bytes)
    utils.require_memory("a rollout", size, "--num-envs, --num-steps or --update-epochs")
    state = utils.state_shapes(init_state, args, env.spaces)
    utils.require_memory("the network", utils.bytes_of(state), "--hidden-sizes or --recurrent-size")


def main(args: Args, on_evaluation: utils.Hook = None) -> utils.Result:
    args, saved = utils.start(args, __file__)  # `saved` is a checkpoint to resume, evaluate or start from
    args, env = utils.find_env(args, saved, ATARI)
    args = with_defaults(args, env)
    if saved and args.evaluate:
        policy = utils.saved_policy(saved, init_state, args, env.spaces)
        return utils.evaluate_saved(args, saved, env, player(args, env.spaces, policy, args.deterministic))

    args = split_devices(args, max(1, args.num_envs // args.num_minibatches), env.spaces.pixels)
    check(args, env)
    state = init_state(utils.traced(args), env.spaces, jax.random.PRNGKey(args.seed))
    state = utils.warm_start(args, saved, state, "policy", "return_moments", set_by={"log_std": "init_std"})
    with utils.Run(args, __file__, state, env.spaces, on_evaluation) as run:
        with start_actors(args, env, run.step) as actors:
            train(args, env, actors, run)
    return run.result()


if __name__ == "__main__":
    utils.cli(main, Args, DEFAULTS, PRESETS)
