"""R2D2: recurrent Q-learning from a prioritised replay of sequences, on the Sebulba architecture.

R2D2: Kapturowski et al. 2019, openreview.net/forum?id=r1lyTjAqYX

    actor threads --- rollout k ---> replay --- sequences ---> learner, data-parallel
    own envs each                           <-- priorities --- over the learner devices
                  <-- policy k+1-lag -------------------------

    a sequence:  stored memory -> | burn-in | trained steps | n more, for the last targets |

    python algos/r2d2.py --env-id Breakout-v5
    python algos/r2d2.py --env-id CartPole-v1 --cell gru
    python algos/r2d2.py --env-id CartPole-v1 --no-stored-state --burn-in 0    # DRQN
    python algos/r2d2.py --resume runs/NAME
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
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

if TYPE_CHECKING or not __package__:
    import utils
    from utils import AUTO, Array
else:  # installed, as a module of cleanpod
    from . import utils
    from .utils import AUTO, Array


@utils.pytree
@dataclass
class Args:
    env_id: str = "Breakout-v5"  # an envpool or Gymnasium id, module:Name-v0 or module:make_env
    env_backend: Literal["auto", "envpool", "gymnasium"] = "auto"  # auto takes envpool if it has the id
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # options for the env
    seed: int = 1  # of the network, the envs and all noise
    total_timesteps: int = AUTO  # env steps over all envs, rounded up to a whole cycle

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
    adam_eps: float = 1e-3  # in Adam's denominator (paper)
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

    policy_lag: int = 0  # 0: actors and learner take turns; 1: they overlap, on a policy one cycle old
    num_actor_threads: int = 1  # per actor device
    actor_device_ids: tuple[int, ...] = AUTO  # by default the CPU, or a quarter of the accelerators
    learner_device_ids: tuple[int, ...] = AUTO  # by default all; on a CPU, ids above 0 make more
    coordinator: str | None = None  # HOST:PORT of process 0, to run as one job over several processes
    num_processes: int = 1  # in that job
    process_id: int = 0  # this one's, from 0
    slurm: bool = False  # take those three from SLURM's variables
    join_timeout: int = 60  # seconds to wait for the other processes

    exp_name: str = AUTO  # names the run; by default after the script
    run_dir: str | None = None  # by default runs/<env>__<name>__<seed>__<time>
    resume: str | None = None  # go on with the run in this folder; flags given beside it win
    auto_resume: bool = False  # with --run-dir: start, or go on if the run exists
    checkpoint_every: int = AUTO  # steps; also at the end, on a signal and at each best evaluation
    save_replay: bool = False  # with each checkpoint, so that a resume need not refill it
    evaluate: str | None = None  # play the policy saved in this folder and train nothing
    best: bool = False  # with --evaluate: the best policy instead of the latest
    eval_episodes: int = 10  # per evaluation; 0 turns it off
    eval_every: int = AUTO  # steps; also before training and at the end
    eval_max_steps: int = 27_000  # an evaluation episode is cut off here
    target_return: float | None = None  # stop when an evaluation reaches this
    patience: int | None = None  # stop after this many evaluations in a row without a new best
    capture_video: bool = False  # save one episode of each evaluation under videos/
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "cleanpod"  # with --track
    wandb_entity: str | None = None  # with --track


# fmt: off
DEFAULTS: utils.Defaults = {  # "Acme" is its single-machine Atari example. The values for vectors are ours.
    "kind":                     ("pixels",   "discrete"),  # the source for pixels:
    "total_timesteps":          (10_000_000, 200_000),     # ours
    "num_envs":                 (16,         16),          # ours
    "num_steps":                (32,         16),          # ours
    "buffer_size":              (1_000_000,  100_000),     # ours, to fit in 8 GB
    "learning_starts":          (10_000,     2_000),       # ours
    "updates_per_step":         (1 / 256,    1 / 32),      # ours: a step is trained on 5 times
    "batch_size":               (32,         32),          # Acme; the paper has 64
    "sequence_length":          (40,         20),          # Acme; the paper has 80
    "burn_in":                  (8,          8),           # Acme; the paper has 40
    "learning_rate":            (1e-4,       2e-3),        # paper
    "anneal_lr":                (False,      True),        # paper
    "target_network_frequency": (1200,       50),          # Acme; the paper has 2500
    "epsilon_decay_steps":      (0,          20_000),      # paper
    "recurrent_size":           (512,        64),          # paper
    "checkpoint_every":         (100_000,    50_000),      # ours
    "eval_every":               (500_000,    20_000),      # ours
}
# fmt: on
ATARI = {"episodic_life": False, "reward_clip": False, "repeat_action_probability": 0.0}  # --env-kwargs wins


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

    def blank_memory(self, count: int) -> np.ndarray:
        return np.zeros((count, self.size * (2 if self.cell == "lstm" else 1)), np.float32)

    @nn.compact
    def __call__(self, inputs: Inputs, memory: Array) -> tuple[Array, Array]:
        """[T, B, ...] and the memory before, [B, M] -> Q-values [T, B, A] and the memory after."""
        cell, gates = (lstm, 4) if self.cell == "lstm" else (gru, 3)
        # All that needs no memory is computed for every step at once, outside the scan.
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), inputs)
        last = jnp.vstack([nn.one_hot(flat.last_action, self.num_actions, axis=0), rescale(flat.last_reward)])
        features = Torso(self.hidden_sizes, relu=True)(preprocess(flat.obs))
        drive = Dense(gates * self.size, gain=1.0)(jnp.vstack([features, jnp.where(flat.first, 0, last)]))
        kernel = self.param("recurrent_kernel", nn.initializers.orthogonal(), (gates * self.size, self.size))

        def step(memory: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            memory = cell(kernel, jnp.where(now[1], 0, memory), now[0])
            return memory, memory[: self.size]

        drive = drive.reshape(-1, *inputs.first.shape).swapaxes(0, 1)
        memory, outputs = lax.scan(step, memory.T, (drive, inputs.first))
        outputs = outputs.swapaxes(0, 1).reshape(self.size, -1)
        for_value, for_advantage = jnp.split(nn.relu(Dense(2 * self.size)(outputs)), 2)
        advantage = Dense(self.num_actions, gain=0.1)(for_advantage)
        q = Dense(1, gain=0.1)(for_value) + advantage - advantage.mean(0)
        return q.T.reshape(*inputs.first.shape, -1), memory.T


def lstm(kernel: Array, memory: Array, drive: Array) -> Array:
    """[output; cell] -> the same after a step. `drive` is the input's part of the gates."""
    output, cell = jnp.split(memory, 2)
    write, keep, new, show = jnp.split(drive + kernel @ output, 4)
    cell = nn.sigmoid(keep + 1) * cell + nn.sigmoid(write) * nn.tanh(new)  # + 1: it starts out remembering
    return jnp.vstack([nn.sigmoid(show) * nn.tanh(cell), cell])


def gru(kernel: Array, memory: Array, drive: Array) -> Array:
    (read, keep, new), (own_read, own_keep, own_new) = jnp.split(drive, 3), jnp.split(kernel @ memory, 3)
    keep = nn.sigmoid(keep + own_keep + 1)
    return keep * memory + (1 - keep) * nn.tanh(new + nn.sigmoid(read + own_read) * own_new)


class Torso(nn.Module):
    hidden_sizes: tuple[int, ...]
    relu: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Vectors [B, D] or images [B, H, W, C] -> features [F, B]."""
        if x.ndim == 2:
            x = x.T
            for size in self.hidden_sizes:
                x = (nn.relu if self.relu else nn.tanh)(Dense(size)(x))
            return x
        # The Nature CNN. A 2x2 convolution over s x s blocks is a 2s x 2s convolution with stride s.
        x = nn.relu(conv(32, 2)(x / 255))  # 8x8, stride 4: `preprocess` made the blocks
        x = nn.relu(conv(64, 2)(space_to_depth(x, 2)))  # 4x4, stride 2
        x = nn.relu(conv(64, 3)(x))
        return nn.relu(Dense(512)(x.reshape(len(x), -1).T))


class Dense(nn.Module):
    """[in, B] -> [out, B]. With the batch last, a CPU's fast kernels also fit the kernel's gradient."""

    features: int
    gain: float = math.sqrt(2)

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.orthogonal(self.gain), (self.features, len(x)))
        return kernel @ x + self.param("bias", nn.initializers.zeros, (self.features, 1))


def space_to_depth(x: Array, block: int) -> Array:
    """[B, H, W, C] -> [B, H / block, W / block, block * block * C], dropping any remainder."""
    height, width = x.shape[1] // block, x.shape[2] // block
    x = x[:, : height * block, : width * block].reshape(len(x), height, block, width, -1)
    return x.swapaxes(2, 3).reshape(len(x), height, width, -1)


def conv(features: int, size: int) -> nn.Conv:
    """A convolution with stride 1 and no padding."""
    product = (lambda x, kernel, *_, **__: convolve(x, kernel)) if jax.default_backend() == "cpu" else None
    init = nn.initializers.orthogonal(math.sqrt(2))
    return nn.Conv(features, (size, size), padding="VALID", kernel_init=init, conv_general_dilated=product)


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


def preprocess(obs: Array) -> Array:
    """What the network sees of vectors [B, D], or of uint8 images [B, C, H, W]."""
    if obs.ndim == 2:
        return obs
    # The CNN covers 36 + 8k pixels each way, and would be blind to any that are left over.
    margins = [(0, max(36 - size, (36 - size) % 8)) for size in obs.shape[2:]]
    return space_to_depth(jnp.pad(obs.transpose(0, 2, 3, 1), [(0, 0), *margins, (0, 0)]), 4)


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


def r2d2_loss(
    q: Array, target: Array, is_step: Array, weight: Array
) -> tuple[Array, tuple[Array, dict[str, Array]]]:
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


def epsilons(args: Args, indices: range, step: int) -> np.ndarray:
    """The ladder from epsilon to epsilon^power over all envs, at the rungs `indices`."""
    ladder = args.epsilon ** np.linspace(1, args.epsilon_power, args.num_envs)[indices]
    return ladder + (1 - ladder) * max(0, args.epsilon_decay_steps - step) / max(1, args.epsilon_decay_steps)


# --------------------------------------------------------------------------------------------- Replay


class Frames:
    """Each env's observations, as windows on a ring of planes. Stacks that overlap share their planes.

    A plane is one channel of an image, or a whole vector.
    """

    def __init__(self, spaces: utils.Spaces, num_envs: int, capacity: int) -> None:
        blank, self.depth = spaces.blank_obs, spaces.depth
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


def planes_per_image(args: Args, spaces: utils.Spaces) -> float:
    """The room that a step needs in `Frames`. Only playing shows whether an image's channels are a stack."""
    frames, rng = Frames(spaces, 1, 0), np.random.default_rng(0)
    with contextlib.closing(utils.Envs(args, [0])) as envs:
        position, most = frames.add(0, envs.reset()), 1
        for action in spaces.random_actions([rng], 32):
            step = envs.step(action)
            most = max(most, frames.add(0, step.final_obs) - position)
            position = frames.add(0, step.obs)
    return most * 1.06  # with a margin for first observations; beyond it, the oldest steps go early


class Replay:
    """Each env's latest episodes, end to end in a ring of rows. A sequence starts at every stride-th row."""

    def __init__(self, args: Args, spaces: utils.Spaces, network: Network) -> None:
        self.args, self.stride = args, args.sequence_stride
        self.num_envs = envs = args.num_envs // args.num_processes  # each process has its own shard
        self.window = args.burn_in + args.sequence_length + args.n_step
        slots, blank_memory = -(-args.buffer_size // (args.num_envs * self.stride)), network.blank_memory(1)
        fields = [("obs", "i8"), ("last_action", "i4"), ("last_reward", "f4"), ("first", "?")]
        fields += [("action", "i4"), ("reward", "f4"), ("terminated", "?"), ("is_step", "?")]
        planes = planes_per_image(args, spaces) if spaces.pixels else 1
        row_bytes = np.dtype(fields).itemsize + (blank_memory.nbytes + 8) / self.stride
        self.nbytes = utils.require_replay_fits(args, row_bytes + planes * spaces.plane_bytes)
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
        highest = self.weights.max() or 1.0
        for env in range(self.num_envs):
            # Padding before an env's very first step, which could otherwise only ever be burn-in.
            self.written[env] = max(self.written[env], self.args.burn_in)
            for step in map(Rollout._make, zip(*(x[:, env] for x in rollout))):
                inputs = self.frames.add(env, step.obs), step.last_action, step.last_reward, step.first
                row = *inputs, step.action, step.reward, step.terminated, True
                self.write(env, row, step.memory, highest)
                if step.truncated and not step.terminated:
                    inputs = self.frames.add(env, step.next_obs), step.action, step.reward, False
                    self.write(env, (*inputs, 0, 0, False, False), 0, highest)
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
        memory, probability = self.memories[slot, env] * self.args.stored_state, self.weights[slot, env]
        return keys, Batch(Sequences(inputs, **columns), memory, np.float32(probability / totals[-1]))

    def prioritise(self, keys: Array, priorities: Array) -> None:
        self.weights.flat[keys] = (np.asarray(priorities) + 1e-6) ** self.args.priority_exponent


# ---------------------------------------------------------------------------------------------- Actor


@functools.partial(jax.jit, static_argnums=0)
def greedy(network: Network, policy: Policy, inputs: Inputs, memory: Array) -> tuple[Array, Array]:
    q, memory = network.apply(policy.params, jax.tree.map(lambda x: x[None], inputs), memory)
    return q[0].argmax(-1), memory


class Players:
    """Epsilon-greedy play in a batch of envs, with what each has to remember from step to step."""

    def __init__(self, network: Network, seeds: Sequence[int]) -> None:
        self.network, self.rngs, count = network, [np.random.default_rng(seed) for seed in seeds], len(seeds)
        self.memory, self.first = network.blank_memory(count), np.ones(count, bool)
        self.last_action, self.last_reward = np.zeros(count, np.int32), np.zeros(count, np.float32)

    def act(self, policy: Policy, obs: Array, epsilon: Array) -> np.ndarray:
        """[B]. Each env has its own random stream, so the layout of threads cannot change an action."""
        inputs = Inputs(obs, self.last_action, self.last_reward, self.first)
        best, self.memory = map(np.asarray, greedy(self.network, policy, inputs, self.memory))
        chance, choice = np.array([rng.random(2) for rng in self.rngs]).T
        self.last_action = np.where(chance < epsilon, np.int32(choice * self.network.num_actions), best)
        self.first = np.zeros_like(self.first)
        return self.last_action


def own_copy(tree: Any) -> Any:
    """Of arrays that every learner device holds, in this process or another."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)


class Delivery(NamedTuple):
    rollout: Rollout
    episodes: list[dict[str, float]]
    waited: float  # seconds, for the policy


class Actor(threading.Thread):
    """Turns each policy that it is sent into one rollout in its own envs."""

    def __init__(self, args: Args, network: Network, device: Any, indices: range, start: int) -> None:
        super().__init__(daemon=True)  # an env that hangs must not keep the process alive
        self.args, self.network, self.device, self.step = args, network, device, start
        self.seeds = [utils.seed_for(args.seed, "train", i, start) for i in indices]
        self.players = Players(network, [utils.seed_for(args.seed, "act", i, start) for i in indices])
        self.indices = indices
        self.policies: queue.SimpleQueue[Policy | None] = queue.SimpleQueue()
        self.deliveries: queue.SimpleQueue[Delivery] = queue.SimpleQueue()  # at most 1 + lag are asked for
        self.stopping = False
        self.error: BaseException | None = None

    def send(self, policy: Policy) -> None:
        # Moved by the caller: JAX can fail when several threads move the same sharded array at once.
        self.policies.put(jax.device_put(own_copy(policy), self.device))

    def run(self) -> None:
        try:
            with contextlib.closing(utils.Envs(self.args, self.seeds)) as envs:
                self.obs = envs.reset()
                idle_since = time.perf_counter()
                while (policy := self.policies.get()) is not None:
                    waited = time.perf_counter() - idle_since
                    rollout = self.collect(envs, policy)
                    episodes, envs.episodes = envs.episodes, []
                    self.deliveries.put(Delivery(rollout, episodes, waited))
                    self.step += self.args.num_envs * self.args.num_steps
                    idle_since = time.perf_counter()
        except BaseException as error:
            self.error = error

    def collect(self, envs: utils.Envs, policy: Policy) -> Rollout:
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
    size, first = args.num_envs // (len(homes) * args.num_processes), len(homes) * args.process_id
    shares = [range(i * size, (i + 1) * size) for i in range(first, first + len(homes))]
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


def receive(actors: list[Actor], run: utils.Run) -> list[Delivery]:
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


def make_network(args: Args, spaces: utils.Spaces) -> Network:
    return Network(spaces.num_actions, tuple(args.hidden_sizes), args.cell, args.recurrent_size)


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
    trained, after = rows(burn_in, -args.n_step), rows(-args.n_step, None)
    target_q = network.apply(state.target_params, rows(None, None).inputs, memory)[0][burn_in:]
    if burn_in:  # outside `loss`, so no gradient goes through it
        memory = network.apply(state.policy.params, rows(None, burn_in).inputs, memory)[1]
    weight = importance_weights(batch.probability, args.importance_exponent)

    def loss(params: Any) -> tuple[Array, Any]:
        q, last_memory = network.apply(params, trained.inputs, memory)
        later_q = network.apply(state.policy.params, after.inputs, lax.stop_gradient(last_memory))[0]
        all_q = jnp.vstack([q, later_q])
        target = n_step_target(all_q, target_q, rows(burn_in, None), args.gamma, args.n_step)
        return r2d2_loss(q_of(q, trained.action), target, trained.is_step, weight)

    return jax.grad(loss, has_aux=True)(state.policy.params)


def learn(
    args: Args, network: Network, state: LearnerState, batches: Batch, progress: Array
) -> tuple[LearnerState, Array, dict[str, Array]]:
    """One cycle's updates, on one device's share of each batch. Also returns the new priorities."""
    learning_rate = args.learning_rate * (1 - progress * args.anneal_lr)
    fed = batches.sequences.is_step & ~batches.sequences.inputs.first
    total, count = lax.psum(((batches.sequences.inputs.last_reward * fed).sum(), fed.sum()), "learner")
    mean_reward = total / jnp.maximum(count, 1)

    def update(state: LearnerState, batch: Batch) -> tuple[LearnerState, Any]:
        grads, logged = gradient(args, network, state, batch)
        direction, opt_state = make_optimizer(args).update(lax.pmean(grads, "learner"), state.opt_state)
        params = optax.tree.add_scale(state.policy.params, -learning_rate, direction)
        count, period = optax.tree.get(opt_state, "count"), args.target_network_frequency
        target_params = optax.periodic_update(params, state.target_params, count, period)
        return LearnerState(Policy(params, mean_reward), target_params, opt_state), logged

    state, (priorities, metrics) = lax.scan(update, state, batches)
    metrics = lax.pmean(jax.tree.map(jnp.mean, metrics), "learner")
    metrics["losses/policy_norm"] = optax.tree.norm(state.policy.params)  # shows the last update's NaN
    priorities = lax.all_gather(priorities, "learner", axis=1, tiled=True)
    return state, priorities, metrics | {"charts/learning_rate": learning_rate}


def share_out(mesh: Mesh, data: Any, spec: Any) -> Any:
    """This process's data, as its part of arrays that span all learner devices."""
    if jax.process_count() == 1:
        return data  # `jit` does it, and sooner
    return jax.make_array_from_process_local_data(NamedSharding(mesh, spec), data)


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
) -> tuple[LearnerState, dict[str, Array]]:
    """All of a cycle's batches go to the devices at once, and all its updates are one call."""
    if not (updates := updates_due(args, replay, step)) or not all(utils.gather(replay.weights.any())):
        return state, {}
    began = time.perf_counter()
    rng = np.random.default_rng(utils.seed_for(args.seed, "replay", args.process_id, step))
    keys, batches = replay.sample(rng, updates, args.batch_size // args.num_processes)
    sampling = {"time/sampling": time.perf_counter() - began}
    batches, progress = share_out(mesh, batches, P(None, "learner")), step / args.total_timesteps
    state, priorities, metrics = learn_on_mesh(mesh, args, network, state, batches, progress)
    own = np.split(np.asarray(priorities), args.num_processes, axis=1)[args.process_id]
    if np.isfinite(own).all():  # else the run ends, and may save its replay
        replay.prioritise(keys, own)
    return state, metrics | sampling


def train(
    args: Args, network: Network, mesh: Mesh, actors: list[Actor], replay: Replay, run: utils.Run
) -> None:
    cycle_steps = args.num_envs * args.num_steps
    state, requested = jax.device_put(run.state, NamedSharding(mesh, P())), run.step
    try:
        while True:
            if run.evaluation_due:
                policy = own_copy(state.policy)
                scores = evaluate(args, network, policy, run.dir, run.step, run) if run.leads else {}
                run.log_evaluation(scores)
            if run.checkpoint_due:
                run.save(state)
            if run.finished:
                return
            # A fixed number of rollouts is under way, so thread timing cannot change which policy acts.
            while requested <= run.step + args.policy_lag * cycle_steps and requested < args.total_timesteps:
                requested += cycle_steps
                for actor in actors:
                    actor.send(state.policy)

            began = time.perf_counter()
            deliveries = receive(actors, run)
            if run.signal:
                return
            waits = {"time/learner_wait": time.perf_counter() - began}
            waits["time/actor_wait"] = sum(d.waited for d in deliveries) / len(deliveries)
            rollout = Rollout(*(np.concatenate(x, axis=1) for x in zip(*(d.rollout for d in deliveries))))
            run.require_finite(cycle_steps, rollout)  # before it can get into replay, and be saved
            replay.add(rollout)
            new_state, metrics = learn_from_replay(args, network, mesh, state, replay, run.step)
            run.log_cycle(cycle_steps, metrics | waits, [e for d in deliveries for e in d.episodes])
            state = new_state  # only now: `log_cycle` raises on NaN
    finally:
        run.save(state)


def bottleneck(args: Args, run: utils.Run) -> str:
    """One line on which side limited the run, and what to try."""
    actors_waited = np.median(run.waits["time/actor_wait"])
    learner_waited = np.median(run.waits["time/learner_wait"])
    if actors_waited > learner_waited:
        side, cures = "the learner", ["more --learner-device-ids", "fewer --updates-per-step"]
    else:
        side, cures = "the actors", ["more --num-envs", "more --num-actor-threads"]
    cures = ["--policy-lag 1", cures[0]] if args.policy_lag == 0 else cures
    waits = f"each cycle, actors waited {actors_waited:.3f} s and the learner {learner_waited:.3f} s"
    return f"limited by {side} ({waits}): try {' or '.join(cures)}"


# ----------------------------------------------------------------------------------------- Evaluation


def evaluate(
    args: Args, network: Network, policy: Policy, folder: Path, step: int, run: utils.Run | None = None
) -> dict[str, float]:
    """One whole episode in each of some new envs: taking the first to end would favour short ones."""
    episodes = range(args.eval_episodes)
    players = Players(network, [utils.seed_for(args.seed, "eval act", i) for i in episodes])
    envs = utils.Envs(args, [utils.seed_for(args.seed, "eval", i) for i in episodes], args.capture_video)
    video = utils.Video(folder / f"videos/step_{step:012d}.mp4", envs.fps)
    policy = jax.device_put(policy, jax.local_devices()[args.actor_device_ids[0]])
    with contextlib.closing(envs), contextlib.closing(video):
        obs = envs.reset()
        for _ in range(args.eval_max_steps):
            if not len(envs.ids) or (run and run.own_signal):
                break
            if args.capture_video and envs.ids[0] == 0:
                video.add(envs.render())
            outcome = envs.step(players.act(policy, obs, args.eval_epsilon)[envs.ids, None])
            obs, players.last_reward = obs.copy(), players.last_reward.copy()  # JAX may hold the old buffers
            obs[envs.ids], players.last_reward[envs.ids] = outcome.obs, outcome.reward
            players.first[envs.ids] = outcome.terminated  # at a lost life, with episodic_life
            envs.retire_finished()
    return envs.scores()


class SavedPolicy:
    """Maps one raw observation of the env to one action that the env accepts, and remembers it."""

    def __init__(self, checkpoint: utils.Checkpoint, deterministic: bool = False) -> None:
        args = utils.args_from(Args, checkpoint.meta["args"])
        self.spaces = utils.Spaces(**checkpoint.meta["spaces"])
        self.network = make_network(args, self.spaces)
        shapes = init_state.eval_shape(args, self.network, self.spaces.blank_obs, jax.random.PRNGKey(0))
        self.policy = jax.device_put(checkpoint.restore(shapes).policy)
        self.players = Players(self.network, [args.seed])
        self.epsilon = 0 if deterministic else args.eval_epsilon

    def __call__(self, obs: Any, reward: float | None = None) -> int:
        """`reward` is what the last action earned, which the network is fed too."""
        fed = self.policy.mean_reward if reward is None else reward
        self.players.last_reward = np.array([fed], np.float32)
        action = self.players.act(self.policy, self.spaces.observe(obs), self.epsilon)
        return int(self.spaces.env_actions(action[:, None])[0])

    def reset(self) -> None:
        """Call at the start of an episode, to clear the memory."""
        self.players.first = np.ones(1, bool)


def load_policy(run_dir: str | Path, best: bool = False, deterministic: bool = False) -> SavedPolicy:
    """A run's latest or best policy. It keeps evaluation's small epsilon, unless `deterministic`."""
    return SavedPolicy(utils.load_checkpoint(run_dir, __file__, best), deterministic)


# -------------------------------------------------------------------- Products that are fast on a CPU


@jax.custom_vjp
def convolve(x: Array, kernel: Array) -> Array:
    """On a CPU, JAX's own gradient of this is 100 times slower inside `scan`: only this layout is fast."""
    return lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def convolve_gradient(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    margin = (len(kernel) - 1,) * 2
    dx = convolve(jnp.pad(dy, [(0, 0), margin, margin, (0, 0)]), kernel[::-1, ::-1].swapaxes(2, 3))
    return dx, convolve(x.swapaxes(0, 3), dy.transpose(1, 2, 0, 3)).transpose(1, 2, 0, 3)


convolve.defvjp(lambda x, kernel: (convolve(x, kernel), (x, kernel)), convolve_gradient)


# ----------------------------------------------------------------------------------------------- Main


def find_devices(ids: Sequence[int]) -> np.ndarray:
    """[processes, ids]: the same indices name each process's own devices."""
    utils.require(
        ids and len(set(ids)) == len(ids),
        "a list of device ids is empty or has one twice; write it as in --learner-device-ids 0 1.",
    )
    count = jax.local_device_count()
    cure = f"JAX has {count} {jax.default_backend()} device(s); give ids from 0 to {count - 1}"
    for i in ids:
        utils.require(0 <= i < count, f"there is no device {i}: {cure}.")
    return np.array([jax.local_devices(process) for process in range(jax.process_count())])[:, ids]


def lay_out(args: Args, shares: int) -> tuple[list[Any], Mesh]:
    """This process's actor devices, and all learner devices. An update divides into at most `shares`."""

    def most(limit: int, work: int) -> tuple[int, ...]:
        return tuple(range(max(n for n in range(1, limit + 1) if work // args.num_processes % n == 0)))

    count = 1 if jax.default_backend() == "cpu" else jax.local_device_count()
    if args.actor_device_ids is AUTO:
        args.actor_device_ids = most(max(1, count // 4), args.num_envs // (args.num_actor_threads or 1))
    if args.learner_device_ids is AUTO:
        args.learner_device_ids = most(count, shares)
    mesh = Mesh(find_devices(args.learner_device_ids).ravel(), ("learner",), axis_types=(AxisType.Auto,))
    return find_devices(args.actor_device_ids)[args.process_id].tolist(), mesh


def check(args: Args, spaces: utils.Spaces) -> None:
    utils.require_range(args, "total_timesteps num_envs num_steps buffer_size batch_size n_step", 1)
    utils.require_range(args, "target_network_frequency sequence_length recurrent_size epsilon_power", 1)
    utils.require_range(args, "hidden_sizes num_actor_threads eval_max_steps patience", 1)
    utils.require_range(args, "learning_starts burn_in epsilon_decay_steps eval_episodes eval_every", 0)
    utils.require_range(args, "checkpoint_every", 0)
    utils.require_range(args, "learning_rate adam_eps max_grad_norm updates_per_step", 0, strict=True)
    utils.require_range(args, "gamma policy_lag priority_exponent importance_exponent", 0, 1)
    utils.require_range(args, "epsilon eval_epsilon", 0, 1)
    utils.require_range(args, "sequence_stride", 1, args.sequence_length)  # or steps would be skipped
    utils.require_range(args, "seed", 0, 2**31 - 1)
    threads = args.num_processes * len(args.actor_device_ids) * args.num_actor_threads
    learners = args.num_processes * len(args.learner_device_ids)
    utils.require_multiple("num_envs", args.num_envs, threads, f"{threads} actor thread(s) share them")
    utils.require_multiple("batch_size", args.batch_size, learners, f"{learners} learner device(s) share it")
    steps = args.num_envs * args.num_steps
    window = args.burn_in + args.sequence_length + args.n_step
    least = max(args.learning_starts, args.batch_size, steps, 2 * args.num_envs * window)
    reason = "it must hold the warm-up (--learning-starts), a batch, a rollout and two sequences of each env"
    utils.require(
        args.buffer_size >= least, f"--buffer-size {args.buffer_size}: {reason}; give {least} or more."
    )
    rows = args.batch_size * window
    size = (spaces.blank_obs.nbytes + 64) * 3 * (math.ceil(steps * args.updates_per_step) * rows)
    size += (spaces.blank_obs.nbytes + 4 * args.recurrent_size) * 6 * (steps + args.eval_episodes)
    cure = "lower --num-envs, --num-steps, --batch-size, --updates-per-step or --eval-episodes"
    utils.require_memory(size, "a cycle's rollout and batches", cure)
    widths = (512,) if spaces.pixels else (spaces.blank_obs.size, *args.hidden_sizes)
    widths += (3 * args.recurrent_size,) * 2
    size = sum(32 * a * b + 16 * b * rows for a, b in zip(widths, widths[1:]))
    size += 16 * spaces.blank_obs.size * rows
    cure = "lower --hidden-sizes, --recurrent-size, --batch-size or --sequence-length"
    utils.require_memory(size, "training the network", cure)


def main(args: Args) -> utils.Result:
    args = utils.start_jax(args)
    args = utils.with_saved_flags(args, __file__)
    spaces = utils.resolve_env(args, ATARI)
    utils.require(spaces.discrete, f"{args.env_id} has continuous actions; use sac.py for those.")
    args = utils.fill_defaults(args, DEFAULTS, spaces.kind)
    if args.sequence_stride is AUTO:
        args.sequence_stride = (args.sequence_length + 1) // 2
    actor_devices, mesh = lay_out(args, args.batch_size)
    check(args, spaces)
    network = make_network(args, spaces)
    state = init_state(args, network, spaces.blank_obs, jax.random.PRNGKey(args.seed))

    if args.evaluate:
        checkpoint = utils.load_checkpoint(args.evaluate, __file__, args.best)
        policy, step = checkpoint.restore(state).policy, checkpoint.meta["step"]
        return utils.report(args, step, evaluate(args, network, policy, Path(args.evaluate), step))

    replay = Replay(args, spaces, network)
    print(f"replay: {args.buffer_size // args.num_processes:,} steps in {replay.nbytes / 1e9:.2f} GB")
    with utils.Run(args, __file__, state, spaces, replay.arrays()) as run:
        replay.cut()
        print(f"{args.env_id} ({args.env_backend}, {spaces.kind})")
        print(f"actors: {args.num_envs} envs, {args.num_actor_threads} thread(s) on each of {actor_devices}")
        print(f"learner: {mesh.devices.tolist()}, policy lag {args.policy_lag}", flush=True)
        with start_actors(args, network, actor_devices, run.step) as actors:
            train(args, network, mesh, actors, replay, run)
    if run.step > run.first_step:
        print(bottleneck(args, run))
    return run.result


if __name__ == "__main__":
    utils.cli(main, Args, DEFAULTS)
