"""PPO on the Sebulba architecture: actor threads step host envs, learner devices train.

PPO: Schulman et al. 2017, arxiv.org/abs/1707.06347
Sebulba: Hessel et al. 2021, arxiv.org/abs/2104.06272

    actor threads --- rollout k ----------> learner, data-parallel
    own envs each <-- policy k+1-lag ------ over the learner devices

    python algos/sebulba_ppo.py --env-id Breakout-v5
    python algos/sebulba_ppo.py --env-id HalfCheetah-v5 --seed 2
    python algos/sebulba_ppo.py --env-id my_module:make_env
    python algos/sebulba_ppo.py --resume runs/NAME
"""

import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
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
    update_epochs: int = AUTO  # passes over each rollout
    num_minibatches: int = AUTO  # updates in each pass
    learning_rate: float = AUTO  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    gamma: float = 0.99  # discount
    gae_lambda: float = 0.95  # 0 trusts the critic, 1 the rewards
    clip_coef: float = AUTO  # how far the probability ratio may move from 1
    clip_vloss: bool = True  # clip the value's change by the same amount
    ent_coef: float = AUTO  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # longer gradients are scaled down to this
    norm_adv: bool = True  # standardise the advantages of each minibatch
    norm_obs: bool = AUTO  # standardise vector observations by their running moments
    norm_reward: bool = AUTO  # divide rewards by the running deviation of the discounted return
    shared_torso: bool = AUTO  # one torso for policy and value
    hidden_sizes: tuple[int, ...] = (64, 64)  # of the torso on vectors
    relu: bool = False  # in that torso, instead of tanh

    policy_lag: int = AUTO  # 0: actors and learner take turns; 1: they overlap, on a policy one cycle old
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
DEFAULTS: utils.Defaults = {
    "kind":             ("pixels",   "discrete", "continuous"),
    "total_timesteps":  (10_000_000, 500_000,    1_000_000),
    "num_envs":         (8,          4,          8),
    "num_steps":        (128,        128,        256),
    "update_epochs":    (4,          4,          10),
    "num_minibatches":  (4,          4,          32),
    "learning_rate":    (2.5e-4,     1e-3,       3e-4),
    "clip_coef":        (0.1,        0.2,        0.2),
    "ent_coef":         (0.01,       0.01,       0.0),
    "norm_obs":         (False,      True,       True),
    "norm_reward":      (False,      True,       True),
    "shared_torso":     (True,       False,      False),
    "policy_lag":       (1,          0,          0),
    "checkpoint_every": (100_000,    100_000,    100_000),
    "eval_every":       (1_000_000,  125_000,    200_000),
}
# fmt: on
ATARI = {"episodic_life": True, "reward_clip": True, "repeat_action_probability": 0.0}  # --env-kwargs wins


# ------------------------------------------------------------------------------------------- Networks


class Categorical(NamedTuple):
    logits: Array  # [B, A]; an action is an index, [B, 1]

    def sample(self, gumbel_noise: Array) -> Array:
        return jnp.argmax(self.logits + gumbel_noise, axis=-1, keepdims=True)

    def log_prob(self, action: Array) -> Array:
        chosen = action == jnp.arange(self.logits.shape[-1])
        return jnp.where(chosen, jax.nn.log_softmax(self.logits), 0).sum(-1)

    def entropy(self) -> Array:
        log_probs = jax.nn.log_softmax(self.logits)
        return -(jnp.exp(log_probs) * log_probs).sum(-1)


class Gaussian(NamedTuple):
    mean: Array  # [B, A]
    log_std: Array  # [A]

    def sample(self, normal_noise: Array) -> Array:
        return self.mean + jnp.exp(self.log_std) * normal_noise

    def log_prob(self, action: Array) -> Array:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return -(z**2 / 2 + self.log_std + math.log(2 * math.pi) / 2).sum(-1)

    def entropy(self) -> Array:
        return (self.log_std + math.log(2 * math.pi * math.e) / 2).sum(-1)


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


class Network(nn.Module):
    num_actions: int
    discrete: bool
    shared_torso: bool
    hidden_sizes: tuple[int, ...]
    relu: bool

    @nn.compact
    def __call__(self, x: Array) -> tuple[Categorical | Gaussian, Array]:
        """The action distribution and the value [B] of preprocessed observations."""
        features = Torso(self.hidden_sizes, self.relu)(x)
        head = Dense(self.num_actions, gain=0.01, name="policy")(features).T
        features = features if self.shared_torso else Torso(self.hidden_sizes, self.relu)(x)
        (value,) = Dense(1, gain=1.0, name="value")(features)
        if self.discrete:
            return Categorical(head), value
        return Gaussian(head, self.param("log_std", nn.initializers.zeros, (self.num_actions,))), value


class Dense(nn.Module):
    """[in, B] -> [out, B]. With the batch last, a CPU's fast kernels also fit the kernel's gradient."""

    features: int
    gain: float = math.sqrt(2)

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.orthogonal(self.gain), (self.features, len(x)))
        return matmul(kernel, x) + self.param("bias", nn.initializers.zeros, (self.features, 1))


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

    params: Any
    obs_moments: Moments | None


class Rollout(NamedTuple):
    """[T, B, ...]: T steps in each of B envs."""

    obs: Array  # raw
    action: Array
    log_prob: Array  # under the policy that acted
    value: Array
    next_value: Array  # of what the action led to, even at a time limit; meaningless after a termination
    reward: Array
    terminated: Array
    truncated: Array
    return_so_far: Array  # discounted, for scaling rewards


class Batch(NamedTuple):
    """[N, ...]: steps to learn from."""

    obs: Array  # preprocessed
    action: Array
    log_prob: Array
    value: Array
    advantage: Array
    target: Array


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


def gae(rollout: Rollout, gamma: float, gae_lambda: float) -> Array:
    """A_t = delta_t + gamma lambda A_t+1, with delta_t = r_t + gamma V(s_t+1) - V(s_t). [T, B]

    A termination has no future value; a time limit has. Either one ends the sum.
    """
    delta = rollout.reward + gamma * jnp.where(rollout.terminated, 0, rollout.next_value) - rollout.value
    decay = jnp.where(rollout.terminated | rollout.truncated, 0, gamma * gae_lambda)

    def step_back(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = now[0] + now[1] * later
        return advantage, advantage

    return lax.scan(step_back, jnp.zeros_like(delta[0]), (delta, decay), reverse=True)[1]


def ppo_loss(
    dist: Categorical | Gaussian, value: Array, batch: Batch, args: Args
) -> tuple[Array, dict[str, Array]]:
    """-min(ratio A, clip(ratio) A) + vf_coef (V - target)^2 / 2 - ent_coef H, and what to log of it."""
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


@functools.partial(jax.jit, static_argnums=0)
def act(network: Network, policy: Policy, obs: Any, noise: Any) -> Array:
    """[B, 2 + A]: value, log-probability and action side by side, as each array fetched costs time."""
    dist, value = network.apply(policy.params, preprocess(obs, policy.obs_moments))
    action = dist.sample(noise)
    return jnp.column_stack([jnp.asarray(value), dist.log_prob(action), action])


def bind(network: Network, policy: Policy) -> Callable[[Any, Any], Array]:
    """`act` for one policy. A call costs microseconds per array passed, so small arrays go as one."""
    if optax.tree.size(policy) > 100_000:
        return functools.partial(act, network, policy)
    flat, unravel = ravel_pytree(policy)
    return functools.partial(act_on_flat(network, unravel), flat)


@functools.lru_cache(maxsize=8)
def act_on_flat(network: Network, unravel: Callable[[Array], Policy]) -> Callable[..., Array]:
    return jax.jit(lambda flat, obs, noise: act(network, unravel(flat), obs, noise))


def draw_noise(rngs: Sequence[np.random.Generator], steps: int, spaces: utils.Spaces) -> np.ndarray:
    """[steps, envs, A]. Each env has its own stream, so the layout of threads cannot change an action."""
    draws = [rng.gumbel if spaces.discrete else rng.normal for rng in rngs]
    return np.stack([draw(size=(steps, spaces.num_actions)) for draw in draws], axis=1, dtype=np.float32)


def own_copy(tree: Any) -> Any:
    """Of arrays that every learner device holds, in this process or another."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)


class Delivery(NamedTuple):
    rollout: Rollout
    obs_moments: Moments | None  # that it was collected under
    episodes: list[dict[str, float]]
    waited: float  # seconds, for the policy


class Actor(threading.Thread):
    """Turns each policy that it is sent into one rollout in its own envs."""

    def __init__(self, args: Args, network: Network, device: Any, indices: range, start: int) -> None:
        super().__init__(daemon=True)  # an env that hangs must not keep the process alive
        self.args, self.network, self.device = args, network, device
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
                self.obs, self.carried_return = envs.reset(), np.zeros(len(self.seeds))
                idle_since = time.perf_counter()
                while (policy := self.policies.get()) is not None:
                    waited = time.perf_counter() - idle_since
                    rollout = self.collect(envs, policy)
                    episodes, envs.episodes = envs.episodes, []
                    self.deliveries.put(
                        Delivery(rollout, jax.device_get(policy.obs_moments), episodes, waited)
                    )
                    idle_since = time.perf_counter()
        except BaseException as error:
            self.error = error

    def collect(self, envs: utils.Envs, policy: Policy) -> Rollout:
        noise = draw_noise(self.rngs, self.args.num_steps, envs.spaces)
        bound_act, rows = bind(self.network, policy), []
        for t in range(self.args.num_steps):
            if self.stopping:
                raise InterruptedError
            output = np.asarray(bound_act(self.obs, noise[t]))
            step = envs.step(output[:, 2:])
            rows.append((step.final_obs, self.obs, output, step.reward, step.terminated, step.truncated))
            self.obs = step.obs
        final_obs, *columns = zip(*rows)
        obs, output, reward, terminated, truncated = map(np.array, columns)
        value, log_prob, action = output[..., 0], output[..., 1], output[..., 2:]

        def value_of(obs: np.ndarray) -> np.ndarray:
            return np.asarray(bound_act(obs, noise[0]))[:, 0]

        next_value = np.vstack([value[1:], value_of(self.obs)])
        for t in np.flatnonzero(truncated.any(axis=1)).tolist():
            next_value[t] = np.where(truncated[t], value_of(final_obs[t]), next_value[t])

        so_far = reward.copy()
        for t, decay in enumerate(np.where(terminated | truncated, 0, self.args.gamma)):
            so_far[t] += self.carried_return
            self.carried_return = decay * so_far[t]
        return Rollout(obs, action, log_prob, value, next_value, reward, terminated, truncated, so_far)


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
    opt_state: Any
    return_moments: Moments | None
    key: Array


def make_network(args: Args, spaces: utils.Spaces) -> Network:
    torso = args.shared_torso, tuple(args.hidden_sizes), args.relu
    return Network(spaces.num_actions, spaces.discrete, *torso)


def make_optimizer(args: Args) -> optax.GradientTransformation:
    """Adam without its learning rate, on one flat vector: a few large operations beat many small ones."""
    clip = optax.clip_by_global_norm(args.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=1e-5)))


@functools.partial(jax.jit, static_argnums=1)
def init_state(args: Args, network: Network, obs: Any, key: Array) -> LearnerState:
    def no_samples(shape: tuple[int, ...]) -> Moments:
        return Moments(jnp.zeros(shape), jnp.ones(shape), jnp.zeros(()))

    network_key, key = jax.random.split(key)
    params = network.init(network_key, preprocess(obs, None))
    policy = Policy(params, no_samples(obs.shape[1:]) if args.norm_obs else None)
    return_moments = no_samples(()) if args.norm_reward else None
    return LearnerState(policy, make_optimizer(args).init(params), return_moments, key)


def shuffle(key: Array, args: Args) -> Array:
    """Which of this device's steps, env by env, go into each update: [updates, minibatch / devices].

    Groups of envs are shuffled apart and give equal shares to each minibatch. No group spans two
    devices, so no step has to move, and the minibatches are the same on any number of devices.
    """
    steps = args.num_envs * args.num_steps
    groups = math.gcd(args.num_envs, steps // args.num_minibatches)
    keys = jax.random.split(key, (groups, args.update_epochs))
    keys = keys.reshape(lax.axis_size("learner"), -1, *keys.shape[1:])[lax.axis_index("learner")]
    order = jax.vmap(jax.vmap(lambda k: jax.random.permutation(k, steps // groups)))(keys)
    order += jnp.arange(len(keys))[:, None, None] * (steps // groups)
    updates = args.update_epochs * args.num_minibatches
    return order.reshape(len(keys), updates, -1).swapaxes(0, 1).reshape(updates, -1)


def update(
    args: Args, network: Network, state: LearnerState, batch: Batch, learning_rate: Array
) -> tuple[LearnerState, dict[str, Array]]:
    """One gradient step on a minibatch, of which each device has a share."""

    def loss(params: Any) -> tuple[Array, dict[str, Array]]:
        dist, value = network.apply(params, batch.obs)
        return ppo_loss(dist, value, batch, args)

    if args.norm_adv:
        batch = batch._replace(advantage=standardise(batch.advantage, batch_moments(batch.advantage)))
    grads, metrics = lax.pmean(jax.grad(loss, has_aux=True)(state.policy.params), "learner")
    direction, opt_state = make_optimizer(args).update(grads, state.opt_state)
    params = optax.tree.add_scale(state.policy.params, -learning_rate, direction)
    return state._replace(policy=state.policy._replace(params=params), opt_state=opt_state), metrics


def learn(
    args: Args,
    network: Network,
    state: LearnerState,
    rollout: Rollout,
    seen: Moments | None,
    progress: Array,
) -> tuple[LearnerState, dict[str, Array]]:
    """One cycle's updates, on one device's envs. `seen` are the moments that the actors normalised by."""

    def flatten(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])

    if state.policy.obs_moments is not None:
        obs_moments = merge_moments(state.policy.obs_moments, batch_moments(flatten(rollout.obs)))
        state = state._replace(policy=state.policy._replace(obs_moments=obs_moments))
    if state.return_moments is not None:
        moments = merge_moments(state.return_moments, batch_moments(flatten(rollout.return_so_far)))
        rollout = rollout._replace(reward=jnp.clip(rollout.reward * lax.rsqrt(moments.var + 1e-8), -10, 10))
        state = state._replace(return_moments=moments)

    advantage = gae(rollout, args.gamma, args.gae_lambda)
    target = advantage + rollout.value
    steps = Batch(rollout.obs, rollout.action, rollout.log_prob, rollout.value, advantage, target)
    steps = jax.tree.map(flatten, steps)
    steps = steps._replace(obs=preprocess(steps.obs, seen))
    learning_rate = args.learning_rate * (1 - progress * args.anneal_lr)

    def update_on(state: LearnerState, rows: Array) -> tuple[LearnerState, dict[str, Array]]:
        return update(args, network, state, jax.tree.map(lambda x: x[rows], steps), learning_rate)

    key, shuffle_key = jax.random.split(state.key)
    state, metrics = lax.scan(update_on, state._replace(key=key), shuffle(shuffle_key, args))
    unexplained = batch_moments(steps.advantage).var / (batch_moments(steps.target).var + 1e-8)
    return state, jax.tree.map(jnp.mean, metrics) | {
        "losses/explained_variance": 1 - unexplained,
        "losses/policy_norm": optax.tree.norm(state.policy),  # shows a NaN that the last update made
        "charts/learning_rate": learning_rate,
    }


def share_out(mesh: Mesh, data: Any, spec: Any) -> Any:
    """This process's data, as its part of arrays that span all learner devices."""
    if jax.process_count() == 1:
        return data  # `jit` does it, and sooner
    return jax.make_array_from_process_local_data(NamedSharding(mesh, spec), data)


@functools.partial(jax.jit, static_argnums=(0, 2))
def learn_on_mesh(mesh: Mesh, args: Args, network: Network, *inputs: Any) -> Any:
    """`learn` on every learner device, each with its share of the rollout's envs."""
    specs: Any = {"in_specs": (P(), None, P(), P(None, "learner"), P(), P()), "out_specs": P()}
    return jax.shard_map(learn, mesh=mesh, check_vma=False, **specs)(args, network, *inputs)


def train(args: Args, network: Network, mesh: Mesh, actors: list[Actor], run: utils.Run) -> None:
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
            rollout = share_out(mesh, rollout, P(None, "learner"))
            seen, progress = deliveries[0].obs_moments, run.step / args.total_timesteps
            new_state, metrics = learn_on_mesh(mesh, args, network, state, rollout, seen, progress)
            run.log_cycle(cycle_steps, metrics | waits, [e for d in deliveries for e in d.episodes])
            state = new_state  # only now: `log_cycle` raises on NaN
    finally:
        run.save(state)


def bottleneck(args: Args, run: utils.Run) -> str:
    """One line on which side limited the run, and what to try."""
    actors_waited = np.median(run.waits["time/actor_wait"])
    learner_waited = np.median(run.waits["time/learner_wait"])
    if actors_waited > learner_waited:
        side, cures = "the learner", ["more --learner-device-ids", "fewer --update-epochs"]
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
    rngs = [np.random.default_rng(utils.seed_for(args.seed, "eval act", i)) for i in episodes]
    envs = utils.Envs(args, [utils.seed_for(args.seed, "eval", i) for i in episodes], args.capture_video)
    video = utils.Video(folder / f"videos/step_{step:012d}.mp4", envs.fps)
    policy = jax.device_put(policy, jax.local_devices()[args.actor_device_ids[0]])
    with contextlib.closing(envs), contextlib.closing(video):
        obs = envs.reset()
        for t in range(args.eval_max_steps):
            if not len(envs.ids) or (run and run.own_signal):
                break
            if args.capture_video and envs.ids[0] == 0:
                video.add(envs.render())
            if t % 100 == 0:
                noise = draw_noise(rngs, 100, envs.spaces)
            action = np.asarray(act(network, policy, obs, noise[t % 100]))[:, 2:]
            obs = obs.copy()  # JAX may still hold the old buffer
            obs[envs.ids] = envs.step(action[envs.ids]).obs
            envs.retire_finished()
    return envs.scores()


class SavedPolicy:
    """Maps one raw observation of the env to one action that the env accepts."""

    def __init__(self, checkpoint: utils.Checkpoint, deterministic: bool = False) -> None:
        args = utils.args_from(Args, checkpoint.meta["args"])
        self.spaces = utils.Spaces(**checkpoint.meta["spaces"])
        self.network = make_network(args, self.spaces)
        shapes = init_state.eval_shape(args, self.network, self.spaces.blank_obs, jax.random.PRNGKey(0))
        self.policy = jax.device_put(checkpoint.restore(shapes).policy)
        self.rng, self.deterministic = np.random.default_rng(args.seed), deterministic

    def __call__(self, obs: Any) -> Any:
        noise = draw_noise([self.rng], 1, self.spaces)[0] * (not self.deterministic)
        output = act(self.network, self.policy, self.spaces.observe(obs), noise)
        action = self.spaces.env_actions(np.asarray(output)[:, 2:])[0]
        return int(action) if self.spaces.discrete else action

    def reset(self) -> None:
        """Call at the start of an episode. This policy has no memory to clear."""


def load_policy(run_dir: str | Path, best: bool = False, deterministic: bool = False) -> SavedPolicy:
    """A run's latest or best policy. It samples, as in evaluation, unless `deterministic`."""
    return SavedPolicy(utils.load_checkpoint(run_dir, __file__, best), deterministic)


# -------------------------------------------------------------------- Products that are fast on a CPU


@jax.custom_vjp
def matmul(kernel: Array, x: Array) -> Array:
    # A wide input lies batch first in memory, and a CPU does better to transpose the narrow result.
    return (x.T @ kernel.T).T if len(x) > 4 * len(kernel) > 32 else kernel @ x


def matmul_gradient(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    kernel, x = inputs
    # Transposed in memory: folded into the product, the transpose would halve its speed on a CPU.
    transposed = lax.optimization_barrier(kernel.T.ravel()).reshape(kernel.T.shape)
    return dy @ x.T, transposed @ dy


matmul.defvjp(lambda kernel, x: (matmul(kernel, x), (kernel, x)), matmul_gradient)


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
    utils.require_range(args, "total_timesteps num_envs num_steps update_epochs num_minibatches", 1)
    utils.require_range(args, "hidden_sizes num_actor_threads eval_max_steps patience", 1)
    utils.require_range(args, "ent_coef vf_coef eval_episodes eval_every checkpoint_every", 0)
    utils.require_range(args, "learning_rate clip_coef max_grad_norm", 0, strict=True)
    utils.require_range(args, "gamma gae_lambda policy_lag", 0, 1)
    utils.require_range(args, "seed", 0, 2**31 - 1)
    utils.require(not (args.norm_obs and spaces.pixels), "--norm-obs is for vectors; leave it out on pixels.")
    threads = args.num_processes * len(args.actor_device_ids) * args.num_actor_threads
    learners = args.num_processes * len(args.learner_device_ids)
    reason = f"{threads} actor thread(s) and {learners} learner device(s) share them"
    utils.require_multiple("num_envs", args.num_envs, math.lcm(threads, learners), reason)
    shares, steps = args.num_minibatches * learners, args.num_envs * args.num_steps
    reason = f"for {args.num_envs} envs to fill {args.num_minibatches} minibatches on {learners} device(s)"
    utils.require_multiple("num_steps", args.num_steps, shares // math.gcd(shares, args.num_envs), reason)
    utils.require(
        steps > args.num_minibatches or not args.norm_adv,
        "a minibatch of one step has no spread of advantages; lower --num-minibatches, or use --no-norm-adv.",
    )
    own_steps = steps // args.num_processes
    size = (spaces.blank_obs.nbytes + 64) * (4 + args.policy_lag) * max(own_steps, args.eval_episodes)
    utils.require_memory(size, "a rollout and its copies", "lower --num-envs, --num-steps or --eval-episodes")
    widths = (spaces.blank_obs.size, *args.hidden_sizes)
    size = sum(40 * a * b + 8 * b * steps // args.num_minibatches for a, b in zip(widths, widths[1:]))
    utils.require_memory(size * (not spaces.pixels), "training the network", "lower --hidden-sizes")


def main(args: Args) -> utils.Result:
    args = utils.start_jax(args)
    args = utils.with_saved_flags(args, __file__)
    spaces = utils.resolve_env(args, ATARI)
    args = utils.fill_defaults(args, DEFAULTS, spaces.kind)
    minibatch = args.num_envs * args.num_steps // (args.num_minibatches or 1)
    actor_devices, mesh = lay_out(args, math.gcd(args.num_envs, minibatch))
    check(args, spaces)
    network = make_network(args, spaces)
    state = init_state(args, network, spaces.blank_obs, jax.random.PRNGKey(args.seed))

    if args.evaluate:
        checkpoint = utils.load_checkpoint(args.evaluate, __file__, args.best)
        policy, step = checkpoint.restore(state).policy, checkpoint.meta["step"]
        return utils.report(args, step, evaluate(args, network, policy, Path(args.evaluate), step))

    with utils.Run(args, __file__, state, spaces) as run:
        print(f"{args.env_id} ({args.env_backend}, {spaces.kind})")
        print(f"actors: {args.num_envs} envs, {args.num_actor_threads} thread(s) on each of {actor_devices}")
        print(f"learner: {mesh.devices.tolist()}, policy lag {args.policy_lag}", flush=True)
        with start_actors(args, network, actor_devices, run.step) as actors:
            train(args, network, mesh, actors, run)
    if run.step > run.first_step:
        print(bottleneck(args, run))
    return run.result


if __name__ == "__main__":
    utils.cli(main, Args, DEFAULTS)
