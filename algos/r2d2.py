"""R2D2: Q-learning with a memory and a prioritised replay, for discrete actions in envs on the host.

R2D2: Kapturowski et al. 2019, openreview.net/forum?id=r1lyTjAqYX

    actor threads --- rollout k ---> replay --- sequences ---> learner, data-parallel
    own envs each                           <-- priorities --- over the learner devices
                  <-- policy k - lag -------------------------

    a sequence:  stored memory -> | burn-in | trained steps | n more, for the last targets |

The policy that collects rollout k has learned from k - lag rollouts: with --policy-lag 0 actors and
learner take turns, and with 1 they overlap.

    python algos/r2d2.py --env-id Breakout-v5 --preset fast
    python algos/r2d2.py --env-id CartPole-v1 --no-stored-state --burn-in 0    # DRQN
"""

import contextlib
import functools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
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
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, Mesh, NamedSharding

import cleanpod_utils as utils

AUTO = utils.AUTO  # a flag with this default takes its value from DEFAULTS, by the kind of env
Array = utils.Array
Metrics = dict[str, Array]  # by their tags in the log


@dataclass
class Args(utils.HostArgs, utils.CnnArgs):  # the flags of the env, devices, run folder and evaluation
    env_id: str = "Breakout-v5"  # an envpool or Gymnasium id, module:Class or module:make_env
    preset: Literal["default", "fast", "gpu"] = "default"  # fast: learns images sooner; gpu: big batches

    num_envs: utils.Count = AUTO  # over all actor threads
    num_steps: utils.Count = AUTO  # per env in a rollout
    buffer_size: utils.Count = AUTO  # env steps in replay
    save_replay: bool = False  # with each checkpoint, so that a resume need not refill it
    learning_starts: utils.Steps = AUTO  # steps before the first update; a resume refills this many
    updates_per_step: utils.Positive = AUTO  # per env step; may be a fraction
    batch_size: utils.Count = AUTO  # sequences in each update
    sequence_length: utils.Count = AUTO  # steps of a sequence that are trained on
    sequence_stride: utils.Count = AUTO  # from one sequence's start to the next; by default half the length
    burn_in: utils.Steps = AUTO  # steps before those, which only warm the memory up
    stored_state: bool = True  # begin a sequence with the actor's memory, instead of zeros (paper)
    learning_rate: utils.Positive = AUTO  # of Adam
    anneal_lr: bool = AUTO  # lower the learning rate linearly to 0
    adam_eps: utils.Positive = 1e-3  # in Adam's denominator (paper)
    max_grad_norm: utils.Positive = 40.0  # longer gradients are scaled down to this (ours)
    gamma: utils.Fraction = AUTO  # discount
    n_step: Annotated[int, (1, 1000)] = 5  # rewards in a target before it bootstraps (paper)
    cut_traces: bool = AUTO  # a target ends sooner at a random action, which is not the policy's
    target_network_frequency: Annotated[int, (1, 10**9)] = AUTO  # updates between copies to the target
    priority_exponent: utils.Fraction = AUTO  # how much replay favours large errors; 0 samples uniformly
    importance_exponent: utils.Fraction = 0.6  # 1 undoes all of the bias from priorities (paper)
    epsilon: utils.Fraction = AUTO  # the first env's chance of a random action
    epsilon_power: Annotated[float, (1, math.inf)] = 8.0  # the last env's is --epsilon to this power (paper)
    epsilon_decay_steps: utils.Steps = AUTO  # each env's falls from 1 to its own value in this many steps
    hold_noise: Annotated[int, (1, 10_000)] = AUTO  # a random action is kept for up to this many steps
    eval_epsilon: utils.Fraction = 0.01  # the chance of a random action in evaluation (ours)
    cell: Literal["lstm", "gru"] = "lstm"  # the recurrent layer (paper)
    recurrent_size: utils.Size = AUTO  # units in that layer, and in each dueling head
    hidden_sizes: tuple[utils.Size, ...] = (64,)  # of the torso on vectors (ours)
    norm_obs: bool = AUTO  # standardise the observation's vector, if it has one, by its running moments
    motion_gain: utils.Weight | None = None  # magnifies what moves in a stack of frames (ours)


DEFAULTS = {  # "Acme" is its single-machine Atari example. The values for vectors are ours.
    "kind":                     ("pixels",   "discrete"),  # the source for pixels:
    "total_timesteps":          (10_000_000, 200_000),     # ours
    "num_envs":                 (16,         16),          # ours
    "num_steps":                (32,         16),          # ours
    "buffer_size":              (1_000_000,  100_000),     # ours, to fit in 8 GB
    "learning_starts":          (10_000,     2_000),       # ours
    "updates_per_step":         (1 / 256,    1 / 8),       # ours: 5 uses of each step
    "batch_size":               (32,         16),          # Acme; the paper has 64
    "sequence_length":          (40,         20),          # Acme; the paper has 80
    "burn_in":                  (8,          8),           # Acme; the paper has 40
    "learning_rate":            (1e-4,       2e-3),        # paper
    "anneal_lr":                (False,      True),        # paper
    "gamma":                    (0.997,      0.99),        # paper
    "cut_traces":               (False,      True),        # paper
    "target_network_frequency": (1200,       50),          # Acme; the paper has 2500
    "priority_exponent":        (0.9,        0.0),         # paper
    "epsilon":                  (0.4,        0.15),        # paper
    "epsilon_decay_steps":      (0,          20_000),      # paper
    "hold_noise":               (1,          100),         # paper
    "recurrent_size":           (512,        64),          # paper
    "policy_lag":               (0,          0),           # ours
    "checkpoint_every":         (100_000,    50_000),      # ours
    "eval_every":               (500_000,    20_000),      # ours
}  # fmt: skip
PRESETS = {  # what each changes of the defaults
    "fast": dict(
        total_timesteps=500_000,
        buffer_size=500_000,
        learning_starts=5_000,
        updates_per_step=1 / 32,
        batch_size=16,
        sequence_length=8,
        burn_in=2,
        learning_rate=4e-4,
        adam_eps=1e-6,
        target_network_frequency=100,
        epsilon_decay_steps=20_000,
        recurrent_size=128,
        motion_gain=16.0,
        eval_every=50_000,
    ),
    "gpu": dict(num_envs=128, num_steps=16, batch_size=64, policy_lag=1),
}
ATARI = {"episodic_life": False, "reward_clip": False, "repeat_action_probability": 0.0}  # --env-kwargs wins
FAST_ATARI = ATARI | {"episodic_life": True, "reward_clip": True, "img_height": 52, "img_width": 52}


# ------------------------------------------------------------------------------------------- Networks


class Inputs(NamedTuple):
    """Holds what the network is fed at a step."""

    obs: utils.Obs
    last_action: Array
    last_reward: Array
    first: Array  # of an episode: the memory is cleared, and the two above are ignored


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


class Network(nn.Module):
    num_actions: int
    hidden_sizes: tuple[int, ...]
    cell: str
    recurrent_size: int
    motion_gain: float | None
    dtype: type = jnp.float32

    def blank_memory(self, count: int) -> np.ndarray:
        return np.zeros((count, self.recurrent_size * (2 if self.cell == "lstm" else 1)), np.float32)

    @nn.compact
    def __call__(self, inputs: Inputs, memory: Array) -> tuple[Array, Array]:
        """Maps inputs [T, B, ...] and a memory [B, M] to Q-values [T, B, A] and the memory after them."""
        cell, gates = (lstm_step, 4) if self.cell == "lstm" else (gru_step, 3)
        size = self.recurrent_size
        # All that needs no memory is computed for every step at once, outside the scan.
        flat = utils.merge_axes(inputs)
        features = Encoder(self.hidden_sizes, relu=True, dtype=self.dtype)(
            prepare(flat.obs, self.motion_gain)
        )
        last = jnp.column_stack([nn.one_hot(flat.last_action, self.num_actions), rescale(flat.last_reward)])
        x = jnp.hstack([features, jnp.where(flat.first[:, None], 0, last)])
        drives = nn.Dense(gates * size, kernel_init=orthogonal())(x).reshape(*inputs.first.shape, -1)
        kernel = self.param("recurrent_kernel", orthogonal(), (size, gates * size))

        def step(memory: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            drive, first = now
            memory = jnp.where(first[:, None], 0, memory)
            memory = cell(memory, drive, memory[:, : len(kernel)] @ kernel)
            return memory, memory[:, :size]

        memory, outputs = lax.scan(step, memory, (drives, inputs.first))
        heads = nn.relu(nn.Dense(2 * size, kernel_init=orthogonal(math.sqrt(2)))(outputs.reshape(len(x), -1)))
        for_value, for_advantage = jnp.split(heads, 2, axis=-1)
        advantage = nn.Dense(self.num_actions, kernel_init=orthogonal(0.1))(for_advantage)
        value = nn.Dense(1, kernel_init=orthogonal(0.1))(for_value)
        q = value + advantage - advantage.mean(1, keepdims=True)
        return q.reshape(*inputs.first.shape, -1), memory


def prepare(obs: utils.Obs, motion_gain: float | None) -> utils.Obs:
    """Puts an image's channels last, and magnifies what differs between them.

    With a gain of 16, Breakout's return near 100k steps is 9.6 and not 5.8, on one seed.
    """
    if obs.image is None:
        return obs
    image = jnp.moveaxis(obs.image, -3, -1)
    if motion_gain:
        image += motion_gain * (image - image.mean(-1, keepdims=True))
    return obs._replace(image=image)


def build_network(args: Args, spaces: utils.Spaces, training: bool = True) -> Network:
    dtype = jnp.bfloat16 if args.bfloat16 and training else jnp.float32  # so it plays alike on any machine
    return Network(
        spaces.num_actions, args.hidden_sizes, args.cell, args.recurrent_size, args.motion_gain, dtype
    )


# ---------------------------------------------------------------------------------------------- Maths


class Policy(NamedTuple):
    """Holds all that acting needs."""

    params: optax.Params
    obs_moments: utils.Moments | None


class Rollout(NamedTuple):
    """Holds T steps in each of B envs, [T, B, ...]."""

    inputs: Inputs
    memory: Array  # before the step. It stays on the device, but for the steps that begin a sequence
    action: Array
    next_obs: utils.Obs  # what the action led to, even where the env then reset
    reward: Array
    terminated: Array
    truncated: Array  # by a time limit
    is_random: Array  # the action was; always False without --cut-traces


class Sequences(NamedTuple):
    """Holds N stretches of replay's rows, [T, N, ...], each of which may span several episodes."""

    inputs: Inputs
    action: Array
    reward: Array
    terminated: Array
    is_step: Array  # False in padding: the row after a time limit, which holds only the final observation
    is_random: Array


class Batch(NamedTuple):
    sequences: Sequences  # but as [N, T, ...], so that devices share out the first axis of all three
    memory: Array  # [N, M], before the first row
    probability: Array  # [N], with which each was drawn


def normalised(inputs: Inputs, moments: utils.Moments | None) -> Inputs:
    return inputs._replace(obs=utils.normalised(inputs.obs, moments))


def rescale(x: Array) -> Array:
    """Returns h(x) = sign(x) (sqrt(|x| + 1) - 1) + x / 1000, written so that a small x keeps its digits."""
    return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + 1e-3 * x


def unscale(y: Array) -> Array:
    """Inverts h. With u = sqrt(|x| + 1) - 1, it solves |y| = u + u (u + 2) / 1000."""
    u = 2 * jnp.abs(y) / (1.002 + jnp.sqrt(1.002**2 + 4e-3 * jnp.abs(y)))
    return jnp.sign(y) * u * (u + 2)


def q_of(q: Array, action: Array) -> Array:
    return jnp.where(action[..., None] == jnp.arange(q.shape[-1]), q, 0).sum(-1)


def best_action(q: Array, mask: Array | None) -> Array:
    """Returns the legal action with the highest Q-value."""
    return jnp.argmax(q if mask is None else jnp.where(mask, q, -jnp.inf), axis=-1)


def n_step_target(q: Array, target_q: Array, rows: Sequences, gamma: float, n: int) -> Array:
    """Returns h(r_t + ... + gamma^(n-1) r_t+n-1 + gamma^n h^-1(target_q(s_t+n, argmax q))). [T, N]

    The sum ends early at a termination, with no future value; and at a time limit, with that of the
    final observation. It also ends before an action that is marked as random (Watkins 1989).
    """
    target = value = unscale(q_of(target_q, best_action(q, rows.inputs.obs.mask)))
    for k in range(1, n + 1):
        target = jnp.where(rows.is_random[: len(target)], value[: len(target)], target)
        future = jnp.where(rows.terminated[:-k], 0, target[1:])
        target = jnp.where(rows.is_step[:-k], rows.reward[:-k] + gamma * future, value[:-k])
    return rescale(target)


def r2d2_loss(q: Array, target: Array, is_step: Array, weight: Array) -> tuple[Array, tuple[Array, Metrics]]:
    """Returns the weighted mean over sequences of sum_t (Q - target)^2 / 2. [T, N]

    Beside it: each sequence's priority, 0.9 max + 0.1 mean of its absolute errors, and what to log.
    """
    error = jnp.where(is_step, q - target, 0)
    loss = (weight * (error**2).sum(0) / 2).mean()
    priority = 0.9 * jnp.abs(error).max(0) + 0.1 * jnp.abs(error).sum(0) / jnp.maximum(is_step.sum(0), 1)
    mean_q = unscale(q).sum(where=is_step) / jnp.maximum(is_step.sum(), 1)
    return loss, (priority, {"losses/td_loss": loss, "losses/q_values": mean_q})


def importance_weights(probability: Array, exponent: float) -> Array:
    """Returns probability^-exponent, scaled so that the largest on any learner device is 1."""
    return (lax.pmin(probability.min(), "learner") / probability) ** exponent


def epsilons(args: Args, indices: Array, step: int) -> np.ndarray:
    """Returns the epsilons of the envs `indices`. Over all envs they run from epsilon to epsilon^power."""
    ladder = args.epsilon ** np.linspace(1, args.epsilon_power, args.num_envs)[indices]
    return ladder + (1 - ladder) * max(0, args.epsilon_decay_steps - step) / max(1, args.epsilon_decay_steps)


# --------------------------------------------------------------------------------------------- Replay


def fetch(x: Array, times: np.ndarray, envs: np.ndarray) -> np.ndarray:
    """Fetches x[times, envs] from a device. The count is padded to a power of two, as each is compiled."""
    size = 2 ** math.ceil(math.log2(len(times)))
    return np.asarray(jax.jit(utils.take)(x, (np.resize(times, size), np.resize(envs, size))))[: len(times)]


class Replay:
    """Holds each env's latest episodes, end to end in a ring. A sequence starts at every stride-th row."""

    def __init__(self, args: Args, env: utils.HostEnv) -> None:
        self.args = args
        self.stride = args.sequence_stride
        self.window = args.burn_in + args.sequence_length + args.n_step
        slots = math.ceil(args.buffer_size / (args.num_envs * self.stride))  # sequences in each env's ring
        self.length = slots * self.stride
        envs = args.num_envs // args.num_processes
        memory = build_network(args, env.spaces).blank_memory(1)
        inputs = Inputs(utils.stored_form(env.spaces.blank_obs), np.int32(0), np.float32(0), np.False_)
        row = Sequences(inputs, np.int32(0), np.float32(0), np.False_, np.False_, np.False_)
        more = (memory.nbytes + 8) / self.stride
        self.rows, self.frames = utils.make_rings(args, env, row, self.length, more)
        self.memories = np.zeros((slots, envs, memory.size), np.float32)
        self.weights = np.zeros((slots, envs))  # priority^exponent; 0 unless the sequence is whole
        self.added = np.zeros(1, np.int64)  # steps per env so far
        self.ahead: dict[int, Future[utils.Tree]] = {}  # the next cycle's batches, by its first step
        self.written = np.zeros(envs, np.int64)  # rows so far

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns all its state, for --save-replay to write or to fill in."""
        frames = self.frames.arrays() if self.frames else {}
        counts = {"added": self.added, "written": self.written}
        return utils.named_leaves(
            {"rows": self.rows, "memories": self.memories, "weights": self.weights, **counts, **frames}
        )

    def cut(self) -> None:
        """Ends each env's episode as a time limit would: envs restart on a resume."""
        newest = (self.written - 1) % self.length, np.arange(len(self.written))
        self.rows.is_step[newest] &= self.rows.terminated[newest]

    def add(self, rollout: Rollout) -> None:
        """Adds a row for each step, and one for the final observation after a time limit."""
        no = np.zeros_like(rollout.terminated)
        steps = Sequences(
            rollout.inputs, rollout.action, rollout.reward, rollout.terminated, ~no, rollout.is_random
        )
        final_inputs = Inputs(rollout.next_obs, rollout.action, rollout.reward, first=no)
        finals = steps._replace(inputs=final_inputs, action=no, reward=no, terminated=no, is_step=no)
        at_limit = rollout.truncated & ~rollout.terminated
        top = self.weights.max() or 1.0
        begun = []  # the slot, step and env of each new sequence
        for env in range(len(self.written)):
            rows = utils.take(steps, np.s_[:, env])
            (limits,) = at_limit[:, env].nonzero()
            if len(limits):
                insert = functools.partial(np.insert, obj=limits + 1, axis=0)
                rows = jax.tree.map(
                    lambda x, final, f=insert: f(x, values=final), rows, utils.take(finals, (limits, env))
                )
            # What follows a final observation begins an episode, so any step's memory will do for it.
            step_of_row = np.arange(len(at_limit)).repeat(1 + at_limit[:, env])
            begun += [(slot, step_of_row[row], env) for slot, row in self.write(env, rows, top)]
        if begun:
            slots, times, envs = np.transpose(begun)
            self.memories[slots, envs] = fetch(rollout.memory, times, envs)
        self.added += len(rollout.reward)
        if self.frames:  # whose ring may have run out first
            self.weights[self.rows.inputs.obs.image[:: self.stride] < self.frames.oldest()] = 0

    def write(self, env: int, rows: Sequences, weight: float) -> Iterator[tuple[int, int]]:
        """Writes one env's rows, and returns (slot, row) for each that begins a sequence."""
        if self.frames:
            positions = np.array([self.frames.add(env, image) for image in rows.inputs.obs.image])
            rows = rows._replace(inputs=rows.inputs._replace(obs=rows.inputs.obs._replace(image=positions)))
        # There is padding before an env's very first step, which could otherwise only ever be burn-in.
        times = max(self.written[env], self.args.burn_in) + np.arange(len(rows.action))
        self.written[env] = times[-1] + 1
        for ring, x in zip(jax.tree.leaves(self.rows), jax.tree.leaves(rows)):
            ring[times % self.length, env] = x

        begins = times % self.stride == 0
        slots = times[begins] % self.length // self.stride
        self.weights[slots, env] = 0
        starts = times + 1 - self.window
        whole = starts[(starts % self.stride == 0) & (starts >= max(0, self.written[env] - self.length))]
        self.weights[whole % self.length // self.stride, env] = weight
        return zip(slots, np.flatnonzero(begins))

    def sample(self, rng: np.random.Generator, updates: int, size: int) -> tuple[Array, Batch]:
        """Returns keys [updates, size] and their batches.

        One running sum a cycle is cheaper than a sum tree.
        """
        totals = np.cumsum(self.weights)
        keys = np.searchsorted(totals, rng.random((updates, size)) * totals[-1], side="right")
        slot, env = np.divmod(keys, len(self.written))
        times = slot[..., None] * self.stride + np.arange(self.window)
        rows = utils.take(self.rows, (times % self.length, env[..., None]))
        if self.frames:
            obs = rows.inputs.obs._replace(image=self.frames.read(env[..., None], rows.inputs.obs.image))
            rows = rows._replace(inputs=rows.inputs._replace(obs=obs))
        memory = np.where(self.args.stored_state, self.memories[slot, env], 0)
        return keys, Batch(rows, memory, np.float32(self.weights[slot, env] / totals[-1]))

    def prioritise(self, keys: Array, priorities: Array) -> None:
        is_whole = self.weights.flat[keys] > 0  # one that was drawn ahead may since have been written over
        self.weights.flat[keys] = is_whole * (np.asarray(priorities) + 1e-6) ** self.args.priority_exponent


# ---------------------------------------------------------------------------------------------- Actor


def act(network: Network, policy: Policy, inputs: Inputs, memory: Array, noise: Array) -> tuple[Array, Array]:
    """Returns the action [B] and the next memory.

    Noise of 0 takes the best action, and other noise a random one.
    """
    q, memory = network.apply(policy.params, utils.take(normalised(inputs, policy.obs_moments), None), memory)
    legal = jnp.ones_like(q[0], bool) if inputs.obs.mask is None else inputs.obs.mask
    picked = jnp.argmax(jnp.int32(legal).cumsum(-1) >= (noise * legal.sum(-1))[:, None], axis=-1)
    return jnp.where(noise > 0, picked, best_action(q[0], inputs.obs.mask)), memory


def exploration_noise(epsilon: Array, steps: int, rngs: Sequence[np.random.Generator]) -> np.ndarray:
    """Returns noise [steps, envs], which is uniform in (0, 1) with a chance of epsilon, and else 0.

    Each env has its own stream, so the layout of threads cannot change an action.
    """
    chance, noise = np.array([rng.random((steps, 2)) for rng in rngs]).T
    return np.where(chance < epsilon, noise, 0).astype(np.float32)


def no_inputs(obs: utils.Obs, count: int) -> Inputs:
    """Returns the inputs of envs that begin an episode."""
    return Inputs(obs, np.zeros(count, np.int32), np.zeros(count, np.float32), np.ones(count, bool))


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
        self.indices = indices
        self.inputs = no_inputs(utils.Obs(), len(indices))
        self.memory = jax.device_put(self.network.blank_memory(len(indices)), device)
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
        noises = exploration_noise(
            epsilons(self.args, self.indices, self.step), self.args.num_steps, self.rngs
        )
        for noise in self.held_noise.hold(noises):
            if self.stopping:
                raise InterruptedError
            inputs = self.inputs._replace(obs=envs.obs)
            memory = self.memory
            chosen, self.memory = act_now(inputs, memory, noise)
            action = np.asarray(chosen)
            step = envs.step(action[:, None])
            self.inputs = Inputs(step.obs, action, step.reward, step.terminated | step.truncated)
            rows.append(
                Rollout(
                    inputs=inputs,
                    memory=memory,
                    action=action,
                    next_obs=step.final_obs,
                    reward=step.reward,
                    terminated=step.terminated,
                    truncated=step.truncated,
                    is_random=(noise > 0) & self.args.cut_traces,
                )
            )
        self.step += self.args.num_envs * self.args.num_steps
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
    target_params: optax.Params
    opt_state: optax.OptState


def make_optimizer(args: Args) -> optax.GradientTransformation:
    """Returns Adam without its learning rate."""
    return optax.chain(optax.clip_by_global_norm(args.max_grad_norm), optax.scale_by_adam(eps=args.adam_eps))


@functools.partial(jax.jit, static_argnames="spaces")
def init_state(args: Args, spaces: utils.Spaces, key: Array) -> LearnerState:
    network = build_network(args, spaces)
    obs = spaces.blank_obs
    params = network.init(key, utils.take(no_inputs(obs, 1), None), network.blank_memory(1))
    policy = Policy(params, utils.no_obs_moments(obs) if args.norm_obs else None)
    return LearnerState(policy, params, make_optimizer(args).init(params))


def gradient(
    args: Args, network: Network, state: LearnerState, batch: Batch
) -> tuple[optax.Updates, tuple[Array, Metrics]]:
    """Returns the loss's gradient, and beside it the priorities and the metrics."""

    def rows(start: int | None, stop: int | None) -> Sequences:
        return jax.tree.map(lambda x: x[:, start:stop].swapaxes(0, 1), batch.sequences)

    trained = rows(args.burn_in, -args.n_step)
    after = rows(-args.n_step, None)
    target_q, _ = network.apply(state.target_params, rows(None, None).inputs, batch.memory)
    memory = batch.memory
    if args.burn_in:  # outside `loss`, so no gradient goes through it
        _, memory = network.apply(state.policy.params, rows(None, args.burn_in).inputs, memory)
    weight = importance_weights(batch.probability, args.importance_exponent)

    def loss(params: optax.Params) -> tuple[Array, tuple[Array, Metrics]]:
        q, last_memory = network.apply(params, trained.inputs, memory)
        later_q, _ = network.apply(state.policy.params, after.inputs, lax.stop_gradient(last_memory))
        online_q = jnp.vstack([q, later_q])
        target = n_step_target(
            online_q, target_q[args.burn_in :], rows(args.burn_in, None), args.gamma, args.n_step
        )
        return r2d2_loss(q_of(q, trained.action), target, trained.is_step, weight)

    return jax.grad(loss, has_aux=True)(state.policy.params)


def learn(
    args: Args, network: Network, state: LearnerState, batches: Batch, progress: Array
) -> tuple[LearnerState, Array, Metrics]:
    """Makes one cycle's updates on one device's share of each batch, and returns new priorities too."""
    rate = args.learning_rate * (1 - progress) if args.anneal_lr else args.learning_rate
    if state.policy.obs_moments is not None:
        inputs = batches.sequences.inputs
        last_rows = utils.take(inputs.obs, np.s_[:, :, -1])  # none of which is blank
        moments = utils.update_obs_moments(state.policy.obs_moments, last_rows)
        state = state._replace(policy=state.policy._replace(obs_moments=moments))
        batches = batches._replace(sequences=batches.sequences._replace(inputs=normalised(inputs, moments)))

    def update(state: LearnerState, batch: Batch) -> tuple[LearnerState, utils.Tree]:
        grads, logged = gradient(args, network, state, batch)
        direction, opt_state = make_optimizer(args).update(lax.pmean(grads, "learner"), state.opt_state)
        params = optax.tree.add_scale(state.policy.params, -rate, direction)
        count = optax.tree.get(opt_state, "count")
        target_params = optax.periodic_update(
            params, state.target_params, count, args.target_network_frequency
        )
        return LearnerState(state.policy._replace(params=params), target_params, opt_state), logged

    state, (priorities, metrics) = lax.scan(update, state, batches)
    metrics = lax.pmean(jax.tree.map(jnp.mean, metrics), "learner")
    metrics |= {"losses/policy_norm": optax.tree.norm(state.policy.params), "charts/learning_rate": rate}
    return state, lax.all_gather(priorities, "learner", axis=1, tiled=True), metrics


BY_SAMPLE = P(None, "learner")  # how the learner devices share out a cycle's batches; P() is a copy on each


@functools.partial(jax.jit, static_argnames=("mesh", "network"))
def learn_on_mesh(
    mesh: Mesh, args: Args, network: Network, state: LearnerState, batches: Batch, progress: float
) -> tuple[LearnerState, Array, Metrics]:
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

    def draw(step: int) -> tuple[Array, Batch]:
        rng = np.random.default_rng(utils.seed_for(args.seed, "replay", args.process_id, step))
        return replay.sample(rng, updates_due(args, replay, step), args.batch_size // args.num_processes)

    if not updates_due(args, replay, step):
        return state, {}
    if not process_allgather(replay.weights.any()).all():  # each needs a whole sequence
        return state, {}
    began = time.perf_counter()
    with drawn(args, replay, draw, step) as (keys, batches):
        sampling = {"time/sampling": time.perf_counter() - began}
        if args.num_processes > 1:  # each holds its own replay's part
            batches = jax.make_array_from_process_local_data(NamedSharding(mesh, BY_SAMPLE), batches)
        progress = step / args.total_timesteps
        state, priorities, metrics = learn_on_mesh(
            mesh, utils.traced(args), network, state, batches, progress
        )
    own = np.split(np.asarray(priorities), args.num_processes, axis=1)[args.process_id]
    if np.isfinite(own).all():  # else the run ends, and may save its replay
        replay.prioritise(keys, own)
    return state, metrics | sampling


def train(args: Args, env: utils.HostEnv, actors: list[Actor], replay: Replay, run: utils.Run) -> None:
    network = build_network(args, env.spaces)
    mesh = learner_mesh(args)
    state = jax.device_put(run.state, NamedSharding(mesh, P()))  # on a resume, the checkpoint's
    cycle_steps = args.num_envs * args.num_steps
    under_way: deque = deque()  # for each rollout, a future from each actor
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
            under_way.append(futures)
        rollouts, episodes, waits = receive(actors, under_way.popleft(), run)

        parts = [rollout._replace(memory=None) for rollout in rollouts]
        rollout = jax.tree.map(lambda *x: np.concatenate(x, axis=1), *parts)
        utils.require_finite(rollout, "the rollout", run.step + cycle_steps)  # as replay may be saved
        memories = jax.device_put([own.memory for own in rollouts], actors[0].device)
        replay.add(rollout._replace(memory=jnp.concatenate(memories, axis=1)))
        state, metrics = learn_from_replay(args, network, mesh, state, replay, run.step)
        run.end_cycle(state, cycle_steps, metrics | waits, episodes)


# -------------------------------------------------------------------------------------------- Playing


@functools.partial(jax.jit, static_argnames="network")
def choose(
    network: Network, policy: Policy, kept: tuple[Inputs, Array], obs: utils.Obs, reward: Array, noise: Array
) -> tuple[tuple[Inputs, Array], Array]:
    """Takes a step of the `Player`."""
    inputs, memory = kept
    action, memory = act(network, policy, inputs._replace(obs=obs, last_reward=reward), memory, noise)
    return (Inputs(utils.Obs(), action, reward, jnp.zeros_like(inputs.first)), memory), action[:, None]


def player(args: Args, spaces: utils.Spaces, policy: Policy, deterministic: bool) -> utils.Player:
    """Returns the agent as it plays in evaluation, from `load_policy` and in an ONNX file."""
    network = build_network(args, spaces, training=False)
    return utils.Player(
        choose=functools.partial(choose, network, policy),
        draw_noise=lambda rngs: exploration_noise(args.eval_epsilon, 1, rngs)[0],
        deterministic=deterministic,
        memory=(no_inputs(utils.Obs(), 1), network.blank_memory(1)),
        reads_reward=True,
    )


def load_policy(run_dir: str | Path, best: bool = False, deterministic: bool = False) -> utils.SavedPolicy:
    """Returns a run's latest or best policy. It keeps evaluation's epsilon, unless `deterministic`."""
    return utils.load_policy(__file__, Args, init_state, player, run_dir, best, deterministic)


# ----------------------------------------------------------------------------------------------- Main


def with_defaults(args: Args, env: utils.HostEnv) -> Args:
    args = utils.with_precision(args, has_cnn=env.spaces.pixels)
    if args.init_from:  # a trained policy fills the replay better than chance does
        args = replace(args, epsilon_decay_steps=args.epsilon_decay_steps or 0)
    found: dict[str, object] = {"norm_obs": env.spaces.blank_obs.vector is not None}
    if args.total_timesteps and not env.spaces.pixels:  # so that a short run is not all exploration
        found["epsilon_decay_steps"] = min(20_000, args.total_timesteps // 3)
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
    utils.require(
        env.spaces.blank_obs.vector is not None or not args.norm_obs,
        "--norm-obs is for vectors; leave it out.",
    )
    hint = "--preset fast and --motion-gain are for an image; leave them out."
    utils.require(env.spaces.pixels or not args.motion_gain, hint)
    hint = f"steps would be skipped; give a --sequence-stride of at most {args.sequence_length}."
    utils.require(args.sequence_stride <= args.sequence_length, hint)
    window = args.burn_in + args.sequence_length + args.n_step

    threads = args.num_processes * len(args.actor_device_ids) * args.num_actor_threads
    learners = args.num_processes * len(args.learner_device_ids)
    utils.require_multiple("--num-envs", args.num_envs, threads, f"{threads} actor thread(s) share them")
    utils.require_multiple(
        "--batch-size", args.batch_size, learners, f"{learners} learner device(s) share it"
    )

    least = max(args.learning_starts, args.batch_size, args.num_envs * max(args.num_steps, 2 * window))
    reason = "it must hold the warm-up (--learning-starts), a batch, a rollout and a sample from each env"
    utils.require(
        args.buffer_size >= least, f"--buffer-size {args.buffer_size}: {reason}; give {least} or more."
    )

    updates = math.ceil(args.num_envs * args.num_steps * args.updates_per_step)
    size = updates * args.batch_size // args.num_processes * window * utils.bytes_of(env.spaces.blank_obs)
    utils.require_memory("a cycle's batches", size, "--batch-size, --updates-per-step or --num-steps")
    state = utils.state_shapes(init_state, args, env.spaces)
    utils.require_memory("the network", utils.bytes_of(state), "--hidden-sizes or --recurrent-size")


def main(args: Args, on_evaluation: utils.Hook = None) -> utils.Result:
    args, saved = utils.start(args, __file__)  # `saved` is a checkpoint to resume, evaluate or start from
    args, env = utils.find_env(args, saved, FAST_ATARI if args.preset == "fast" else ATARI, factored=False)
    utils.require(env.spaces.discrete, f"{args.env_id} has continuous actions; use sac.py for those.")
    args = with_defaults(args, env)
    args = replace(args, sequence_stride=args.sequence_stride or (args.sequence_length + 1) // 2)
    if saved and args.evaluate:
        policy = utils.saved_policy(saved, init_state, args, env.spaces)
        return utils.evaluate_saved(args, saved, env, player(args, env.spaces, policy, args.deterministic))

    args = split_devices(args, args.batch_size, env.spaces.pixels)
    check(args, env)
    replay = Replay(args, env)
    state = init_state(utils.traced(args), env.spaces, jax.random.PRNGKey(args.seed))
    state = utils.warm_start(args, saved, state, "policy", "target_params")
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
