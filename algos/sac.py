"""Soft actor-critic, for continuous or discrete actions in envs on the host whose steps are costly.

SAC: Haarnoja et al. 2018, arxiv.org/abs/1812.05905
Discrete SAC: Christodoulou 2019, arxiv.org/abs/1910.07207

    actor threads --- rollout k ---> replay --- batches ---> learner, data-parallel
    own envs each <-- policy k - lag ----------------------- over the learner devices

The policy that collects rollout k has learned from k - lag rollouts: with --policy-lag 0 actors and
learner take turns, and with 1 they overlap.

    python algos/sac.py --env-id HalfCheetah-v5
    python algos/sac.py --env-id Hopper-v5 --preset strong
    python algos/sac.py --resume runs/NAME
"""

import contextlib
import functools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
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
from scipy.special import erf

import cleanpod_utils as utils

AUTO = utils.AUTO  # a flag with this default takes its value from DEFAULTS, by the kind of env
Array = utils.Array
Metrics = dict[str, Array]  # by their tags in the log


@dataclass
class Args(utils.HostArgs, utils.CnnArgs):  # the flags of the env, devices, run folder and evaluation
    env_id: str = "HalfCheetah-v5"  # an envpool or Gymnasium id, module:Class or module:make_env
    preset: Literal["default", "fast", "strong", "cleanrl", "gpu"] = "default"  # strong saves env steps

    num_envs: utils.Count = AUTO  # over all actor threads
    num_steps: utils.Count = AUTO  # per env in a rollout
    buffer_size: utils.Count = 1_000_000  # env steps in replay
    save_replay: bool = False  # with each checkpoint, so that a resume need not refill it
    learning_starts: utils.Steps = AUTO  # steps before the first update, at random in a run from scratch
    updates_per_step: utils.Positive = AUTO  # per env step; may be a fraction
    batch_size: utils.Count = AUTO  # steps in each update
    learning_rate: utils.Positive = AUTO  # of Adam, for the policy
    q_lr: utils.Positive = AUTO  # of Adam, for the critics and the temperature
    anneal_lr: bool = AUTO  # lower both learning rates linearly to 0
    gamma: utils.Fraction = 0.99  # discount
    n_step: Annotated[int, (1, 1000)] = AUTO  # rewards in a target before it bootstraps
    tau: Annotated[float, (0, 1, True)] = AUTO  # the share of the way that the targets move to the critics
    target_network_frequency: Annotated[int, (1, 10**9)] = 1  # updates between such moves
    policy_frequency: utils.Count = AUTO  # the policy and the temperature learn in one of this many updates
    alpha: utils.Positive = 0.2  # the temperature, which weighs entropy against reward
    backup_entropy: bool = AUTO  # the critics' targets count the entropy of later steps
    min_q: bool = AUTO  # a value is the lesser of the two critics', and not their mean
    huber: bool = AUTO  # the critics' loss grows only linearly in errors above 1
    hold_noise: Annotated[int, (1, 10_000)] = AUTO  # the warm-up keeps an action for up to this many steps
    autotune: bool = True  # start from --alpha, and tune it towards the target entropy
    target_entropy_scale: utils.Weight = AUTO  # that target is this times log(actions), or -(dimensions)
    hidden_sizes: tuple[utils.Size, ...] = AUTO  # of the policy and of each critic, after the CNN on pixels
    layer_norm: bool = AUTO  # in the critics
    cross_q: bool = AUTO  # CrossQ (Bhatt et al. 2024): batch norm in the critics, in place of their targets
    norm_obs: bool = AUTO  # standardise the observation's vector, if it has one, by its running moments


DEFAULTS = {
    "kind":                 ("pixels",  "discrete", "continuous"),
    "total_timesteps":      (5_000_000, 100_000,    1_000_000),
    "num_envs":             (4,         4,          4),
    "num_steps":            (16,        16,         16),
    "learning_starts":      (20_000,    5_000,      5_000),
    "updates_per_step":     (0.25,      0.5,        1.0),
    "batch_size":           (64,        128,        256),
    "learning_rate":        (3e-4,      1e-3,       3e-4),
    "q_lr":                 (3e-4,      1e-3,       1e-3),
    "anneal_lr":            (False,     True,       False),
    "n_step":               (1,         3,          1),
    "tau":                  (0.005,     0.02,       0.005),
    "policy_frequency":     (1,         1,          1),
    "target_entropy_scale": (0.89,      0.5,        1.0),
    "backup_entropy":       (True,      False,      True),
    "min_q":                (True,      False,      True),
    "huber":                (False,     True,       False),
    "hold_noise":           (1,         100,        100),
    "hidden_sizes":         ((256,),    (128, 128), (256, 256)),
    "layer_norm":           (False,     True,       False),
    "cross_q":              (False,     False,      False),
    "policy_lag":           (0,         0,          0),
    "checkpoint_every":     (100_000,   50_000,     50_000),
    "eval_every":           (250_000,   10_000,     20_000),
}  # fmt: skip
PRESETS = {  # what each changes of the defaults
    "fast": dict(
        num_envs=8,
        num_steps=32,
        updates_per_step=0.5,
        learning_rate=1e-3,
        n_step=2,
        tau=0.02,
        policy_frequency=2,
        hidden_sizes=(128, 128),
    ),
    "strong": dict(
        total_timesteps=100_000,
        num_steps=24,
        batch_size=128,
        learning_rate=1e-3,
        policy_frequency=3,
        target_entropy_scale=0.5,
        cross_q=True,
    ),
    "cleanrl": dict(num_envs=1, alpha=1.0, hold_noise=1, norm_obs=False),  # as its sac_continuous_action.py
    "cleanrl pixels": dict(tau=1.0, target_network_frequency=2000),  # on top of those, as its sac_atari.py
    "gpu": dict(num_envs=32, num_steps=8, updates_per_step=0.25, batch_size=1024, policy_lag=1),
    # On top of "gpu". The host gathers each image of a batch, so a step is used as often as by default.
    "gpu pixels": dict(updates_per_step=1 / 16, batch_size=256, tau=0.02),
}
ATARI = {"episodic_life": True, "reward_clip": True, "repeat_action_probability": 0.0}  # --env-kwargs wins


# ------------------------------------------------------------------------------------------- Networks


class Candidates(NamedTuple):
    """Holds K actions in each of B states. A weighted sum over them is an expectation under the policy.

    They are all the discrete actions, or K = 1 sample of a continuous one.
    """

    weight: Array  # [K, B]
    log_prob: Array  # [K, B]
    action: Array | None  # [B, A]; None stands for every discrete action


class Softmax(NamedTuple):
    logits: Array  # [B, A]; an action is an index, [B, 1]

    def sample(self, gumbel_noise: Array) -> Array:
        return jnp.argmax(self.logits + gumbel_noise, axis=-1, keepdims=True)

    def candidates(self, unused_noise: Array) -> Candidates:
        """Returns all actions, each with its probability: the expectation is exact."""
        log_prob = jax.nn.log_softmax(self.logits).T
        return Candidates(jnp.exp(log_prob), log_prob, None)


class SquashedGaussian(NamedTuple):
    mean: Array  # [B, A], before tanh; the env's bounds are at -1 and 1
    log_std: Array  # [B, A]

    def sample(self, normal_noise: Array) -> Array:
        return jnp.tanh(self.mean + jnp.exp(self.log_std) * normal_noise)

    def candidates(self, normal_noise: Array) -> Candidates:
        """Returns one sample, through which the gradient flows."""
        u = self.mean + jnp.exp(self.log_std) * normal_noise
        log_density = -(normal_noise**2 / 2 + self.log_std + math.log(2 * math.pi) / 2)
        log_slope = 2 * (math.log(2) - u - nn.softplus(-2 * u))  # log(1 - tanh(u)^2), finite for any u
        log_prob = (log_density - log_slope).sum(-1)[None]
        return Candidates(jnp.ones_like(log_prob), log_prob, jnp.tanh(u))


def relu(x: Array) -> Array:
    """Has a slope of 1 at 0, so that an observation that is standardised to all zeros trains hidden layers.

    Without that, an env with a constant observation is not learned on 4 seeds of 5.
    """
    return jnp.where(x < 0, 0, x)


class PolicyNetwork(nn.Module):
    num_actions: int
    discrete: bool
    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array, mask: Array | None) -> Softmax | SquashedGaussian:
        for size in self.hidden_sizes:
            x = relu(nn.Dense(size, kernel_init=orthogonal(1.0))(x))
        if self.discrete:
            logits = nn.Dense(self.num_actions, kernel_init=orthogonal(0.01))(x)
            return Softmax(logits if mask is None else jnp.where(mask, logits, -1e9))
        mean, log_std = jnp.split(nn.Dense(2 * self.num_actions, kernel_init=orthogonal(0.01))(x), 2, axis=-1)
        return SquashedGaussian(mean, -5 + 7 * nn.sigmoid(log_std + 0.5))  # in [-5, 2], at first -0.6


class TwinCritics(nn.Module):
    num_outputs: int  # K: one per discrete action, or one for the continuous action that is passed in
    hidden_sizes: tuple[int, ...]
    layer_norm: bool
    cross_q: bool

    @nn.compact
    def __call__(self, features: Array, action: Array | None) -> Array:
        """Maps features [B, F] to the Q-values of both critics, [2, K, B]."""
        frozen = not self.is_mutable_collection("batch_stats")  # at the latest batch's moments
        norm = functools.partial(nn.BatchNorm, frozen, momentum=0, epsilon=1e-3, axis_name="learner")
        values = []
        for _ in range(2):
            x = features if action is None else jnp.hstack([features, action])
            for size in self.hidden_sizes:
                x = nn.Dense(size, kernel_init=orthogonal(1.0))(x)
                x = relu(nn.LayerNorm()(x) if self.layer_norm else x)
                x = norm()(x) if self.cross_q else x
            values.append(nn.Dense(self.num_outputs, kernel_init=orthogonal(0.1))(x).T)
        return jnp.stack(values) * (10 if self.cross_q else 1)  # to reach values in the hundreds sooner


class Encoder(nn.Module):
    dtype: type = jnp.float32  # of the CNN's arithmetic. Its parameters and its output are always float32

    @nn.compact
    def __call__(self, obs: utils.Obs) -> Array:
        """Maps images [B, H, W, C], vectors [B, D] or both to features [B, F]."""
        if obs.image is None:
            return obs.vector
        init = orthogonal(math.sqrt(2))
        conv = functools.partial(nn.Conv, padding="VALID", kernel_init=init, dtype=self.dtype)
        # The Nature CNN covers 36 + 8k pixels each way, as 84 are. It would be blind to any left over.
        margins = [(0, max(36 - size, (36 - size) % 8)) for size in obs.image.shape[1:3]]
        x = nn.relu(conv(32, (8, 8), strides=4, padding=margins)(obs.image / 255))
        x = nn.relu(conv(64, (4, 4), strides=2)(x))
        x = nn.relu(conv(64, (3, 3), strides=1)(x))
        x = jnp.float32(nn.relu(nn.Dense(512, kernel_init=init, dtype=self.dtype)(x.reshape(len(x), -1))))
        return x if obs.vector is None else jnp.hstack([x, obs.vector])


class Network(NamedTuple):
    torso: Encoder  # which only the critics train
    head: PolicyNetwork
    critics: TwinCritics


def build_network(args: Args, spaces: utils.Spaces, training: bool = True) -> Network:
    dtype = jnp.bfloat16 if args.bfloat16 and training else jnp.float32  # so it plays alike on any machine
    head = PolicyNetwork(spaces.num_actions, spaces.discrete, args.hidden_sizes)
    outputs = spaces.num_actions if spaces.discrete else 1
    return Network(
        Encoder(dtype), head, TwinCritics(outputs, args.hidden_sizes, args.layer_norm, args.cross_q)
    )


# ---------------------------------------------------------------------------------------------- Maths


class Policy(NamedTuple):
    """Holds all that acting needs."""

    torso: optax.Params
    head: optax.Params
    obs_moments: utils.Moments | None


class Rollout(NamedTuple):
    """Holds T steps in each of B envs, [T, B, ...]."""

    obs: utils.Obs  # as the env gave it, not yet prepared
    action: Array
    next_obs: utils.Obs  # what the action led to, even where the env then reset
    reward: Array
    terminated: Array
    truncated: Array  # by a time limit


class Batch(NamedTuple):
    """Holds N steps to learn from, [N, ...]."""

    obs: utils.Obs
    action: Array
    reward: Array  # the discounted sum over up to n steps
    discount: Array  # of the value of `next_obs`
    next_obs: utils.Obs  # after those steps
    noise: Array  # [N, 2, A], for the policy's candidates at `obs` and at `next_obs`


def n_step_return(reward: Array, terminated: Array, cut: Array, gamma: float) -> tuple[Array, Array, Array]:
    """Returns r_0 + ... + gamma^(k-1) r_k-1, the discount gamma^k of what follows, and k. [..., n]

    The sum ends early, at k < n, after a termination (whose discount is 0) or a cut.
    """
    ended = terminated | cut
    within = np.cumsum(ended, axis=-1) == ended  # true up to and including the first end
    k = within.sum(-1)
    total = (np.where(within, reward, 0) * gamma ** np.arange(reward.shape[-1])).sum(-1)
    return np.float32(total), np.float32(np.where((terminated & within).any(-1), 0, gamma**k)), k


def soft_value(q: Array, candidates: Candidates, alpha: Array) -> Array:
    """Returns V(s) = E_a~pi [Q(s, a) - alpha log pi(a | s)], from `q` [K, B]."""
    return (candidates.weight * (q - alpha * candidates.log_prob)).sum(0)


def critic_loss(q: Array, next_value: Array, batch: Batch, huber: bool) -> tuple[Array, Metrics]:
    """Returns the sum over both critics of (Q(s, a) - r - discount V(s'))^2, and its metrics.

    `q` is [2, B].
    """
    error = q - batch.reward - batch.discount * next_value
    loss = (2 * optax.huber_loss(error) if huber else error**2).mean(1).sum()
    return loss, {"losses/qf_loss": loss / 2, "losses/qf_values": q.mean()}


def policy_loss(
    q: Array, candidates: Candidates, alpha: Array, target_entropy: Array
) -> tuple[Array, Metrics]:
    """Returns -V(s) for the policy plus log(alpha) (H - target) for the temperature, and their metrics."""
    actor_loss = -soft_value(q, candidates, lax.stop_gradient(alpha)).mean()
    entropy = -(candidates.weight * candidates.log_prob).sum(0).mean()
    loss = actor_loss + jnp.log(alpha) * lax.stop_gradient(entropy - target_entropy)
    return loss, {"losses/actor_loss": actor_loss, "losses/entropy": entropy, "losses/alpha": alpha}


# --------------------------------------------------------------------------------------------- Replay


class Replay:
    """Holds the latest steps of each env in rings: step t is in row t % length."""

    def __init__(self, args: Args, env: utils.HostEnv) -> None:
        self.args = args
        self.num_actions = env.spaces.num_actions
        self.length = args.buffer_size // args.num_envs
        obs = utils.stored_form(env.spaces.blank_obs)
        row = Rollout(
            obs, np.zeros(env.spaces.action_width, np.float32), obs, np.float32(0), np.False_, np.False_
        )
        self.steps, self.frames = utils.make_rings(args, env, row, self.length)
        self.added = np.zeros(1, np.int64)  # steps per env so far
        self.ahead: dict[int, Future[utils.Tree]] = {}  # the next cycle's batches, by its first step
        self.oldest = np.zeros(args.num_envs // args.num_processes, np.int64)  # the first step that is whole

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns all its state, for --save-replay to write or to fill in."""
        frames = self.frames.arrays() if self.frames else {}
        return utils.named_leaves({"steps": self.steps, "added": self.added, "oldest": self.oldest, **frames})

    def cut(self) -> None:
        """Ends each env's episode as a time limit would: envs restart on a resume."""
        self.steps.truncated[(self.added - 1) % self.length] = True

    def add(self, rollout: Rollout) -> None:
        if self.frames:
            rollout = self.store_images(rollout)
        rows = (self.added + np.arange(len(rollout.reward))) % self.length
        for ring, x in zip(jax.tree.leaves(self.steps), jax.tree.leaves(rollout)):
            ring[rows] = x
        self.added += len(rows)
        self.oldest[:] = np.maximum(self.oldest, self.added - self.length)
        if self.frames:  # whose ring may have run out first
            envs = np.arange(len(self.oldest))
            while (
                lost := self.steps.obs.image[self.oldest % self.length, envs] < self.frames.oldest()
            ).any():
                self.oldest += lost

    def store_images(self, rollout: Rollout) -> Rollout:
        """Returns it with positions for images. In an episode, a step's image is where the last one led."""
        newest = (self.added[0] - 1) % self.length
        latest = self.steps.next_obs.image[newest].copy()
        first = self.steps.terminated[newest] | self.steps.truncated[newest] | (self.added == 0)
        positions, next_positions = np.zeros((2, *rollout.reward.shape), np.int64)
        for t, env in np.ndindex(rollout.reward.shape):
            positions[t, env] = self.frames.add(env, rollout.obs.image[t, env]) if first[env] else latest[env]
            next_positions[t, env] = latest[env] = self.frames.add(env, rollout.next_obs.image[t, env])
            first[env] = rollout.terminated[t, env] | rollout.truncated[t, env]
        return rollout._replace(
            obs=rollout.obs._replace(image=positions),
            next_obs=rollout.next_obs._replace(image=next_positions),
        )

    def read(self, ring: utils.Obs, times: Array, env: Array) -> utils.Obs:
        obs = utils.take(ring, (times % self.length, env))
        return obs._replace(image=self.frames.read(env, obs.image)) if self.frames else obs

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Batch:
        env = rng.integers(len(self.oldest), size=shape)
        start = rng.integers(self.oldest[env], self.added[0])
        times = start[..., None] + np.arange(self.args.n_step)
        rows = times % self.length, env[..., None]
        is_newest = times >= self.added - 1  # what follows that in the ring is the oldest step
        cut = self.steps.truncated[rows] | is_newest
        reward, discount, k = n_step_return(
            self.steps.reward[rows], self.steps.terminated[rows], cut, self.args.gamma
        )
        return Batch(
            obs=self.read(self.steps.obs, start, env),
            action=self.steps.action[start % self.length, env],
            reward=reward,
            discount=discount,
            next_obs=self.read(self.steps.next_obs, start + k - 1, env),
            noise=rng.standard_normal((*shape, 2, self.num_actions), np.float32),
        )


# ---------------------------------------------------------------------------------------------- Actor


def noise_of(spaces: utils.Spaces) -> utils.Noise:
    return utils.Noise("gumbel" if spaces.discrete else "normal", (spaces.num_actions,))


def act(network: Network, policy: Policy, obs: utils.Obs, noise: Array) -> Array:
    """Samples an action. Noise of 0 gives the mean action, or the most likely one."""
    features = network.torso.apply(policy.torso, utils.prepare(obs, policy.obs_moments))
    return network.head.apply(policy.head, features, obs.mask).sample(noise)


def random_action(spaces: utils.Spaces, obs: utils.Obs, noise: np.ndarray) -> np.ndarray:
    """Returns a uniformly random legal action, from the noise that `act` would get."""
    if not spaces.discrete:
        return erf(noise / math.sqrt(2))
    return np.argmax(
        noise if obs.mask is None else np.where(obs.mask, noise, -np.inf), axis=-1, keepdims=True
    )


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
        self.held_noise = utils.HeldNoise(args.hold_noise, self.rngs, indices)
        self.step = first_step  # of the whole run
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
        act_now = utils.bind(act, self.network, policy)
        rows = []
        random_steps = 0 if self.args.init_from else self.args.learning_starts
        noises = noise_of(self.spaces).for_steps(self.args.num_steps, self.rngs)
        for noise in self.held_noise.hold(noises) if self.step < random_steps else noises:
            if self.stopping:
                raise InterruptedError
            obs = envs.obs
            if self.step < random_steps:
                action = random_action(self.spaces, obs, noise)
            else:
                action = np.asarray(act_now(obs, noise))
            step = envs.step(action)
            rows.append(Rollout(obs, action, step.final_obs, step.reward, step.terminated, step.truncated))
            self.step += self.args.num_envs
        return utils.stack(rows), envs.episodes.take()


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
    critics: optax.Params
    targets: tuple[optax.Params, optax.Params]  # of the torso and the critics
    log_alpha: Array
    critic_opt_state: optax.OptState
    policy_opt_state: optax.OptState


def make_optimizer(args: Args) -> optax.GradientTransformation:
    """Returns Adam without its learning rate."""
    return optax.scale_by_adam(b1=0.5 if args.cross_q else 0.9)


@functools.partial(jax.jit, static_argnames="spaces")
def init_state(args: Args, spaces: utils.Spaces, key: Array) -> LearnerState:
    network = build_network(args, spaces)
    obs = spaces.blank_obs
    torso_key, head_key, critics_key = jax.random.split(key, 3)
    features, torso = network.torso.init_with_output(torso_key, utils.channels_last(obs))
    dist, head = network.head.init_with_output(head_key, features, obs.mask)
    critics = network.critics.init(critics_key, features, dist.candidates(0.0).action)
    log_alpha = jnp.log(args.alpha)
    return LearnerState(
        policy=Policy(torso, head, utils.no_obs_moments(obs) if args.norm_obs else None),
        critics=critics,
        targets=(torso, critics),
        log_alpha=log_alpha,
        critic_opt_state=make_optimizer(args).init((torso, critics)),
        policy_opt_state=make_optimizer(args).init((head, log_alpha)),
    )


def temperature(args: Args, log_alpha: Array) -> Array:
    return jnp.exp(log_alpha) if args.autotune else args.alpha


def combined(args: Args, q: Array) -> Array:
    """Combines the two critics. The lesser counters overestimation, but also punishes untried actions."""
    return q.min(0) if args.min_q else q.mean(0)


def q_gradient(
    args: Args, network: Network, state: LearnerState, batch: Batch
) -> tuple[optax.Updates, utils.Tree]:
    """Returns the gradient of torso and critics, with the features, batch norm's moments and the metrics."""
    discrete = network.head.discrete
    target_torso, target_critics = state.targets
    policy_input = network.torso.apply(state.policy.torso, batch.next_obs)
    next_dist = network.head.apply(state.policy.head, policy_input, batch.next_obs.mask)
    candidates = next_dist.candidates(batch.noise[:, 1])
    next_features = network.torso.apply(target_torso, batch.next_obs)

    def loss(torso: optax.Params, critics: optax.Params) -> tuple[Array, utils.Tree]:
        features = network.torso.apply(torso, batch.obs)
        batch_stats = {}
        if args.cross_q:  # both steps in one batch, so that batch norm treats them alike
            both = jnp.vstack([features, next_features]), jnp.vstack([batch.action, candidates.action])
            both_q, batch_stats = network.critics.apply(critics, *both, mutable="batch_stats")
            q, next_q = jnp.split(both_q, 2, axis=-1)
        else:
            q = network.critics.apply(critics, features, None if discrete else batch.action)
            next_q = network.critics.apply(target_critics, next_features, candidates.action)
        # This marks the action taken among the K, [K, B]. A continuous action has K = 1.
        taken = jnp.arange(network.head.num_actions)[:, None] == batch.action.T if discrete else True
        alpha = temperature(args, state.log_alpha) if args.backup_entropy else 0
        next_value = lax.stop_gradient(soft_value(combined(args, next_q), candidates, alpha))
        value, metrics = critic_loss(jnp.where(taken, q, 0).sum(1), next_value, batch, args.huber)
        return value, (features, batch_stats, metrics)

    return jax.grad(loss, (0, 1), has_aux=True)(state.policy.torso, state.critics)


def target_entropy(args: Args, head: PolicyNetwork, mask: Array | None) -> Array:
    if not head.discrete:
        return -args.target_entropy_scale * head.num_actions
    return args.target_entropy_scale * jnp.log(head.num_actions if mask is None else mask.sum(-1)).mean()


def policy_gradient(
    args: Args, network: Network, state: LearnerState, features: Array, batch: Batch
) -> tuple[optax.Updates, Metrics]:
    """Returns the gradient of the policy's head and the temperature, with the metrics."""
    target = target_entropy(args, network.head, batch.obs.mask)

    def loss(head: optax.Params, log_alpha: Array) -> tuple[Array, Metrics]:
        candidates = network.head.apply(head, features, batch.obs.mask).candidates(batch.noise[:, 0])
        q = network.critics.apply(state.critics, features, candidates.action)
        return policy_loss(combined(args, q), candidates, temperature(args, log_alpha), target)

    return jax.grad(loss, (0, 1), has_aux=True)(state.policy.head, state.log_alpha)


def update(
    args: Args, network: Network, anneal: Array, policy_too: bool, state: LearnerState, batch: Batch
) -> tuple[LearnerState, Metrics]:
    """Takes one step on a batch, of which each device has a share.

    Both gradients are at the same parameters.
    """
    torso, head, moments = state.policy
    adam = make_optimizer(args)
    batch = batch._replace(
        obs=utils.prepare(batch.obs, moments), next_obs=utils.prepare(batch.next_obs, moments)
    )

    grads, (features, batch_stats, metrics) = q_gradient(args, network, state, batch)
    state = state._replace(critics=state.critics | batch_stats)
    direction, critic_opt_state = adam.update(lax.pmean(grads, "learner"), state.critic_opt_state)
    torso, critics = optax.tree.add_scale((torso, state.critics), -args.q_lr * anneal, direction)
    tau = jnp.where(critic_opt_state.count % args.target_network_frequency == 0, args.tau, 0)
    targets = optax.incremental_update((torso, critics), state.targets, tau)

    log_alpha = state.log_alpha
    policy_opt_state = state.policy_opt_state
    if policy_too:
        grads, policy_metrics = policy_gradient(args, network, state, features, batch)
        (for_head, for_alpha), policy_opt_state = adam.update(lax.pmean(grads, "learner"), policy_opt_state)
        head = optax.tree.add_scale(head, -args.learning_rate * anneal, for_head)
        log_alpha -= args.q_lr * anneal * for_alpha
        metrics |= policy_metrics
    policy = Policy(torso, head, moments)
    return LearnerState(policy, critics, targets, log_alpha, critic_opt_state, policy_opt_state), metrics


def learn(
    args: Args, network: Network, state: LearnerState, batches: Batch, progress: Array
) -> tuple[LearnerState, Metrics]:
    """Makes one cycle's updates.

    `batches` is [groups, policy_frequency, N, ...]; a policy step ends a group.
    """
    anneal = 1 - progress if args.anneal_lr else 1
    if state.policy.obs_moments is not None:
        moments = utils.update_obs_moments(state.policy.obs_moments, utils.merge_axes(batches.obs))
        state = state._replace(policy=state.policy._replace(obs_moments=moments))

    def update_group(state: LearnerState, group: Batch) -> tuple[LearnerState, Metrics]:
        critics_only = functools.partial(update, args, network, anneal, False)
        state, _ = lax.scan(critics_only, state, utils.take(group, np.s_[:-1]))
        return update(args, network, anneal, True, state, utils.take(group, -1))

    state, metrics = lax.scan(update_group, state, batches)
    trained = state.policy.torso, state.policy.head, state.critics["params"]
    return state, lax.pmean(jax.tree.map(jnp.mean, metrics), "learner") | {
        "losses/policy_norm": optax.tree.norm(trained),
        "charts/learning_rate": args.learning_rate * anneal,
    }


# How the learner devices share out a cycle's batches; P() is a copy on each.
BY_SAMPLE = P(None, None, "learner")


@functools.partial(jax.jit, static_argnames=("mesh", "network"))
def learn_on_mesh(
    mesh: Mesh, args: Args, network: Network, state: LearnerState, batches: Batch, progress: float
) -> tuple[LearnerState, Metrics]:
    """Runs `learn` on every learner device, each with its share of every batch."""
    in_specs = (P(), None, P(), BY_SAMPLE, P())
    # Without check_vma, `grad` gives each device's own gradient, which the update then averages.
    sharded = jax.shard_map(learn, mesh=mesh, in_specs=in_specs, out_specs=P(), check_vma=False)
    return sharded(args, network, state, batches, progress)


def updates_due(args: Args, replay: Replay, step: int, group: int = 1) -> int:
    """Counts the groups of updates in the cycle that began at `step`. A remainder carries over."""
    if replay.added[0] * args.num_envs < args.learning_starts:
        return 0
    end = step + args.num_envs * args.num_steps
    return int(end * args.updates_per_step / group) - int(step * args.updates_per_step / group)


@contextlib.contextmanager
def drawn(args: Args, replay: Replay, draw: Callable[[int], utils.Tree], step: int) -> Iterator[utils.Tree]:
    """Yields `draw(step)`. With a policy lag, a thread draws for the next cycle while the block learns.

    Those batches always lack the newest rollout, so timing cannot change them.
    """
    with ThreadPoolExecutor(1) as sampler:
        own = replay.ahead.pop(step).result() if step in replay.ahead else draw(step)
        later = step + args.num_envs * args.num_steps
        replay.ahead = {later: sampler.submit(draw, later)} if args.policy_lag else {}
        yield own


def learn_from_replay(
    args: Args, network: Network, mesh: Mesh, state: LearnerState, replay: Replay, step: int
) -> tuple[LearnerState, Metrics]:
    """Sends all of a cycle's batches to the devices at once, and makes all its updates in one call."""

    def draw(step: int) -> Batch:
        groups = updates_due(args, replay, step, args.policy_frequency)
        rng = np.random.default_rng(utils.seed_for(args.seed, "replay", args.process_id, step))
        return replay.sample(rng, (groups, args.policy_frequency, args.batch_size // args.num_processes))

    if not updates_due(args, replay, step, args.policy_frequency):
        return state, {}
    with drawn(args, replay, draw, step) as batches:
        if args.num_processes > 1:  # each holds its own replay's part
            batches = jax.make_array_from_process_local_data(NamedSharding(mesh, BY_SAMPLE), batches)
        return learn_on_mesh(mesh, utils.traced(args), network, state, batches, step / args.total_timesteps)


def train(args: Args, env: utils.HostEnv, actors: list[Actor], replay: Replay, run: utils.Run) -> None:
    network = build_network(args, env.spaces)
    mesh = learner_mesh(args)
    state = jax.device_put(run.state, NamedSharding(mesh, P()))  # on a resume, the checkpoint's
    cycle_steps = args.num_envs * args.num_steps
    under_way: deque = deque()  # for each rollout, a future from each actor
    while True:
        if run.evaluation_due:
            policy = local_copy(state.policy, actors[0].device)
            run.evaluate(env, player(args, env.spaces, policy, deterministic=True))
        if run.finished:
            return

        # 1 + policy_lag rollouts are under way, so thread timing cannot change which policy acts.
        cycles_left = (args.total_timesteps - run.step) / cycle_steps
        while len(under_way) < min(1 + args.policy_lag, cycles_left):
            futures = [
                actor.submit(actor.collect, local_copy(state.policy, actor.device)) for actor in actors
            ]
            under_way.append(futures)
        rollouts, episodes, waits = receive(actors, under_way.popleft(), run)

        rollout = jax.tree.map(lambda *x: np.concatenate(x, axis=1), *rollouts)
        utils.require_finite(rollout, "the rollout", run.step + cycle_steps)  # as replay may be saved
        replay.add(rollout)
        state, metrics = learn_from_replay(args, network, mesh, state, replay, run.step)
        run.end_cycle(state, cycle_steps, metrics | waits, episodes)


# -------------------------------------------------------------------------------------------- Playing


@functools.partial(jax.jit, static_argnames="network")
def choose(
    network: Network, policy: Policy, memory: None, obs: utils.Obs, reward: Array, noise: Array
) -> tuple[None, Array]:
    """Takes a step of the `Player`, which has no memory and no use for the last reward."""
    return None, act(network, policy, obs, noise)


def player(args: Args, spaces: utils.Spaces, policy: Policy, deterministic: bool) -> utils.Player:
    """Returns the agent as it plays in evaluation, from `load_policy` and in an ONNX file."""
    return utils.Player(
        choose=functools.partial(choose, build_network(args, spaces, training=False), policy),
        draw_noise=noise_of(spaces),
        deterministic=deterministic,
    )


def load_policy(run_dir: str | Path, best: bool = False, deterministic: bool = True) -> utils.SavedPolicy:
    """Returns a run's latest or best policy. It takes the mean action if `deterministic`."""
    return utils.load_policy(__file__, Args, init_state, player, run_dir, best, deterministic)


# ----------------------------------------------------------------------------------------------- Main


def with_defaults(args: Args, env: utils.HostEnv) -> Args:
    args = utils.with_precision(args, has_cnn=env.spaces.pixels)
    found: dict[str, object] = {"norm_obs": env.spaces.blank_obs.vector is not None}
    if not env.spaces.discrete and env.spaces.num_actions > 2:  # held actions trap a body of many joints
        found["hold_noise"] = 1
    return utils.fill_defaults(args, env.spaces.kind, DEFAULTS, PRESETS, found)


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
    hint = "NormalizeReward hides the env's scores, and this script has no such normaliser; drop the wrapper."
    utils.require("norm_reward" not in env.normalisers, hint)
    spaces = env.spaces
    utils.require(spaces.bounded, "tanh cannot span unbounded actions; bound them, or use sebulba_ppo.py.")
    utils.require(not spaces.pixels or args.preset != "fast", "--preset fast is for vectors; leave it out.")
    hint = "CleanRL has no SAC for discrete actions on vectors; leave out --preset cleanrl."
    utils.require(spaces.kind != "discrete" or args.preset != "cleanrl", hint)
    hint = "--preset strong and --cross-q are for vectors and continuous actions; leave them out."
    utils.require(spaces.kind == "continuous" or not (args.cross_q or args.preset == "strong"), hint)
    utils.require(
        spaces.blank_obs.vector is not None or not args.norm_obs, "--norm-obs is for vectors; leave it out."
    )
    hint = "no policy has more entropy than the uniform one; give a --target-entropy-scale of at most 1."
    utils.require(not spaces.discrete or args.target_entropy_scale <= 1, hint)

    threads = args.num_processes * len(args.actor_device_ids) * args.num_actor_threads
    learners = args.num_processes * len(args.learner_device_ids)
    utils.require_multiple("--num-envs", args.num_envs, threads, f"{threads} actor thread(s) share them")
    utils.require_multiple(
        "--batch-size", args.batch_size, learners, f"{learners} learner device(s) share it"
    )

    least = max(args.learning_starts, args.batch_size, args.num_envs * max(args.num_steps, args.n_step))
    reason = "it must hold the warm-up (--learning-starts), a batch, a rollout and a sample from each env"
    utils.require(
        args.buffer_size >= least, f"--buffer-size {args.buffer_size}: {reason}; give {least} or more."
    )

    updates = math.ceil(args.num_envs * args.num_steps * args.updates_per_step)
    sample_bytes = 2 * utils.bytes_of(env.spaces.blank_obs) + 40 * args.n_step  # its rewards are summed too
    size = updates * args.batch_size // args.num_processes * sample_bytes
    utils.require_memory("a cycle's batches", size, "--batch-size, --updates-per-step or --num-steps")
    state = utils.state_shapes(init_state, args, env.spaces)
    utils.require_memory("the network", utils.bytes_of(state), "--hidden-sizes")


def main(args: Args, on_evaluation: utils.Hook = None) -> utils.Result:
    args, saved = utils.start(args, __file__)  # `saved` is a checkpoint to resume, evaluate or start from
    args, env = utils.find_env(args, saved, ATARI, factored=False)
    args = with_defaults(args, env)
    if saved and args.evaluate:
        policy = utils.saved_policy(saved, init_state, args, env.spaces)
        return utils.evaluate_saved(args, saved, env, player(args, env.spaces, policy, deterministic=True))

    if not env.spaces.pixels:
        utils.fit_threads(args.batch_size, (env.spaces.blank_obs.vector.size, *args.hidden_sizes))
    args = split_devices(args, args.batch_size, env.spaces.pixels)
    check(args, env)
    replay = Replay(args, env)
    learned = "policy", "critics", "targets", "log_alpha"
    set_by = {"log_alpha": "alpha"} if args.autotune else {}
    state = init_state(utils.traced(args), env.spaces, jax.random.PRNGKey(args.seed))
    state = utils.warm_start(args, saved, state, *learned, set_by=set_by)
    with utils.Run(
        args, __file__, state, env.spaces, on_evaluation, replay.arrays(), args.save_replay
    ) as run:
        if run.step and not run.finished and not replay.added[0]:
            run.say(f"no saved replay (--save-replay): refilling {args.learning_starts:,} steps first")
        replay.cut()
        with start_actors(args, env, run.step) as actors:
            train(args, env, actors, replay, run)
    return run.result()


if __name__ == "__main__":
    utils.cli(main, Args, DEFAULTS, PRESETS)
