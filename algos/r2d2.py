"""R2D2: recurrent Q-learning from a prioritised replay of sequences, on the Sebulba architecture.

R2D2: Kapturowski et al. 2019, openreview.net/forum?id=r1lyTjAqYX

    actor threads --- rollout k ---> replay --- sequences ---> learner, data-parallel
    own envs each                           <-- priorities --- over the learner devices
                  <-- policy k+1-lag -------------------------

    a sequence:  stored memory -> | burn-in | trained steps | n more, for the last targets |

    python algos/r2d2.py --env-id Breakout-v5 --preset fast
    python algos/r2d2.py --env-id CartPole-v1 --no-stored-state --burn-in 0    # DRQN
"""

import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.linen.initializers import orthogonal
from jax import P, lax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, Mesh, NamedSharding

if TYPE_CHECKING or not __package__:
    import utils
    from utils import AUTO, Array, Metrics
else:  # installed, as a module of cleanpod
    from . import utils
    from .utils import AUTO, Array, Metrics


@utils.pytree
@dataclass
class Args(utils.RunArgs):
    env_id: str = "Breakout-v5"  # an envpool or Gymnasium id, module:Name-v0 or module:make_env
    env_backend: Literal["auto", "envpool", "gymnasium"] = "auto"  # auto takes envpool if it has the id
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # options for the env
    seed: int = 1  # of the network, the envs and all noise
    total_timesteps: int = AUTO  # env steps over all envs, rounded up to a whole cycle
    preset: Literal["textbook", "fast", "gpu"] = "textbook"  # fast scores sooner by the clock; gpu fills one

    num_envs: int = AUTO  # over all actor threads
    num_steps: int = AUTO  # per env in a rollout
    buffer_size: int = AUTO  # env steps in replay
    learning_starts: int = AUTO  # steps before the first update; a resume refills replay this far
    updates_per_step: float = AUTO  # per env step; may be a fraction
    batch_size: int = AUTO  # sequences in each update
    sequence_length: int = AUTO  # steps of a sequence that are trained on
    sequence_stride: int = AUTO  # steps from one sequence's start to the next; by default half the length
    burn_in: int = AUTO  # steps before those, which only warm the memory up
    stored_state: bool = True  # begin a sequence with the actor's memory, instead of zeros (paper)
    learning_rate: float = AUTO  # of Adam
    anneal_lr: bool = AUTO  # lower the learning rate linearly to 0
    adam_eps: float = utils.Usual(1e-3)  # in Adam's denominator (paper); --preset fast lowers it
    max_grad_norm: float = 40.0  # longer gradients are scaled down to this (ours)
    gamma: float = 0.997  # discount (paper)
    n_step: int = 5  # rewards in a target before it bootstraps (paper)
    target_network_frequency: int = AUTO  # updates between copies to the target network
    priority_exponent: float = 0.9  # 0 samples uniformly (paper)
    importance_exponent: float = 0.6  # 1 undoes all of the bias from priorities (paper)
    epsilon: float = 0.4  # the first env's chance of a random action (paper)
    epsilon_power: float = 8.0  # the last env's is --epsilon to this power (paper)
    epsilon_decay_steps: int = AUTO  # each env's falls from 1 to its own value in this many steps
    eval_epsilon: float = 0.01  # the chance of a random action in evaluation (ours)
    cell: Literal["lstm", "gru"] = "lstm"  # the recurrent layer (paper)
    recurrent_size: int = AUTO  # units in that layer, and in each dueling head
    hidden_sizes: tuple[int, ...] = (64,)  # of the torso on vectors (ours)
    motion_gain: float = AUTO  # add this times each frame's difference from its stack's mean (ours)

    policy_lag: int = 0  # 0: actors and learner take turns; 1: they overlap, on a policy one cycle old
    num_actor_threads: int = 1  # per actor device
    actor_device_ids: tuple[int, ...] = AUTO  # by default the CPU, or a quarter of the accelerators
    learner_device_ids: tuple[int, ...] = AUTO  # by default all; on a CPU, ids above 0 make more
    save_replay: bool = False  # with each checkpoint, so that a resume need not refill it
    worker_processes: bool = False  # each actor thread steps its envs in a process of its own
    obs_layout: Literal["auto", "vector", "chw", "hwc", "format-1"] = "auto"  # how to read a 2-D or 3-D Box
    frame_stack: int = 1  # the network sees this many of the latest observations
    eval_env_kwargs: dict[str, Any] = field(default_factory=dict)  # options that differ in evaluation


DEFAULTS = {  # "Acme" is its single-machine Atari example. The values for vectors are ours.
    "kind":                     ("pixels",   "discrete", "fast",  "gpu"),  # the source for pixels:
    "total_timesteps":          (10_000_000, 200_000,    500_000, AUTO),   # ours
    "num_envs":                 (16,         16,         AUTO,    128),    # ours
    "num_steps":                (32,         16,         AUTO,    16),     # ours
    "buffer_size":              (1_000_000,  100_000,    500_000, AUTO),   # ours, to fit in 8 GB
    "learning_starts":          (10_000,     2_000,      5_000,   AUTO),   # ours
    "updates_per_step":         (1 / 256,    1 / 32,     1 / 32,  AUTO),   # ours: 5 uses of each step
    "batch_size":               (32,         32,         16,      64),     # Acme; the paper has 64
    "sequence_length":          (40,         20,         8,       AUTO),   # Acme; the paper has 80
    "burn_in":                  (8,          8,          2,       AUTO),   # Acme; the paper has 40
    "learning_rate":            (1e-4,       2e-3,       4e-4,    AUTO),   # paper
    "anneal_lr":                (False,      True,       AUTO,    AUTO),   # paper
    "adam_eps":                 (1e-3,       1e-3,       1e-6,    AUTO),   # paper
    "target_network_frequency": (1200,       50,         100,     AUTO),   # Acme; the paper has 2500
    "epsilon_decay_steps":      (0,          20_000,     20_000,  AUTO),   # paper
    "recurrent_size":           (512,        64,         128,     AUTO),   # paper
    "motion_gain":              (0.0,        0.0,        16.0,    AUTO),   # the paper has none
    "checkpoint_every":         (100_000,    50_000,     AUTO,    AUTO),   # ours
    "eval_every":               (500_000,    20_000,     50_000,  AUTO),   # ours
}  # fmt: skip
ATARI = {"episodic_life": False, "reward_clip": False, "repeat_action_probability": 0.0}  # --env-kwargs wins
FAST_ATARI = ATARI | {"episodic_life": True, "reward_clip": True, "img_height": 52, "img_width": 52}


# ------------------------------------------------------------------------------------------- Networks


class Inputs(NamedTuple):
    """What the network is fed at a step."""

    obs: Array
    last_action: Array
    last_reward: Array
    first: Array  # of an episode: the memory is cleared, and the two above are ignored


class Network(nn.Module):
    num_actions: int
    hidden_sizes: tuple[int, ...]
    cell: str
    size: int
    packing: Any = None  # of an image and a vector
    motion_gain: float = 0.0

    def blank_memory(self, count: int) -> np.ndarray:
        return np.zeros((count, self.size * (2 if self.cell == "lstm" else 1)), np.float32)

    @nn.compact
    def __call__(self, inputs: Inputs, memory: Array) -> tuple[Array, Array]:
        """[T, B, ...] and the memory before, [B, M] -> Q-values [T, B, A] and the memory after."""
        cell, gates = (lstm_step, 4) if self.cell == "lstm" else (gru_step, 3)
        # All that needs no memory is computed for every step at once, outside the scan.
        obs, last_action, last_reward, first = (x.reshape(-1, *x.shape[2:]) for x in inputs)
        x = obs if obs.ndim == 2 else obs.transpose(0, 2, 3, 1)
        x = x + self.motion_gain * (x - x.mean(-1, keepdims=True)) if self.motion_gain else x
        features = Encoder(self.hidden_sizes, relu=True)(self.packing.split(x)[0] if self.packing else x)
        last = jnp.column_stack([nn.one_hot(last_action, self.num_actions), rescale(last_reward)])
        x = jnp.hstack([features, jnp.where(first[:, None], 0, last)])
        drives = nn.Dense(gates * self.size, kernel_init=orthogonal())(x).reshape(*inputs.first.shape, -1)
        kernel = self.param("recurrent_kernel", orthogonal(), (self.size, gates * self.size))

        def step(memory: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            drive, first = now
            memory = cell(kernel, jnp.where(first[:, None], 0, memory), drive)
            return memory, memory[:, : self.size]

        memory, outputs = lax.scan(step, memory, (drives, inputs.first))
        heads = nn.Dense(2 * self.size, kernel_init=orthogonal(math.sqrt(2)))
        for_value, for_advantage = jnp.split(nn.relu(heads(outputs.reshape(len(x), -1))), 2, axis=-1)
        advantage = nn.Dense(self.num_actions, kernel_init=orthogonal(0.1))(for_advantage)
        q = nn.Dense(1, kernel_init=orthogonal(0.1))(for_value) + advantage - advantage.mean(1, keepdims=True)
        return q.reshape(*inputs.first.shape, -1), memory


def lstm_step(kernel: Array, memory: Array, drive: Array) -> Array:
    """[output | cell] -> the same after a step. `drive` is the input's part of the gates."""
    output, cell = jnp.split(memory, 2, axis=-1)
    write, keep, new, show = jnp.split(drive + output @ kernel, 4, axis=-1)
    cell = nn.sigmoid(keep + 1) * cell + nn.sigmoid(write) * nn.tanh(new)  # + 1: it starts out remembering
    return jnp.hstack([nn.sigmoid(show) * nn.tanh(cell), cell])


def gru_step(kernel: Array, memory: Array, drive: Array) -> Array:
    read, keep, new = jnp.split(drive, 3, axis=-1)
    own_read, own_keep, own_new = jnp.split(memory @ kernel, 3, axis=-1)
    keep = nn.sigmoid(keep + own_keep + 1)
    return keep * memory + (1 - keep) * nn.tanh(new + nn.sigmoid(read + own_read) * own_new)


class Encoder(nn.Module):
    hidden_sizes: tuple[int, ...]
    relu: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Vectors [B, D], uint8 images [B, H, W, C], or a tuple of both -> features [B, F]."""
        if isinstance(x, tuple):
            return jnp.hstack([Encoder(self.hidden_sizes, self.relu)(part) for part in x])
        init = orthogonal(math.sqrt(2))
        if x.ndim == 2:
            for size in self.hidden_sizes:
                x = (nn.relu if self.relu else nn.tanh)(nn.Dense(size, kernel_init=init)(x))
            return x
        # The Nature CNN covers 36 + 8k pixels each way, and would be blind to any that are left over.
        margins = [(0, max(36 - size, (36 - size) % 8)) for size in x.shape[1:3]]
        x = nn.relu(nn.Conv(32, (8, 8), strides=4, padding=margins, kernel_init=init)(x / 255))
        x = nn.relu(nn.Conv(64, (4, 4), strides=2, padding="VALID", kernel_init=init)(x))
        x = nn.relu(nn.Conv(64, (3, 3), strides=1, padding="VALID", kernel_init=init)(x))
        return nn.relu(nn.Dense(512, kernel_init=init)(x.reshape(len(x), -1)))


# ---------------------------------------------------------------------------------------------- Maths


class Policy(NamedTuple):
    """All that acting needs."""

    params: Any
    mean_reward: Array  # that the network was lately fed, for a user of `load_policy` who has none to give


class Rollout(NamedTuple):
    """[T, B, ...]: T steps in each of B envs."""

    obs: Array
    last_action: Array
    last_reward: Array
    first: Array
    memory: Array  # before the step
    action: Array
    next_obs: Array  # what the action led to, even where the env then reset
    reward: Array
    terminated: Array
    truncated: Array


class Sequences(NamedTuple):
    """[T, N, ...]: N stretches of replay's rows, each of which may span several episodes."""

    inputs: Inputs
    action: Array
    reward: Array
    terminated: Array
    is_step: Array  # False in padding: the row after a time limit, which holds only the final observation


class Batch(NamedTuple):
    sequences: Sequences  # but as [N, T, ...], so that devices share out the first axis of all three
    memory: Array  # [N, M], before the first row
    probability: Array  # [N], with which each was drawn


def rescale(x: Array) -> Array:
    """h(x) = sign(x) (sqrt(|x| + 1) - 1) + x / 1000, written so that a small x keeps its digits."""
    return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + 1e-3 * x


def unscale(y: Array) -> Array:
    """The inverse of h. With u = sqrt(|x| + 1) - 1, it solves |y| = u + u (u + 2) / 1000."""
    u = 2 * jnp.abs(y) / (1.002 + jnp.sqrt(1.002**2 + 4e-3 * jnp.abs(y)))
    return jnp.sign(y) * u * (u + 2)


def q_of(q: Array, action: Array) -> Array:
    return jnp.where(action[..., None] == jnp.arange(q.shape[-1]), q, 0).sum(-1)


def n_step_target(q: Array, target_q: Array, rows: Sequences, gamma: float, n: int) -> Array:
    """h(r_t + ... + gamma^(n-1) r_t+n-1 + gamma^n h^-1(target_q(s_t+n, argmax q))). [T + n, N] -> [T, N]

    The sum ends early at a termination, with no future value; and at a time limit, with that of the
    final observation.
    """
    target = value = unscale(q_of(target_q, q.argmax(-1)))
    for k in range(1, n + 1):
        future = jnp.where(rows.terminated[:-k], 0, target[1:])
        target = jnp.where(rows.is_step[:-k], rows.reward[:-k] + gamma * future, value[:-k])
    return rescale(target)


def r2d2_loss(q: Array, target: Array, is_step: Array, weight: Array) -> tuple[Array, tuple[Array, Metrics]]:
    """The weighted mean over sequences of sum_t (Q - target)^2 / 2. [T, N]

    Beside it: each sequence's priority, 0.9 max + 0.1 mean of its absolute errors, and what to log.
    """
    error = jnp.where(is_step, q - target, 0)
    loss = (weight * (error**2).sum(0) / 2).mean()
    priority = 0.9 * jnp.abs(error).max(0) + 0.1 * jnp.abs(error).sum(0) / jnp.maximum(is_step.sum(0), 1)
    return loss, (priority, {"losses/td_loss": loss, "losses/q_values": unscale(q).mean(where=is_step)})


def importance_weights(probability: Array, exponent: float) -> Array:
    """probability^-exponent, scaled so that the largest on any learner device is 1."""
    return (lax.pmin(probability.min(), "learner") / probability) ** exponent


def epsilons(args: Args, indices: Any, step: int) -> np.ndarray:
    """The ladder from epsilon to epsilon^power over all envs, at the rungs `indices`."""
    ladder = args.epsilon ** np.linspace(1, args.epsilon_power, args.num_envs)[indices]
    return ladder + (1 - ladder) * max(0, args.epsilon_decay_steps - step) / max(1, args.epsilon_decay_steps)


# --------------------------------------------------------------------------------------------- Replay


class Frames:
    """Each env's observations, as windows on a ring of planes. Stacks that overlap share their planes.

    A plane is one channel of an image, or a whole vector.
    """

    def __init__(self, spaces: utils.EnvSpaces, num_envs: int, capacity: int) -> None:
        blank, self.depth = spaces.blank_obs, spaces.blank_obs.shape[1] if spaces.pixels else 1
        self.shape = blank.shape[1:]
        self.planes = np.zeros((capacity + 2 * self.depth, num_envs, blank.size // self.depth), blank.dtype)
        self.written = np.zeros(num_envs, np.int64)  # planes so far; positions count on past the ring's end

    def add(self, env: int, obs: np.ndarray) -> int:
        """Stores what is new in `obs`, and returns the position of its first plane."""
        planes, end, ring = obs.reshape(self.depth, -1), int(self.written[env]), self.planes[:, env]
        shared = min(self.depth - 1, end)
        while shared and not np.array_equal(ring[np.arange(end - shared, end) % len(ring)], planes[:shared]):
            shared -= 1
        for position, plane in enumerate(planes[shared:], end):
            ring[position % len(ring)] = plane
        self.written[env] += self.depth - shared
        return end - shared

    def read(self, env: Array, position: Array) -> np.ndarray:
        rows = (position[..., None] + np.arange(self.depth)) % len(self.planes)
        return self.planes[rows, env[..., None]].reshape(*position.shape, *self.shape)


def planes_per_image(args: Args, spaces: utils.EnvSpaces) -> float:
    """The room that a step needs in `Frames`. Only playing shows whether an image's channels are a stack."""
    frames, rng = Frames(spaces, 1, 0), np.random.default_rng(0)
    with contextlib.closing(utils.open_envs(args, [0], "probe")) as envs:
        position, planes = frames.add(0, envs.reset()), 1
        for action in rng.uniform(0, spaces.num_actions, (32, 1, spaces.num_actions)):  # any will do
            step = envs.step(action)
            planes = max(planes, frames.add(0, step.final_obs) - position)
            position = frames.add(0, step.obs)
    return planes * 1.06  # with a margin for first observations; beyond it, the oldest steps go early


class Replay:
    """Each env's latest episodes, end to end in a ring of rows. A sequence starts at every stride-th row."""

    def __init__(self, args: Args, spaces: utils.EnvSpaces, network: Network) -> None:
        self.args, self.stride = args, args.sequence_stride
        self.num_envs = envs = args.num_envs // args.num_processes  # each process has its own shard
        self.window = args.burn_in + args.sequence_length + args.n_step
        slots, blank_memory = -(-args.buffer_size // (args.num_envs * self.stride)), network.blank_memory(1)
        fields = [("obs", "i8"), ("last_action", "i4"), ("last_reward", "f4"), ("first", "?")]
        fields += [("action", "i4"), ("reward", "f4"), ("terminated", "?"), ("is_step", "?")]
        planes = planes_per_image(args, spaces) if spaces.pixels else 1
        row_bytes = np.dtype(fields).itemsize + (blank_memory.nbytes + 8) / self.stride
        row_bytes += planes * Frames(spaces, 1, 0).planes[0].nbytes
        self.nbytes = row_bytes * args.buffer_size / args.num_processes
        utils.optional("limits.require_replay", args, self.nbytes)
        self.frames = Frames(spaces, envs, int(slots * self.stride * planes))
        self.rows = np.zeros((slots * self.stride, envs), fields)
        self.memories = np.zeros((slots, envs, blank_memory.size), np.float32)
        self.weights = np.zeros((slots, envs))  # priority^exponent; 0 unless the sequence is whole
        self.added = np.zeros(1, np.int64)  # steps per env so far
        self.written = np.zeros(envs, np.int64)  # rows so far

    def arrays(self) -> dict[str, np.ndarray]:
        """All its state, for --save-replay to write, or to fill in."""
        own = {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return own | {"planes": self.frames.planes, "planes_written": self.frames.written}

    def cut(self) -> None:
        """Ends each env's episode as a time limit would: envs restart on a resume."""
        newest = (self.written - 1) % len(self.rows), np.arange(self.num_envs)
        self.rows["is_step"][newest] &= self.rows["terminated"][newest]

    def add(self, rollout: Rollout) -> None:
        top = self.weights.max() or 1.0
        for env in range(self.num_envs):
            # Padding before an env's very first step, which could otherwise only ever be burn-in.
            self.written[env] = max(self.written[env], self.args.burn_in)
            for step in map(Rollout._make, zip(*(x[:, env] for x in rollout))):
                inputs = self.frames.add(env, step.obs), step.last_action, step.last_reward, step.first
                self.write(env, (*inputs, step.action, step.reward, step.terminated, True), step.memory, top)
                if step.truncated and not step.terminated:
                    inputs = self.frames.add(env, step.next_obs), step.action, step.reward, False
                    self.write(env, (*inputs, 0, 0, False, False), 0, top)
        self.added += len(rollout.reward)
        self.weights[self.rows["obs"][:: self.stride] < self.frames.written - len(self.frames.planes)] = 0

    def write(self, env: int, row: tuple[Any, ...], memory: Array, weight: float) -> None:
        """The row may begin a sequence, in the place of an old one, and may complete another."""
        t = self.written[env]
        self.rows[t % len(self.rows), env] = row
        self.written[env] += 1
        if t % self.stride == 0:
            slot = t % len(self.rows) // self.stride
            self.memories[slot, env], self.weights[slot, env] = memory, 0
        if (start := t + 1 - self.window) >= 0 and start % self.stride == 0:
            self.weights[start % len(self.rows) // self.stride, env] = weight

    def sample(self, rng: np.random.Generator, updates: int, size: int) -> tuple[Array, Batch]:
        """Keys [updates, size] and their batches. One running sum a cycle costs less than a sum tree."""
        totals = np.cumsum(self.weights)
        keys = np.searchsorted(totals, rng.random((updates, size)) * totals[-1], side="right")
        slot, env = np.divmod(keys, self.num_envs)
        times = slot[..., None] * self.stride + np.arange(self.window)
        rows = self.rows[times % len(self.rows), env[..., None]]
        columns = {name: rows[name].copy() for name in rows.dtype.names or ()}
        columns["obs"] = self.frames.read(env[..., None], columns["obs"])
        inputs = Inputs(*(columns.pop(name) for name in Inputs._fields))
        memory = np.where(self.args.stored_state, self.memories[slot, env], 0)
        probability = np.float32(self.weights[slot, env] / totals[-1])
        return keys, Batch(Sequences(inputs, **columns), memory, probability)

    def prioritise(self, keys: Array, priorities: Array) -> None:
        self.weights.flat[keys] = (np.asarray(priorities) + 1e-6) ** self.args.priority_exponent


# ---------------------------------------------------------------------------------------------- Actor


@functools.partial(jax.jit, static_argnums=0)
def greedy(network: Network, policy: Policy, inputs: Inputs, memory: Array) -> tuple[Array, Array]:
    q, memory = network.apply(policy.params, jax.tree.map(lambda x: x[None], inputs), memory)
    return q[0].argmax(-1), memory


class Players:
    """Epsilon-greedy play in a batch of envs, with what each has to remember from step to step."""

    def __init__(self, network: Network, seeds: Sequence[Any]) -> None:
        self.network, self.rngs, count = network, [np.random.default_rng(seed) for seed in seeds], len(seeds)
        self.memory, self.first = network.blank_memory(count), np.ones(count, bool)
        self.last_action, self.last_reward = np.zeros(count, np.int32), np.zeros(count, np.float32)

    def act(self, policy: Policy, obs: Array, epsilon: Array, xp: Any = np) -> np.ndarray:
        """[B]. Each env has its own random stream, so the layout of threads cannot change an action."""
        inputs = Inputs(obs, self.last_action, self.last_reward, self.first)
        best, self.memory = map(xp.asarray, greedy(self.network, policy, inputs, self.memory))
        chance, choice = np.array([rng.random(2) for rng in self.rngs]).T
        self.last_action = xp.where(chance < epsilon, np.int32(choice * self.network.num_actions), best)
        self.first = np.zeros(len(obs), bool)
        return self.last_action


class Delivery(NamedTuple):
    rollout: Rollout
    episodes: list[dict[str, float]]
    waited: float  # seconds, for the policy


class Actor(threading.Thread):
    """Turns each policy that it is sent into one rollout in its own envs."""

    def __init__(self, args: Args, network: Network, device: Any, indices: Any, start: int) -> None:
        super().__init__(daemon=True)  # an env that hangs must not keep the process alive
        self.args, self.network, self.device, self.step = args, network, device, start
        self.indices, self.seeds = indices, [utils.seed_for(args.seed, "train", i, start) for i in indices]
        self.players = Players(network, [utils.seed_for(args.seed, "act", i, start) for i in indices])
        self.policies, self.deliveries = queue.SimpleQueue[Any](), queue.SimpleQueue[Delivery]()
        self.stopping = False
        self.error: BaseException | None = None

    def send(self, policy: Policy) -> None:
        # Moved by the caller: JAX can fail when several threads move the same sharded array at once.
        self.policies.put(jax.device_put(jax.tree.map(lambda x: x.addressable_data(0), policy), self.device))

    def run(self) -> None:
        try:
            with contextlib.closing(utils.open_envs(self.args, self.seeds)) as envs:
                self.obs, idle_since = envs.reset(), time.perf_counter()
                while (policy := self.policies.get()) is not None:
                    waited = time.perf_counter() - idle_since
                    rollout = self.collect(envs, policy)
                    episodes, envs.episodes = envs.episodes, []
                    self.deliveries.put(Delivery(rollout, episodes, waited))
                    self.step += self.args.num_envs * self.args.num_steps
                    idle_since = time.perf_counter()
        except BaseException as error:
            self.error = error

    def collect(self, envs: utils.HostEnvs, policy: Policy) -> Rollout:
        players, epsilon, rows = self.players, epsilons(self.args, self.indices, self.step), []
        for _ in range(self.args.num_steps):
            if self.stopping:
                raise InterruptedError
            before = self.obs, players.last_action, players.last_reward, players.first, players.memory
            action = players.act(policy, self.obs, epsilon)
            step = envs.step(action[:, None])
            rows.append((*before, action, step.final_obs, step.reward, step.terminated, step.truncated))
            self.obs, players.last_reward = step.obs, step.reward
            players.first = step.terminated | step.truncated
        return Rollout(*map(np.array, zip(*rows)))


@contextlib.contextmanager
def start_actors(args: Args, network: Network, devices: list[Any], start: int) -> Iterator[list[Actor]]:
    homes = [device for device in devices for _ in range(args.num_actor_threads)]
    shares = np.arange(args.num_envs).reshape(args.num_processes, len(homes), -1)[args.process_id]
    actors = [Actor(args, network, home, share, start) for home, share in zip(homes, shares)]
    for actor in actors:
        actor.start()
    try:
        yield actors
    finally:
        for actor in actors:
            actor.stopping = True
            actor.policies.put(None)
        deadline = time.monotonic() + 3
        for actor in actors:
            actor.join(max(0, deadline - time.monotonic()))


def receive(actors: list[Actor], run: utils.LiveRun) -> list[Delivery]:
    """The next delivery of every actor, unless a signal comes first. Raises what any actor raised."""
    deliveries: list[Delivery] = []
    while len(deliveries) < len(actors) and not run.signal:
        with contextlib.suppress(queue.Empty):
            deliveries.append(actors[len(deliveries)].deliveries.get(timeout=0.1))
        for actor in actors:
            if actor.error and not run.signal:  # which may have ended a simulator's process too
                raise RuntimeError(f"an actor failed after step {run.step}") from actor.error
    return deliveries


# -------------------------------------------------------------------------------------------- Learner


class LearnerState(NamedTuple):
    policy: Policy
    target_params: Any
    opt_state: Any


def build_network(args: Args, spaces: utils.EnvSpaces) -> Network:
    sizes, gain = tuple(args.hidden_sizes), args.motion_gain
    return Network(spaces.num_actions, sizes, args.cell, args.recurrent_size, spaces.packing, gain)


def make_optimizer(args: Args) -> optax.GradientTransformation:
    """Adam without its learning rate."""
    return optax.chain(optax.clip_by_global_norm(args.max_grad_norm), optax.scale_by_adam(eps=args.adam_eps))


@functools.partial(jax.jit, static_argnums=1)
def init_state(args: Args, network: Network, obs: Any, key: Array) -> LearnerState:
    inputs = Inputs(obs[None], jnp.zeros((1, 1), int), jnp.zeros((1, 1)), jnp.ones((1, 1), bool))
    params = network.init(key, inputs, network.blank_memory(1))
    return LearnerState(Policy(params, jnp.zeros(())), params, make_optimizer(args).init(params))


def gradient(args: Args, network: Any, state: LearnerState, batch: Batch) -> Any:
    """The loss's gradient; and beside it, the priorities and the metrics."""

    def rows(start: int | None, stop: int | None) -> Sequences:
        return jax.tree.map(lambda x: x[:, start:stop].swapaxes(0, 1), batch.sequences)

    burn_in, memory = args.burn_in, batch.memory
    trained, after, onward = rows(burn_in, -args.n_step), rows(-args.n_step, None), rows(burn_in, None)
    target_q = network.apply(state.target_params, rows(None, None).inputs, memory)[0][burn_in:]
    if burn_in:  # outside `loss`, so no gradient goes through it
        memory = network.apply(state.policy.params, rows(None, burn_in).inputs, memory)[1]
    weight = importance_weights(batch.probability, args.importance_exponent)

    def loss(params: Any) -> tuple[Array, Any]:
        q, last_memory = network.apply(params, trained.inputs, memory)
        later_q = network.apply(state.policy.params, after.inputs, lax.stop_gradient(last_memory))[0]
        target = n_step_target(jnp.vstack([q, later_q]), target_q, onward, args.gamma, args.n_step)
        return r2d2_loss(q_of(q, trained.action), target, trained.is_step, weight)

    return jax.grad(loss, has_aux=True)(state.policy.params)


def learn(
    args: Args, network: Network, state: LearnerState, batches: Batch, progress: Array
) -> tuple[LearnerState, Array, Metrics]:
    """One cycle's updates, on one device's share of each batch. Also returns the new priorities."""
    rate = args.learning_rate * (1 - progress) if args.anneal_lr else args.learning_rate
    fed = batches.sequences.is_step & ~batches.sequences.inputs.first
    total, count = lax.psum((batches.sequences.inputs.last_reward.sum(where=fed), fed.sum()), "learner")
    mean_reward = total / jnp.maximum(count, 1)

    def update(state: LearnerState, batch: Batch) -> tuple[LearnerState, Any]:
        grads, logged = gradient(args, network, state, batch)
        direction, opt_state = make_optimizer(args).update(lax.pmean(grads, "learner"), state.opt_state)
        params = optax.tree.add_scale(state.policy.params, -rate, direction)
        count, period = optax.tree.get(opt_state, "count"), args.target_network_frequency
        target_params = optax.periodic_update(params, state.target_params, count, period)
        return LearnerState(Policy(params, mean_reward), target_params, opt_state), logged

    state, (priorities, metrics) = lax.scan(update, state, batches)
    metrics = lax.pmean(jax.tree.map(jnp.mean, metrics), "learner")
    metrics |= {"losses/policy_norm": optax.tree.norm(state.policy.params), "charts/learning_rate": rate}
    return state, lax.all_gather(priorities, "learner", axis=1, tiled=True), metrics


@functools.partial(jax.jit, static_argnums=(0, 2))
def learn_on_mesh(mesh: Mesh, args: Args, network: Network, *inputs: Any) -> Any:
    """`learn` on every learner device, each with its share of every batch."""
    specs: Any = {"in_specs": (P(), None, P(), P(None, "learner"), P()), "out_specs": P()}
    return jax.shard_map(learn, mesh=mesh, check_vma=False, **specs)(args, network, *inputs)


def updates_due(args: Args, replay: Replay, step: int, group: int = 1) -> int:
    """Whole groups of updates in the cycle that began at `step`. A remainder carries over to the next."""
    if replay.added[0] * args.num_envs < args.learning_starts:
        return 0
    end = step + args.num_envs * args.num_steps
    return int(end * args.updates_per_step / group) - int(step * args.updates_per_step / group)


def learn_from_replay(
    args: Args, network: Network, mesh: Mesh, state: LearnerState, replay: Replay, step: int
) -> tuple[LearnerState, Metrics]:
    """All of a cycle's batches go to the devices at once, and all its updates are one call."""
    if not (updates := updates_due(args, replay, step)) or not process_allgather(replay.weights.any()).all():
        return state, {}
    began = time.perf_counter()
    rng = np.random.default_rng(utils.seed_for(args.seed, "replay", args.process_id, step))
    keys, batches = replay.sample(rng, updates, args.batch_size // args.num_processes)
    sampling = {"time/sampling": time.perf_counter() - began}
    if args.num_processes > 1:  # each holds its own replay's part
        batches = jax.make_array_from_process_local_data(NamedSharding(mesh, P(None, "learner")), batches)
    state, priority, metrics = learn_on_mesh(mesh, args, network, state, batches, step / args.total_timesteps)
    own = np.split(np.asarray(priority), args.num_processes, axis=1)[args.process_id]
    if np.isfinite(own).all():  # else the run ends, and may save its replay
        replay.prioritise(keys, own)
    return state, metrics | sampling


def train(
    args: Args, network: Network, mesh: Mesh, actors: list[Actor], replay: Replay, run: utils.LiveRun
) -> None:
    cycle_steps, requested = args.num_envs * args.num_steps, run.step
    for state in run.cycles(NamedSharding(mesh, P())):
        if run.evaluation_due:
            scores = evaluate(args, network, state.policy, run.dir, run.step, run) if run.leads else {}
            run.log_evaluation(scores)
            continue
        # A fixed number of rollouts is under way, so thread timing cannot change which policy acts.
        while requested <= run.step + args.policy_lag * cycle_steps and requested < args.total_timesteps:
            requested += cycle_steps
            for actor in actors:
                actor.send(state.policy)
        began, deliveries = time.perf_counter(), receive(actors, run)
        if run.signal:
            return
        waits = {"time/learner_wait": time.perf_counter() - began}
        waits["time/actor_wait"] = sum(d.waited for d in deliveries) / len(deliveries)
        rollout = Rollout(*(np.concatenate(x, axis=1) for x in zip(*(d.rollout for d in deliveries))))
        utils.optional("finite.require_rollout", rollout, run.step + cycle_steps)  # replay may be saved
        replay.add(rollout)
        state, metrics = learn_from_replay(args, network, mesh, state, replay, run.step)
        run.end_cycle(state, cycle_steps, metrics | waits, [e for d in deliveries for e in d.episodes])


# ----------------------------------------------------------------------------------------- Evaluation


def evaluate(args: Args, network: Any, policy: Policy, folder: Path, step: int, run: Any = None) -> Metrics:
    """One whole episode in each of some new envs: taking the first to end would favour short ones."""
    device, scores = jax.local_devices()[args.actor_device_ids[0]], Metrics()
    policy = jax.device_put(jax.device_get(policy), device)
    for episodes, envs in utils.evaluation_envs(args, folder, step, scores):
        players = Players(network, [utils.seed_for(args.seed, "eval act", i) for i in episodes])
        obs, epsilon = envs.reset(), 0 if args.deterministic else args.eval_epsilon
        for _ in range(args.eval_max_steps):
            if not len(envs.ids) or (run and run.signal):
                break
            outcome = envs.step(players.act(policy, obs, epsilon)[envs.ids, None])
            obs, players.last_reward = obs.copy(), players.last_reward.copy()  # JAX may hold the old buffers
            obs[envs.ids], players.last_reward[envs.ids] = outcome.obs, outcome.reward
            players.first[envs.ids] = outcome.terminated  # at a lost life, with episodic_life
            envs.retire_finished()
    return scores


class SavedPolicy:
    """Maps a raw observation of the env, or a batch, to an action that the env accepts, and remembers it."""

    def __init__(self, checkpoint: Any, deterministic: bool = False) -> None:
        args, self.spaces = checkpoint.args(Args), checkpoint.spaces()
        self.network = build_network(args, self.spaces)
        shapes = init_state.eval_shape(args, self.network, self.spaces.blank_obs, jax.random.PRNGKey(0))
        self.policy = jax.device_put(checkpoint.restore(shapes).policy)
        self.rng, self.epsilon = np.random.default_rng(args.seed), 0 if deterministic else args.eval_epsilon

    def __call__(self, obs: Any, reward: Any = None) -> Any:
        """`reward` is what the last action earned, which the network is fed too."""
        obs, spaces = self.spaces.remember(obs), self.spaces
        players, fed = Players(self.network, [self.rng] * len(obs)), self.policy.mean_reward
        players.memory, players.last_action = spaces.past or (players.memory, players.last_action)
        players.last_reward = spaces.xp.full(len(obs), fed if reward is None else reward, np.float32)
        players.first = spaces.first
        action = players.act(self.policy, obs, self.epsilon, spaces.xp)
        spaces.past = players.memory, action
        return spaces.env_action(action)

    def reset(self, envs: Any = None) -> None:
        """Call at the start of an episode, to clear the memory: of a whole batch, or of these rows."""
        self.spaces.forget(envs)


def load_policy(run_dir: str | Path, best: bool = False, deterministic: bool = False) -> SavedPolicy:
    """A run's latest or best policy. It keeps evaluation's small epsilon, unless `deterministic`."""
    return SavedPolicy(utils.extra("saved").load_checkpoint(run_dir, __file__, best), deterministic)


# ----------------------------------------------------------------------------------------------- Main


def lay_out(args: Args, shares: int) -> tuple[list[Any], Mesh]:
    """This process's actor devices, and all learner devices. An update divides into at most `shares`."""

    def ids_that_divide(work: int, limit: int) -> tuple[int, ...]:
        return tuple(range(max(n for n in range(1, limit + 1) if work // args.num_processes % n == 0)))

    utils.optional("launch.require_devices", args)
    count = 1 if jax.default_backend() == "cpu" else jax.local_device_count()
    envs_per_thread = args.num_envs // (args.num_actor_threads or 1)
    args.actor_device_ids = args.actor_device_ids or ids_that_divide(envs_per_thread, max(1, count // 4))
    args.learner_device_ids = args.learner_device_ids or ids_that_divide(shares, count)
    learners = [jax.local_devices(p)[i] for p in range(jax.process_count()) for i in args.learner_device_ids]
    mesh = Mesh(learners, ("learner",), axis_types=(AxisType.Auto,))
    return [jax.local_devices()[i] for i in args.actor_device_ids], mesh


def main(args: Args) -> utils.Result:
    args = utils.start(args, __file__)
    spaces = utils.inspect_env(args, FAST_ATARI if args.preset == "fast" else ATARI)
    utils.require(spaces.discrete, f"{args.env_id} has continuous actions; use sac.py for those.")
    args = utils.fill_defaults(args, DEFAULTS, spaces.kind)
    args.sequence_stride = args.sequence_stride or (args.sequence_length + 1) // 2
    actor_devices, mesh = lay_out(args, args.batch_size)
    network = build_network(args, spaces)
    inputs = args, network, spaces.blank_obs, jax.random.PRNGKey(args.seed)
    batch_steps = args.batch_size * (args.burn_in + args.sequence_length + args.n_step)
    utils.optional("limits.check", args, spaces, init_state.eval_shape(*inputs), batch_steps)
    state = init_state(*inputs)

    if args.evaluate:
        saved = utils.extra("saved")
        state, step = saved.to_evaluate(args, __file__, state)
        return saved.report(args, step, evaluate(args, network, state.policy, Path(args.evaluate), step))

    replay = Replay(args, spaces, network)
    with utils.open_run(args, __file__, state, spaces, replay.arrays()) as run:
        replay.cut()
        with start_actors(args, network, actor_devices, run.step) as actors:
            train(args, network, mesh, actors, replay, run)
    return utils.Result(run.dir, run.step, [score for _, score in run.evaluations])


if __name__ == "__main__":
    utils.cli(main, Args, DEFAULTS)
