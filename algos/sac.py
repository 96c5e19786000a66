"""Soft actor-critic, continuous and discrete: actor threads fill a replay, learner devices train on it.

SAC: Haarnoja et al. 2018, arxiv.org/abs/1812.05905
Discrete SAC: Christodoulou 2019, arxiv.org/abs/1910.07207

    actor threads --- rollout k ---> replay --- batches ---> learner, data-parallel
    own envs each <-- policy k+1-lag ----------------------- over the learner devices

    python algos/sac.py --env-id HalfCheetah-v5
    python algos/sac.py --env-id Hopper-v5 --preset fast
    python algos/sac.py --env-id Breakout-v5 --save-replay
    python algos/sac.py --resume runs/NAME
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
    env_id: str = "HalfCheetah-v5"  # an envpool or Gymnasium id, module:Name-v0 or module:make_env
    env_backend: Literal["auto", "envpool", "gymnasium"] = "auto"  # auto takes envpool if it has the id
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # options for the env
    seed: int = 1  # of the network, the envs and all noise
    total_timesteps: int = AUTO  # env steps over all envs, rounded up to a whole cycle
    preset: Literal["textbook", "fast"] = "textbook"  # fast: defaults that score sooner by the clock

    num_envs: int = AUTO  # over all actor threads
    num_steps: int = AUTO  # per env in a rollout
    buffer_size: int = 1_000_000  # env steps in replay
    learning_starts: int = AUTO  # random steps before the first update; a resume refills replay this far
    updates_per_step: float = AUTO  # per env step; may be a fraction
    batch_size: int = AUTO  # steps in each update
    learning_rate: float = AUTO  # of Adam, for the policy
    q_lr: float = AUTO  # of Adam, for the critics and the temperature
    anneal_lr: bool = False  # lower both learning rates linearly to 0
    gamma: float = 0.99  # discount
    n_step: int = AUTO  # rewards in a target before it bootstraps
    tau: float = AUTO  # the share of the way that the target critics move to the critics
    target_network_frequency: int = 1  # updates between such moves
    policy_frequency: int = AUTO  # the policy and the temperature learn in one of this many updates
    alpha: float = 0.2  # the temperature, which weighs entropy against reward
    autotune: bool = True  # start from --alpha, and tune it towards the target entropy
    target_entropy_scale: float = AUTO  # that target: this times log(actions), or times -(action dimensions)
    hidden_sizes: tuple[int, ...] = AUTO  # of the policy and of each critic, after the CNN on pixels
    layer_norm: bool = False  # in the critics
    norm_obs: bool = AUTO  # standardise vector observations by their running moments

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
DEFAULTS: utils.Defaults = {  # where --preset fast says AUTO, the env's kind decides
    "kind":                 ("pixels",   "discrete", "continuous", "fast"),
    "total_timesteps":      (5_000_000,  100_000,    1_000_000,    AUTO),
    "num_envs":             (4,          4,          4,            8),
    "num_steps":            (16,         16,         16,           32),
    "learning_starts":      (20_000,     1_000,      5_000,        AUTO),
    "updates_per_step":     (0.25,       0.25,       1.0,          0.5),
    "batch_size":           (64,         128,        256,          AUTO),
    "learning_rate":        (3e-4,       1e-3,       3e-4,         1e-3),
    "q_lr":                 (3e-4,       1e-3,       1e-3,         AUTO),
    "n_step":               (1,          1,          1,            2),
    "tau":                  (0.005,      0.02,       0.005,        0.02),
    "policy_frequency":     (1,          1,          1,            2),
    "target_entropy_scale": (0.89,       0.89,       1.0,          AUTO),
    "hidden_sizes":         ((256,),     (128, 128), (256, 256),   (128, 128)),
    "norm_obs":             (False,      True,       False,        True),
    "checkpoint_every":     (100_000,    50_000,     50_000,       AUTO),
    "eval_every":           (250_000,    10_000,     20_000,       AUTO),
}
# fmt: on
ATARI = {"episodic_life": True, "reward_clip": True, "repeat_action_probability": 0.0}  # --env-kwargs wins


# ------------------------------------------------------------------------------------------- Networks


class Candidates(NamedTuple):
    """K actions in each of B states. A sum over them, weighted, is an expectation under the policy."""

    weight: Array  # [K, B]
    log_prob: Array  # [K, B]
    action: Array | None  # [B, A]; None stands for every discrete action


class Softmax(NamedTuple):
    logits: Array  # [B, A]; an action is an index, [B, 1]

    def sample(self, gumbel_noise: Array) -> Array:
        return jnp.argmax(self.logits + gumbel_noise, axis=-1, keepdims=True)

    def candidates(self, unused_noise: Array) -> Candidates:
        """All actions, each with its probability: the expectation is exact."""
        log_prob = jax.nn.log_softmax(self.logits).T
        return Candidates(jnp.exp(log_prob), log_prob, None)


class SquashedGaussian(NamedTuple):
    mean: Array  # [B, A], before tanh; `utils` maps [-1, 1] to the env's bounds
    log_std: Array  # [B, A]

    def sample(self, normal_noise: Array) -> Array:
        return jnp.tanh(self.mean + jnp.exp(self.log_std) * normal_noise)

    def candidates(self, normal_noise: Array) -> Candidates:
        """One sample, through which the gradient flows."""
        u = self.mean + jnp.exp(self.log_std) * normal_noise
        log_density = -(normal_noise**2 / 2 + self.log_std + math.log(2 * math.pi) / 2)
        log_slope = 2 * (math.log(2) - u - nn.softplus(-2 * u))  # log(1 - tanh(u)^2), finite for any u
        log_prob = (log_density - log_slope).sum(-1)[None]
        return Candidates(jnp.ones_like(log_prob), log_prob, jnp.tanh(u))


def relu(x: Array) -> Array:
    """With a slope at 0, or an observation that is normalised to all zeros would train no hidden layer."""
    return jnp.where(x < 0, 0, x)


class PolicyHead(nn.Module):
    num_actions: int
    discrete: bool
    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Softmax | SquashedGaussian:
        for size in self.hidden_sizes:
            x = relu(Dense(size, gain=1.0)(x))
        if self.discrete:
            return Softmax(Dense(self.num_actions, gain=0.01)(x).T)
        mean, log_std = jnp.split(Dense(2 * self.num_actions, gain=0.01)(x).T, 2, axis=-1)
        return SquashedGaussian(mean, -5 + 7 * nn.sigmoid(log_std + 0.5))  # in [-5, 2], at first -0.6


class Critics(nn.Module):
    num_outputs: int  # K: one per discrete action, or one for the continuous action that is passed in
    hidden_sizes: tuple[int, ...]
    layer_norm: bool

    @nn.compact
    def __call__(self, features: Array, action: Array | None) -> Array:
        """Features [F, B] -> the Q-values of both critics, [2, K, B]."""
        values = []
        for _ in range(2):
            x = features if action is None else jnp.concatenate([features, action.T])
            for size in self.hidden_sizes:
                x = Dense(size, gain=1.0)(x)
                x = relu(nn.LayerNorm(reduction_axes=0, feature_axes=0)(x) if self.layer_norm else x)
            values.append(Dense(self.num_outputs, gain=0.1)(x))
        return jnp.stack(values)


class Network(NamedTuple):
    torso: Any  # the CNN on pixels, which only the critics train; it leaves vectors as they are
    head: Any
    critics: Any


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


class Moments(NamedTuple):
    mean: Array
    var: Array
    total: Array  # how many samples they are of


class Policy(NamedTuple):
    """All that acting needs."""

    torso: Any
    head: Any
    obs_moments: Moments | None


class Rollout(NamedTuple):
    """[T, B, ...]: T steps in each of B envs."""

    obs: Array  # raw
    action: Array
    next_obs: Array  # what the action led to, even where the env then reset
    reward: Array
    terminated: Array
    truncated: Array


class Batch(NamedTuple):
    """[N, ...]: steps to learn from."""

    obs: Array
    action: Array
    reward: Array  # the discounted sum over up to n steps
    discount: Array  # of the value of `next_obs`
    next_obs: Array  # after those steps
    noise: Array  # [N, 2, A], for the policy's candidates at `obs` and at `next_obs`


def batch_moments(x: Array) -> Moments:
    """Over the first axis, and over all learner devices."""
    mean = lax.pmean(x.mean(0), "learner")
    var = lax.pmean(((x - mean) ** 2).mean(0), "learner")
    return Moments(mean, var, jnp.float32(len(x) * lax.axis_size("learner")))


def merge_moments(a: Moments, b: Moments) -> Moments:
    """The moments of both sets of samples together (Chan et al. 1979)."""
    share, shift = b.total / (a.total + b.total), b.mean - a.mean
    var = (1 - share) * a.var + share * b.var + share * (1 - share) * shift**2
    return Moments(a.mean + share * shift, var, a.total + b.total)


def standardise(x: Array, moments: Moments) -> Array:
    return (x - moments.mean) * lax.rsqrt(moments.var + 1e-8)


def preprocess(obs: Array, moments: Moments | None) -> Array:
    """What the network sees of vectors [B, D], or of uint8 images [B, C, H, W]."""
    if obs.ndim == 2:
        return obs if moments is None else jnp.clip(standardise(obs, moments), -10, 10)
    # The CNN covers 36 + 8k pixels each way, and would be blind to any that are left over.
    margins = [(0, max(36 - size, (36 - size) % 8)) for size in obs.shape[2:]]
    return space_to_depth(jnp.pad(obs.transpose(0, 2, 3, 1), [(0, 0), *margins, (0, 0)]), 4)


def n_step_return(reward: Array, terminated: Array, cut: Array, gamma: float) -> tuple[Array, Array, Array]:
    """[..., n] -> r_0 + ... + gamma^(k-1) r_k-1, the discount gamma^k of what follows, and k.

    The sum ends early, at k < n, after a termination (whose discount is 0) or a cut.
    """
    ended = terminated | cut
    within = np.cumsum(ended, axis=-1) == ended
    k = within.sum(-1)
    total = (np.where(within, reward, 0) * gamma ** np.arange(reward.shape[-1])).sum(-1)
    return np.float32(total), np.float32(np.where((terminated & within).any(-1), 0, gamma**k)), k


def soft_value(q: Array, candidates: Candidates, alpha: Array) -> Array:
    """V(s) = E_a~pi [min(Q_1, Q_2)(s, a) - alpha log pi(a | s)]. [2, K, B] -> [B]"""
    return (candidates.weight * (q.min(0) - alpha * candidates.log_prob)).sum(0)


def critic_loss(q: Array, next_value: Array, batch: Batch) -> tuple[Array, dict[str, Array]]:
    """The sum over both critics of (Q(s, a) - r - discount V(s'))^2, and what to log of it. `q` is [2, B]."""
    loss = ((q - batch.reward - batch.discount * next_value) ** 2).mean(1).sum()
    return loss, {"losses/qf_loss": loss / 2, "losses/qf_values": q.mean()}


def policy_loss(
    q: Array, candidates: Candidates, alpha: Array, target_entropy: Array
) -> tuple[Array, dict[str, Array]]:
    """-V(s) for the policy, plus log(alpha) (H - target) for the temperature, and what to log of it."""
    actor_loss = -soft_value(q, candidates, lax.stop_gradient(alpha)).mean()
    entropy = -(candidates.weight * candidates.log_prob).sum(0).mean()
    loss = actor_loss + jnp.log(alpha) * lax.stop_gradient(entropy - target_entropy)
    return loss, {"losses/actor_loss": actor_loss, "losses/entropy": entropy, "losses/alpha": alpha}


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
    """The latest steps of each env, in rings: step t is in row t % rows."""

    def __init__(self, args: Args, spaces: utils.Spaces) -> None:
        self.args, self.num_actions, self.rows = args, spaces.num_actions, args.buffer_size // args.num_envs
        self.num_envs = args.num_envs // args.num_processes  # each process has its own shard
        fields = [("obs", "i8"), ("next_obs", "i8"), ("action", "f4", (spaces.action_width,))]
        fields += [("reward", "f4"), ("terminated", "?"), ("truncated", "?")]
        planes = planes_per_image(args, spaces) if spaces.pixels else 2  # a final and a first vector
        self.nbytes = utils.require_replay_fits(args, np.dtype(fields).itemsize + planes * spaces.plane_bytes)
        self.frames = Frames(spaces, self.num_envs, int(self.rows * planes))
        self.steps = np.zeros((self.rows, self.num_envs), fields)
        self.added = np.zeros(1, np.int64)  # steps per env so far
        self.oldest = np.zeros(self.num_envs, np.int64)  # the first step that each env still has whole

    def arrays(self) -> dict[str, np.ndarray]:
        """All its state, for --save-replay to write, or to fill in."""
        own = {"steps": self.steps, "added": self.added, "oldest": self.oldest}
        return own | {"planes": self.frames.planes, "written": self.frames.written}

    def cut(self) -> None:
        """Ends each env's episode as a time limit would: envs restart on a resume."""
        self.steps["truncated"][(self.added - 1) % self.rows] = True

    def add(self, rollout: Rollout) -> None:
        for env in range(self.num_envs):
            for t, step in enumerate(map(Rollout._make, zip(*(x[:, env] for x in rollout))), self.added[0]):
                before = self.steps[(t - 1) % self.rows, env]
                first = t == 0 or before["terminated"] or before["truncated"]
                obs = self.frames.add(env, step.obs) if first else before["next_obs"]
                next_obs = self.frames.add(env, step.next_obs)
                row = obs, next_obs, step.action, step.reward, step.terminated, step.truncated
                self.steps[t % self.rows, env] = row
        self.added += len(rollout.reward)
        self.oldest[:] = np.maximum(self.oldest, self.added - self.rows)
        kept, envs = self.frames.written - len(self.frames.planes), np.arange(self.num_envs)
        while (lost := self.steps["obs"][self.oldest % self.rows, envs] < kept).any():
            self.oldest += lost

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Batch:
        env = rng.integers(self.num_envs, size=shape)
        times = rng.integers(self.oldest[env], self.added[0])[..., None] + np.arange(self.args.n_step)
        steps = self.steps[times % self.rows, env[..., None]]
        cut = steps["truncated"] | (times >= self.added - 1)  # what follows the newest step is the oldest
        reward, discount, k = n_step_return(steps["reward"], steps["terminated"], cut, self.args.gamma)
        last = np.take_along_axis(steps["next_obs"], k[..., None] - 1, axis=-1)[..., 0]
        obs, next_obs = self.frames.read(env, steps["obs"][..., 0]), self.frames.read(env, last)
        noise = rng.standard_normal((*shape, 2, self.num_actions), np.float32)
        return Batch(obs, steps["action"][..., 0, :].copy(), reward, discount, next_obs, noise)


# ---------------------------------------------------------------------------------------------- Actor


@functools.partial(jax.jit, static_argnums=0)
def act(network: Network, policy: Policy, obs: Any, noise: Any) -> Array:
    """Without noise: the mean action, or the most likely one."""
    features = network.torso.apply(policy.torso, preprocess(obs, policy.obs_moments))
    return network.head.apply(policy.head, features).sample(noise)


def draw_noise(rngs: Sequence[np.random.Generator], steps: int, spaces: utils.Spaces) -> np.ndarray:
    """[steps, envs, A]. Each env has its own stream, so the layout of threads cannot change an action."""
    draws = [rng.gumbel if spaces.discrete else rng.normal for rng in rngs]
    return np.stack([draw(size=(steps, spaces.num_actions)) for draw in draws], axis=1, dtype=np.float32)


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
        self.rngs = [np.random.default_rng(utils.seed_for(args.seed, "act", i, start)) for i in indices]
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
        noise, rows = draw_noise(self.rngs, self.args.num_steps, envs.spaces), []
        for t in range(self.args.num_steps):
            if self.stopping:
                raise InterruptedError
            if self.step + t * self.args.num_envs < self.args.learning_starts:
                action = envs.spaces.random_actions(self.rngs, 1)[0]
            else:
                action = np.asarray(act(self.network, policy, self.obs, noise[t]))
            step = envs.step(action)
            rows.append((self.obs, action, step.final_obs, step.reward, step.terminated, step.truncated))
            self.obs = step.obs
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
    critics: Any
    targets: Any  # of the torso and the critics
    log_alpha: Array
    critic_opt_state: Any
    policy_opt_state: Any


def make_network(args: Args, spaces: utils.Spaces) -> Network:
    sizes = tuple(args.hidden_sizes)
    critics = Critics(spaces.num_actions if spaces.discrete else 1, sizes, args.layer_norm)
    return Network(Torso((), relu=True), PolicyHead(spaces.num_actions, spaces.discrete, sizes), critics)


ADAM = optax.scale_by_adam()  # without its learning rate


@functools.partial(jax.jit, static_argnums=1)
def init_state(args: Args, network: Network, obs: Any, key: Array) -> LearnerState:
    torso_key, head_key, critics_key = jax.random.split(key, 3)
    features, torso = network.torso.init_with_output(torso_key, preprocess(obs, None))
    dist, head = network.head.init_with_output(head_key, features)
    critics = network.critics.init(critics_key, features, dist.candidates(0.0).action)
    no_samples = Moments(jnp.zeros(obs.shape[1:]), jnp.ones(obs.shape[1:]), jnp.zeros(()))
    policy, log_alpha = Policy(torso, head, no_samples if args.norm_obs else None), jnp.log(args.alpha)
    opt_states = ADAM.init((torso, critics)), ADAM.init((head, log_alpha))
    return LearnerState(policy, critics, (torso, critics), log_alpha, *opt_states)


def temperature(args: Args, log_alpha: Array) -> Array:
    return jnp.exp(log_alpha) if args.autotune else args.alpha


def critic_gradient(args: Args, network: Network, state: LearnerState, batch: Batch) -> Any:
    """For the torso and the critics; and beside it, the features of `batch.obs` and the metrics."""
    policy, (target_torso, target_critics) = state.policy, state.targets
    dist = network.head.apply(policy.head, network.torso.apply(policy.torso, batch.next_obs))
    candidates = dist.candidates(batch.noise[:, 1])
    next_features = network.torso.apply(target_torso, batch.next_obs)
    next_q = network.critics.apply(target_critics, next_features, candidates.action)
    next_value = soft_value(next_q, candidates, temperature(args, state.log_alpha))

    def loss(torso: Any, critics: Any) -> tuple[Array, Any]:
        features = network.torso.apply(torso, batch.obs)
        if network.head.discrete:
            taken = jnp.arange(network.head.num_actions)[:, None] == batch.action.T
            q = jnp.where(taken, network.critics.apply(critics, features, None), 0).sum(1)
        else:
            q = network.critics.apply(critics, features, batch.action)[:, 0]
        value, metrics = critic_loss(q, next_value, batch)
        return value, (features, metrics)

    return jax.grad(loss, (0, 1), has_aux=True)(policy.torso, state.critics)


def policy_gradient(args: Args, network: Network, state: LearnerState, features: Array, noise: Array) -> Any:
    """For the policy's head and the temperature; and beside it, the metrics."""
    actions = network.head.num_actions
    target_entropy = args.target_entropy_scale * (math.log(actions) if network.head.discrete else -actions)

    def loss(head: Any, log_alpha: Array) -> tuple[Array, dict[str, Array]]:
        candidates = network.head.apply(head, features).candidates(noise)
        q = network.critics.apply(state.critics, features, candidates.action)
        return policy_loss(q, candidates, temperature(args, log_alpha), target_entropy)

    return jax.grad(loss, (0, 1), has_aux=True)(state.policy.head, state.log_alpha)


def update(
    args: Args, network: Network, anneal: Array, policy_too: bool, state: LearnerState, batch: Batch
) -> tuple[LearnerState, dict[str, Array]]:
    """One gradient step on a batch, of which each device has a share.

    Both gradients are taken at the same parameters, so they can be computed side by side.
    """
    (torso, head, moments), _, _, log_alpha, _, policy_opt_state = state
    batch = batch._replace(obs=preprocess(batch.obs, moments), next_obs=preprocess(batch.next_obs, moments))

    grads, (features, metrics) = critic_gradient(args, network, state, batch)
    direction, critic_opt_state = ADAM.update(lax.pmean(grads, "learner"), state.critic_opt_state)
    torso, critics = optax.tree.add_scale((torso, state.critics), -args.q_lr * anneal, direction)
    tau = args.tau * (critic_opt_state.count % args.target_network_frequency == 0)
    targets = optax.incremental_update((torso, critics), state.targets, tau)

    if policy_too:
        grads, policy_metrics = policy_gradient(args, network, state, features, batch.noise[:, 0])
        direction, policy_opt_state = ADAM.update(lax.pmean(grads, "learner"), policy_opt_state)
        head = optax.tree.add_scale(head, -args.learning_rate * anneal, direction[0])
        log_alpha -= args.q_lr * anneal * direction[1]
        metrics |= policy_metrics
    policy = Policy(torso, head, moments)
    return LearnerState(policy, critics, targets, log_alpha, critic_opt_state, policy_opt_state), metrics


def learn(
    args: Args, network: Network, state: LearnerState, batches: Batch, progress: Array
) -> tuple[LearnerState, dict[str, Array]]:
    """One cycle's updates. `batches` is [groups, policy_frequency, N, ...]; a policy step ends a group."""
    anneal = 1 - progress * args.anneal_lr
    if state.policy.obs_moments is not None:
        sampled = batch_moments(batches.obs.reshape(-1, batches.obs.shape[-1]))
        policy = state.policy._replace(obs_moments=merge_moments(state.policy.obs_moments, sampled))
        state = state._replace(policy=policy)

    def update_group(state: LearnerState, group: Batch) -> tuple[LearnerState, dict[str, Array]]:
        critics_only = functools.partial(update, args, network, anneal, False)
        state, _ = lax.scan(critics_only, state, jax.tree.map(lambda x: x[:-1], group))
        return update(args, network, anneal, True, state, jax.tree.map(lambda x: x[-1], group))

    state, metrics = lax.scan(update_group, state, batches)
    return state, lax.pmean(jax.tree.map(jnp.mean, metrics), "learner") | {
        "losses/policy_norm": optax.tree.norm((state.policy, state.critics)),  # shows the last update's NaN
        "charts/learning_rate": args.learning_rate * anneal,
    }


def share_out(mesh: Mesh, data: Any, spec: Any) -> Any:
    """This process's data, as its part of arrays that span all learner devices."""
    if jax.process_count() == 1:
        return data  # `jit` does it, and sooner
    return jax.make_array_from_process_local_data(NamedSharding(mesh, spec), data)


@functools.partial(jax.jit, static_argnums=(0, 2))
def learn_on_mesh(mesh: Mesh, args: Args, network: Network, *inputs: Any) -> Any:
    """`learn` on every learner device, each with its share of every batch."""
    specs: Any = {"in_specs": (P(), None, P(), P(None, None, "learner"), P()), "out_specs": P()}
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
    if not (groups := updates_due(args, replay, step, args.policy_frequency)):
        return state, {}
    rng = np.random.default_rng(utils.seed_for(args.seed, "replay", args.process_id, step))
    batches = replay.sample(rng, (groups, args.policy_frequency, args.batch_size // args.num_processes))
    batches = share_out(mesh, batches, P(None, None, "learner"))
    return learn_on_mesh(mesh, args, network, state, batches, step / args.total_timesteps)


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
            action = np.asarray(act(network, policy, obs, np.float32(0)))
            obs = obs.copy()  # JAX may still hold the old buffer
            obs[envs.ids] = envs.step(action[envs.ids]).obs
            envs.retire_finished()
    return envs.scores()


class SavedPolicy:
    """Maps one raw observation of the env to one action that the env accepts."""

    def __init__(self, checkpoint: utils.Checkpoint, deterministic: bool = True) -> None:
        args = utils.args_from(Args, checkpoint.meta["args"])
        self.spaces = utils.Spaces(**checkpoint.meta["spaces"])
        self.network = make_network(args, self.spaces)
        shapes = init_state.eval_shape(args, self.network, self.spaces.blank_obs, jax.random.PRNGKey(0))
        self.policy = jax.device_put(checkpoint.restore(shapes).policy)
        self.rng, self.deterministic = np.random.default_rng(args.seed), deterministic

    def __call__(self, obs: Any) -> Any:
        noise = draw_noise([self.rng], 1, self.spaces)[0] * (not self.deterministic)
        output = act(self.network, self.policy, self.spaces.observe(obs), noise)
        action = self.spaces.env_actions(np.asarray(output))[0]
        return int(action) if self.spaces.discrete else action

    def reset(self) -> None:
        """Call at the start of an episode. This policy has no memory to clear."""


def load_policy(run_dir: str | Path, best: bool = False, deterministic: bool = True) -> SavedPolicy:
    """A run's latest or best policy. It takes the mean action, as in evaluation, if `deterministic`."""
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
    utils.require_range(args, "target_network_frequency policy_frequency", 1)
    utils.require_range(args, "hidden_sizes num_actor_threads eval_max_steps patience", 1)
    utils.require_range(args, "learning_starts target_entropy_scale eval_episodes eval_every", 0)
    utils.require_range(args, "checkpoint_every", 0)
    utils.require_range(args, "learning_rate q_lr updates_per_step alpha", 0, strict=True)
    utils.require_range(args, "tau", 0, 1, strict=True)
    utils.require_range(args, "gamma policy_lag" + " target_entropy_scale" * spaces.discrete, 0, 1)
    utils.require_range(args, "seed", 0, 2**31 - 1)
    cure = "give its Box finite bounds, or use sebulba_ppo.py"
    utils.require(spaces.bounded, f"{args.env_id} has unbounded actions, which tanh cannot span; {cure}.")
    utils.require(
        not (args.preset == "fast" and spaces.pixels), "--preset fast is for vectors; leave it out."
    )
    utils.require(not (args.norm_obs and spaces.pixels), "--norm-obs is for vectors; leave it out on pixels.")
    threads = args.num_processes * len(args.actor_device_ids) * args.num_actor_threads
    learners = args.num_processes * len(args.learner_device_ids)
    utils.require_multiple("num_envs", args.num_envs, threads, f"{threads} actor thread(s) share them")
    utils.require_multiple("batch_size", args.batch_size, learners, f"{learners} learner device(s) share it")
    steps = args.num_envs * args.num_steps
    least = max(args.learning_starts, args.batch_size, steps, args.num_envs * args.n_step)
    reason = "it must hold the warm-up (--learning-starts), a batch, a rollout and each env's --n-step"
    utils.require(
        args.buffer_size >= least, f"--buffer-size {args.buffer_size}: {reason}; give {least} or more."
    )
    samples = (steps * args.updates_per_step + args.policy_frequency) * args.batch_size
    size = (spaces.blank_obs.nbytes + 64) * 4 * (samples + steps + args.eval_episodes)
    cure = "lower --num-envs, --num-steps, --batch-size, --updates-per-step or --eval-episodes"
    utils.require_memory(size + 64 * samples * args.n_step, "a cycle's rollout and batches", cure)
    widths = (512 if spaces.pixels else spaces.blank_obs.size, *args.hidden_sizes)
    size = sum(120 * a * b + 48 * b * args.batch_size for a, b in zip(widths, widths[1:]))
    utils.require_memory(size, "training the networks", "lower --hidden-sizes or --batch-size")


def main(args: Args) -> utils.Result:
    args = utils.start_jax(args)
    args = utils.with_saved_flags(args, __file__)
    spaces = utils.resolve_env(args, ATARI)
    if args.preset == "fast":
        args = utils.fill_defaults(args, DEFAULTS, "fast")
    args = utils.fill_defaults(args, DEFAULTS, spaces.kind)
    actor_devices, mesh = lay_out(args, args.batch_size)
    check(args, spaces)
    network = make_network(args, spaces)
    state = init_state(args, network, spaces.blank_obs, jax.random.PRNGKey(args.seed))

    if args.evaluate:
        checkpoint = utils.load_checkpoint(args.evaluate, __file__, args.best)
        policy, step = checkpoint.restore(state).policy, checkpoint.meta["step"]
        return utils.report(args, step, evaluate(args, network, policy, Path(args.evaluate), step))

    replay = Replay(args, spaces)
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
