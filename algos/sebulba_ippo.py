"""Multi-agent PPO on the Sebulba architecture: `sebulba_ppo.py` with an agent axis, and one shared network.

IPPO: de Witt et al. 2020, arxiv.org/abs/2011.09533
MAPPO, with --centralized-critic: Yu et al. 2021, arxiv.org/abs/2103.01955
Sebulba: Hessel et al. 2021, arxiv.org/abs/2104.06272

    actor threads --- rollout k ----------> learner, data-parallel
    own envs each <-- policy k+1-lag ------ over the learner devices

    python algos/sebulba_ippo.py --env-id Foraging-8x8-2p-1f-v3
    python algos/sebulba_ippo.py --env-id rware-tiny-2ag-v2 --centralized-critic
    python algos/sebulba_ippo.py --env-id my_module:parallel_env
    python algos/sebulba_ippo.py --resume runs/NAME
"""

import contextlib
import functools
import math
import os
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
from jax.sharding import AxisType, Mesh, NamedSharding

if TYPE_CHECKING or not __package__:
    import utils
    from extras import teams
    from utils import AUTO, Array, Metrics
else:  # installed, as a module of cleanpod
    from . import utils
    from .extras import teams
    from .utils import AUTO, Array, Metrics


@utils.pytree
@dataclass
class Args(utils.RunArgs):
    env_id: str = "Foraging-8x8-2p-1f-v3"  # of lbforaging or rware, module:Name-v0 or module:parallel_env
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # options for the env
    seed: int = 1  # of the network, the envs and all noise
    total_timesteps: int = AUTO  # env steps over all envs (not per agent), rounded up to a whole cycle
    preset: Literal["textbook", "gpu"] = "textbook"  # gpu: defaults that are large enough to keep one busy

    num_envs: int = AUTO  # over all actor threads
    num_steps: int = AUTO  # per env in a rollout
    update_epochs: int = AUTO  # passes over each rollout
    num_minibatches: int = AUTO  # updates in each pass
    learning_rate: float = AUTO  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    gamma: float = 0.99  # discount
    gae_lambda: float = 0.95  # 0 trusts the critic, 1 the rewards
    clip_coef: float = AUTO  # how far the probability ratio may move from 1
    target_kl: float | None = None  # take no step on a minibatch whose approx_kl is above this
    clip_vloss: bool = True  # clip the value's change by the same amount
    ent_coef: float = AUTO  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # longer gradients are scaled down to this
    norm_adv: bool = True  # standardise the advantages of each minibatch
    norm_obs: bool = AUTO  # standardise observations by their running moments
    norm_reward: bool = AUTO  # divide rewards by the running deviation of the discounted return
    team_reward: bool = True  # each agent learns from the sum of all rewards, instead of its own
    centralized_critic: bool = False  # MAPPO: the critic also sees the env's state(), or all observations
    hidden_sizes: tuple[int, ...] = (64, 64)  # of the policy and of the critic
    relu: bool = True  # in those, instead of tanh

    policy_lag: int = AUTO  # 0: actors and learner take turns; 1: they overlap, on a policy one cycle old
    num_actor_threads: int = AUTO  # per actor device; by default as many as the cores allow
    worker_processes: bool = True  # if there are several threads, each steps its envs in a process of its own
    actor_device_ids: tuple[int, ...] = AUTO  # by default the CPU, or a quarter of the accelerators
    learner_device_ids: tuple[int, ...] = AUTO  # by default all; on a CPU, ids above 0 make more
    action_mask: bool = True  # take only actions that the env's masks allow, if it has any
    obs_layout: Literal["auto", "vector", "chw", "hwc", "format-1"] = "auto"  # how to read a 2-D or 3-D Box
    frame_stack: int = 1  # the network sees this many of the latest observations
    eval_env_kwargs: dict[str, Any] = field(default_factory=dict)  # options that differ in evaluation


DEFAULTS = {  # a preset's column wins over that of the env's kind, unless it says AUTO
    "kind":             ("discrete", "continuous", "pixels",  "gpu"),
    "total_timesteps":  (1_000_000,  1_000_000,    1_000_000, 20_000_000),
    "num_envs":         (128,        32,           8,         128),
    "num_steps":        (32,         128,          128,       128),
    "update_epochs":    (4,          10,           4,         4),
    "num_minibatches":  (4,          8,            4,         AUTO),
    "learning_rate":    (1e-3,       3e-4,         2.5e-4,    AUTO),
    "clip_coef":        (0.2,        0.2,          0.1,       AUTO),
    "ent_coef":         (0.01,       0.0,          0.01,      AUTO),
    "norm_obs":         (True,       True,         False,     AUTO),
    "norm_reward":      (True,       True,         True,      AUTO),
    "policy_lag":       (0,          0,            0,         1),
    "checkpoint_every": (200_000,    200_000,      200_000,   1_000_000),
    "eval_every":       (200_000,    200_000,      200_000,   1_000_000),
}  # fmt: skip


# ------------------------------------------------------------------------------------------- Networks


class Categorical(NamedTuple):
    logits: Array  # [B, A], or [B, K, A] for K choices at once; an action is an index for each, [B, K]

    def sample(self, gumbel_noise: Array) -> Array:
        noisy = lax.collapse(self.logits, 1) + gumbel_noise
        return noisy.reshape(len(noisy), -1, self.logits.shape[-1]).argmax(-1)

    def log_prob(self, action: Array) -> Array:
        chosen = lax.collapse(action[..., None] == jnp.arange(self.logits.shape[-1]), 1)
        return jnp.where(chosen, lax.collapse(jax.nn.log_softmax(self.logits), 1), 0).sum(-1)

    def entropy(self) -> Array:
        log_probs = lax.collapse(jax.nn.log_softmax(self.logits), 1)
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


class ActorCritic(nn.Module):
    num_actions: int
    discrete: bool
    own_size: int  # the part of an observation that the policy sees; the rest is for the critic
    hidden_sizes: tuple[int, ...]
    relu: bool
    packing: Any = None  # of images, or of actions with several choices

    @nn.compact
    def __call__(self, x: Array, mask: Array) -> tuple[Categorical | Gaussian, Array]:
        """The action distribution and the value [B] of prepared observations, one agent a row."""
        own, shared = self.packing.split(x) if self.packing else (x[:, : self.own_size], x)
        features = Encoder(self.hidden_sizes, self.relu)(own)
        head = nn.Dense(self.num_actions, kernel_init=orthogonal(0.01), name="policy")(features)
        features = Encoder(self.hidden_sizes, self.relu)(shared)
        value = nn.Dense(1, kernel_init=orthogonal(1.0), name="value")(features)[:, 0]
        if self.discrete:
            logits, choices = jnp.where(mask, head, -1e9), getattr(self.packing, "choices", 0)
            return Categorical(logits.reshape(len(x), choices, -1) if choices else logits), value
        return Gaussian(head, self.param("log_std", nn.initializers.zeros, (self.num_actions,))), value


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
    """[T, B, N, ...]: T steps of N agents in each of B envs."""

    obs: Array  # raw
    mask: Array  # the actions that the agent may take: none, if it is not in the episode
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

    obs: Array  # prepared
    mask: Array
    action: Array
    log_prob: Array
    value: Array
    advantage: Array
    target: Array


def merge_axes(x: Array) -> Array:
    """[B, N, ...] -> [B * N, ...]"""
    return x.reshape(-1, *x.shape[2:])


def present_mean(x: Array, mask: Array) -> Array:
    """Over the rows whose agent is in its episode. Its mean over the learner devices covers them all."""
    present = mask.any(-1)
    share = jnp.maximum(lax.pmean(present.mean(), "learner"), 1e-9)
    return jnp.where(present, x.T, 0).mean(-1) / share


def batch_moments(x: Array, mask: Array) -> Moments:
    """Over the first axis, and over all learner devices."""
    mean = lax.pmean(present_mean(x, mask), "learner")
    var = lax.pmean(present_mean((x - mean) ** 2, mask), "learner")
    return Moments(mean, var, lax.psum(jnp.float32(mask.any(-1).sum()), "learner"))


def merge_moments(a: Moments, b: Moments) -> Moments:
    """The moments of both sets of samples together (Chan et al. 1979)."""
    share, shift = b.total / (a.total + b.total), b.mean - a.mean
    var = (1 - share) * a.var + share * b.var + share * (1 - share) * shift**2
    return Moments(a.mean + share * shift, var, a.total + b.total)


def standardise(x: Array, moments: Moments) -> Array:
    return (x - moments.mean) * lax.rsqrt(moments.var + 1e-8)


def prepare(obs: Array, moments: Moments | None) -> Array:
    return obs if moments is None else jnp.clip(standardise(obs, moments), -10, 10)


def gae(rollout: Rollout, gamma: float, gae_lambda: float) -> Array:
    """A_t = delta_t + gamma lambda A_t+1, with delta_t = r_t + gamma V(s_t+1) - V(s_t). [T, B]

    A termination has no future value; a time limit has. Either one ends the sum.
    """
    delta = rollout.reward + gamma * jnp.where(rollout.terminated, 0, rollout.next_value) - rollout.value
    decay = jnp.where(rollout.terminated | rollout.truncated, 0, gamma * gae_lambda)

    def step_back(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, decay = now
        return (advantage := delta + decay * later), advantage

    return lax.scan(step_back, jnp.zeros_like(delta[0]), (delta, decay), reverse=True)[1]


def ppo_loss(dist: Categorical | Gaussian, value: Array, batch: Batch, args: Args) -> tuple[Array, Metrics]:
    """-min(ratio A, clip(ratio) A) + vf_coef (V - target)^2 / 2 - ent_coef H, and what to log of it."""
    mean = functools.partial(present_mean, mask=batch.mask)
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


class Acted(NamedTuple):
    value: Array
    log_prob: Array
    action: Array


def unpack(packed: Array, xp: Any = np) -> Acted:
    packed = xp.asarray(packed)
    return Acted(packed[..., 0], packed[..., 1], packed[..., 2:])


@functools.partial(jax.jit, static_argnums=0)
def act(network: ActorCritic, policy: Policy, obs: Any, mask: Any, noise: Any) -> Array:
    """[B, N, 2 + A]: `Acted`, packed side by side, as each array that is fetched costs time."""
    dist, value = network.apply(policy.params, prepare(merge_axes(obs), policy.obs_moments), merge_axes(mask))
    action = dist.sample(merge_axes(noise))
    return jnp.column_stack([jnp.asarray(value), dist.log_prob(action), action]).reshape(*obs.shape[:2], -1)


def draw_noise(rngs: Sequence[np.random.Generator], steps: int, spaces: teams.Spaces) -> np.ndarray:
    """[steps, envs, N, A]. Each env has its own stream, so the layout of threads cannot change an action."""
    draws = [rng.gumbel if spaces.discrete else rng.normal for rng in rngs]
    return np.stack(
        [draw(size=(steps, *spaces.blank_mask.shape[1:])) for draw in draws], axis=1, dtype=np.float32
    )


class Delivery(NamedTuple):
    rollout: Rollout
    obs_moments: Moments | None  # that it was collected under
    episodes: list[dict[str, float]]
    waited: float  # seconds, for the policy


class Actor(threading.Thread):
    """Turns each policy that it is sent into one rollout in its own envs."""

    def __init__(self, args: Args, network: ActorCritic, device: Any, indices: Any, start: int) -> None:
        super().__init__(daemon=True)  # an env that hangs must not keep the process alive
        self.args, self.network, self.device = args, network, device
        self.seeds = [utils.seed_for(args.seed, "train", i, start) for i in indices]
        self.rngs = [np.random.default_rng(utils.seed_for(args.seed, "act", i, start)) for i in indices]
        self.policies, self.deliveries = queue.SimpleQueue[Any](), queue.SimpleQueue[Delivery]()
        self.stopping = False
        self.error: BaseException | None = None

    def send(self, policy: Policy) -> None:
        # Moved by the caller: JAX can fail when several threads move the same sharded array at once.
        self.policies.put(jax.device_put(jax.tree.map(lambda x: x.addressable_data(0), policy), self.device))

    def run(self) -> None:
        try:
            with contextlib.closing(teams.open_envs(self.args, self.seeds)) as envs:
                (self.obs, self.mask), self.carried_return = envs.reset(), 0.0
                idle_since = time.perf_counter()
                while (policy := self.policies.get()) is not None:
                    waited = time.perf_counter() - idle_since
                    rollout = self.collect(envs, policy)
                    episodes, envs.episodes = envs.episodes, []
                    moments = jax.device_get(policy.obs_moments)
                    self.deliveries.put(Delivery(rollout, moments, episodes, waited))
                    idle_since = time.perf_counter()
        except BaseException as error:
            self.error = error

    def collect(self, envs: teams.Envs, policy: Policy) -> Rollout:
        noise = draw_noise(self.rngs, self.args.num_steps, envs.spaces)
        bound_act, rows = functools.partial(act, self.network, policy), []
        for t in range(self.args.num_steps):
            if self.stopping:
                raise InterruptedError
            obs = jax.device_put(self.obs, self.device) if envs.spaces.kind == "pixels" else self.obs
            acted = unpack(bound_act(obs, self.mask, noise[t]))
            step = envs.step(acted.action)
            outcome = step.reward, step.terminated, step.truncated
            rows.append((step.final_obs, obs, self.mask, *acted, *outcome))
            self.obs, self.mask = step.obs, step.mask
        final_obs, obs, *columns = zip(*rows)
        obs = jnp.stack(obs) if envs.spaces.kind == "pixels" else np.array(obs)
        mask, value, log_prob, action, reward, terminated, truncated = map(np.array, columns)

        next_value = np.vstack([value[1:], unpack(bound_act(self.obs, self.mask, noise[0])).value[None]])
        for t in np.flatnonzero(truncated.any(axis=(1, 2))).tolist():
            final_value = unpack(bound_act(final_obs[t], self.mask, noise[0])).value
            np.copyto(next_value[t], final_value, where=truncated[t])

        if self.args.team_reward:
            reward = reward.sum(-1, keepdims=True).repeat(reward.shape[-1], -1)
        so_far = reward.copy()
        for t, decay in enumerate(np.where(terminated | truncated, 0, self.args.gamma)):
            so_far[t] += self.carried_return
            self.carried_return = decay * so_far[t]
        return Rollout(obs, mask, action, log_prob, value, next_value, reward, terminated, truncated, so_far)


@contextlib.contextmanager
def start_actors(args: Args, network: ActorCritic, devices: list[Any], start: int) -> Iterator[list[Actor]]:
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
    opt_state: Any
    return_moments: Moments | None
    key: Array


def build_network(args: Args, spaces: teams.Spaces) -> ActorCritic:
    torso = spaces.own_size, tuple(args.hidden_sizes), args.relu
    return ActorCritic(spaces.num_actions, spaces.discrete, *torso, spaces.packing)


def make_optimizer(args: Args) -> optax.GradientTransformation:
    """Adam without its learning rate, on one flat vector: a few large operations beat many small ones."""
    clip = optax.clip_by_global_norm(args.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=1e-5)))


@functools.partial(jax.jit, static_argnums=1)
def init_state(args: Args, network: ActorCritic, obs: Any, key: Array) -> LearnerState:
    def no_samples(shape: tuple[int, ...]) -> Moments:
        return Moments(jnp.zeros(shape), jnp.ones(shape), jnp.zeros(()))

    network_key, key = jax.random.split(key)
    params = network.init(network_key, obs[0], True)
    policy = Policy(params, no_samples(obs.shape[2:]) if args.norm_obs else None)
    return_moments = no_samples(()) if args.norm_reward else None
    return LearnerState(policy, make_optimizer(args).init(params), return_moments, key)


def shuffle(key: Array, args: Args) -> Array:
    """Which of this device's steps, env by env, go into each update: [updates, minibatch / devices].

    Groups of envs are shuffled apart and give equal shares to each minibatch. No group spans two
    devices, so no step has to move, and the minibatches are the same on any number of devices.
    """
    count = args.num_envs * args.num_steps
    groups = math.gcd(args.num_envs, count // args.num_minibatches)
    keys = jax.random.split(key, (groups, args.update_epochs))
    keys = keys.reshape(lax.axis_size("learner"), -1, *keys.shape[1:])[lax.axis_index("learner")]
    order = jax.vmap(jax.vmap(lambda k: jax.random.permutation(k, count // groups)))(keys)
    order += jnp.arange(len(keys))[:, None, None] * (count // groups)
    updates = args.update_epochs * args.num_minibatches
    return order.reshape(len(keys), updates, -1).swapaxes(0, 1).reshape(updates, -1)


def update(
    args: Args, network: ActorCritic, state: LearnerState, batch: Batch, learning_rate: Array
) -> tuple[LearnerState, Metrics]:
    """One gradient step on a minibatch, of which each device has a share."""

    def loss(params: Any) -> tuple[Array, Metrics]:
        dist, value = network.apply(params, batch.obs, batch.mask)
        return ppo_loss(dist, value, batch, args)

    if args.norm_adv:
        moments = batch_moments(batch.advantage, batch.mask)
        batch = batch._replace(advantage=standardise(batch.advantage, moments))
    grads, metrics = lax.pmean(jax.grad(loss, has_aux=True)(state.policy.params), "learner")
    direction, opt_state = make_optimizer(args).update(grads, state.opt_state)
    step_size = jnp.where(metrics["losses/approx_kl"] > (args.target_kl or math.inf), 0, learning_rate)
    params = optax.tree.add_scale(state.policy.params, -step_size, direction)
    return state._replace(policy=state.policy._replace(params=params), opt_state=opt_state), metrics


def learn_from_rollout(
    args: Args, network: Any, state: LearnerState, rollout: Rollout, actor_moments: Any, progress: Array
) -> tuple[LearnerState, Metrics]:
    """One cycle's updates, on one device's envs. Observations are standardised as the actors saw them."""

    def flatten(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])

    def moments_of(x: Array) -> Moments:
        return batch_moments(merge_axes(merge_axes(x)), merge_axes(merge_axes(rollout.mask)))

    if state.policy.obs_moments is not None:
        obs_moments = merge_moments(state.policy.obs_moments, moments_of(rollout.obs))
        state = state._replace(policy=state.policy._replace(obs_moments=obs_moments))
    if state.return_moments is not None:
        moments = merge_moments(state.return_moments, moments_of(rollout.return_so_far))
        rollout = rollout._replace(reward=jnp.clip(rollout.reward * lax.rsqrt(moments.var + 1e-8), -10, 10))
        state = state._replace(return_moments=moments)

    advantage = gae(rollout, args.gamma, args.gae_lambda)
    target = advantage + rollout.value
    steps = Batch(
        rollout.obs, rollout.mask, rollout.action, rollout.log_prob, rollout.value, advantage, target
    )
    steps = jax.tree.map(flatten, steps)
    steps = steps._replace(obs=prepare(steps.obs, actor_moments))
    learning_rate = args.learning_rate * (1 - progress) if args.anneal_lr else args.learning_rate

    def update_on(state: LearnerState, rows: Array) -> tuple[LearnerState, Metrics]:
        return update(args, network, state, jax.tree.map(lambda x: merge_axes(x[rows]), steps), learning_rate)

    key, shuffle_key = jax.random.split(state.key)
    state, metrics = lax.scan(update_on, state._replace(key=key), shuffle(shuffle_key, args))
    unexplained = moments_of(advantage).var / (moments_of(target).var + 1e-8)
    return state, jax.tree.map(jnp.mean, metrics) | {
        "losses/explained_variance": 1 - unexplained,
        "losses/policy_norm": optax.tree.norm(state.policy.params),
        "charts/learning_rate": learning_rate,
    }


@functools.partial(jax.jit, static_argnums=(0, 2))
def learn_on_mesh(mesh: Mesh, args: Args, network: ActorCritic, *inputs: Any) -> Any:
    """`learn_from_rollout` on every learner device, each with its share of the rollout's envs."""
    specs: Any = {"in_specs": (P(), None, P(), P(None, "learner"), P(), P()), "out_specs": P()}
    return jax.shard_map(learn_from_rollout, mesh=mesh, check_vma=False, **specs)(args, network, *inputs)


def train(args: Args, network: ActorCritic, mesh: Mesh, actors: list[Actor], run: utils.LiveRun) -> None:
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
        rollout = deliveries[0].rollout
        if len(actors) > 1 or list(mesh.devices) != [actors[0].device]:  # or it is whole, and in its place
            parts = jax.device_put([d.rollout for d in deliveries], mesh.local_devices[0])
            rollout = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), *parts)  # of this process's envs
            rollout = jax.make_array_from_process_local_data(NamedSharding(mesh, P(None, "learner")), rollout)
        actor_moments, progress = deliveries[0].obs_moments, run.step / args.total_timesteps
        state, metrics = learn_on_mesh(mesh, args, network, state, rollout, actor_moments, progress)
        run.end_cycle(state, cycle_steps, metrics | waits, [e for d in deliveries for e in d.episodes])


# ----------------------------------------------------------------------------------------- Evaluation


def evaluate(args: Args, network: Any, policy: Policy, folder: Path, step: int, run: Any = None) -> Metrics:
    """One whole episode in each of some new envs: taking the first to end would favour short ones."""
    device, scores = jax.local_devices()[args.actor_device_ids[0]], Metrics()
    policy = jax.device_put(jax.device_get(policy), device)
    for episodes, envs in utils.evaluation_envs(args, folder, step, scores, teams.open_envs):
        rngs = [np.random.default_rng(utils.seed_for(args.seed, "eval act", i)) for i in episodes]
        obs, mask = envs.reset()
        for _ in range(args.eval_max_steps):
            if not len(envs.ids) or (run and run.signal):
                break
            noise = draw_noise(rngs, 1, envs.spaces)[0] * (0 if args.deterministic else 1)
            action = unpack(act(network, policy, obs, mask, noise)).action
            obs, mask = obs.copy(), mask.copy()  # JAX may still hold the old buffers
            obs[envs.ids], mask[envs.ids], *_ = envs.step(action[envs.ids])
            envs.retire_finished()
    return scores


class SavedPolicy:
    """Maps the agents' raw observations, a tuple or a dict, to their actions in the same form."""

    def __init__(self, checkpoint: Any, deterministic: bool = False) -> None:
        args, self.spaces = checkpoint.args(Args), teams.Spaces(**checkpoint.meta["spaces"])
        self.network = build_network(args, self.spaces)
        shapes = init_state.eval_shape(args, self.network, self.spaces.blank_obs, jax.random.PRNGKey(0))
        self.policy = jax.device_put(checkpoint.restore(shapes).policy)
        self.rng, self.deterministic = np.random.default_rng(args.seed), deterministic

    def __call__(self, obs: Any, info: dict[Any, Any] | None = None, mask: Any = None) -> Any:
        """Pass the env's `info` too if that is where it puts action masks, or its `action_masks()`."""
        (obs, mask), spaces = self.spaces.remember(obs, info, mask), self.spaces
        noise = draw_noise([self.rng] * len(obs), 1, spaces)[0]
        packed = act(self.network, self.policy, obs, mask, 0 * noise if self.deterministic else noise)
        return spaces.env_action(unpack(packed, spaces.xp).action)

    def reset(self, envs: Any = None) -> None:
        """Call at the start of an episode, to clear stacked frames: of a whole batch, or of these rows."""
        self.spaces.forget(envs)


def load_policy(run_dir: str | Path, best: bool = False, deterministic: bool = False) -> SavedPolicy:
    """A run's latest or best policy. It samples, as in evaluation, unless `deterministic`."""
    return SavedPolicy(utils.extra("saved").load_checkpoint(run_dir, __file__, best), deterministic)


# ----------------------------------------------------------------------------------------------- Main


def threads_for(num_envs: int, devices: int) -> int:
    """The most threads per device that have a core and at least 8 envs each, and share the envs evenly."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    fitting = [n for n in range(2, min(cores, num_envs // 8) // devices + 1) if num_envs % (n * devices) == 0]
    return max(fitting, default=1)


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
    spaces = teams.resolve_env(args)
    args = utils.fill_defaults(args, DEFAULTS, spaces.kind)
    minibatch = args.num_envs * args.num_steps // args.num_minibatches
    actor_devices, mesh = lay_out(args, math.gcd(args.num_envs, minibatch))
    if args.num_actor_threads is AUTO:
        args.num_actor_threads = threads_for(args.num_envs // args.num_processes, len(actor_devices))
    network = build_network(args, spaces)
    inputs = args, network, spaces.blank_obs, jax.random.PRNGKey(args.seed)
    utils.optional("limits.check", args, spaces, init_state.eval_shape(*inputs), minibatch)
    state = init_state(*inputs)

    if args.evaluate:
        saved = utils.extra("saved")
        state, step = saved.to_evaluate(args, __file__, state)
        return saved.report(args, step, evaluate(args, network, state.policy, Path(args.evaluate), step))

    with utils.open_run(args, __file__, state, spaces) as run:
        with start_actors(args, network, actor_devices, run.step) as actors:
            train(args, network, mesh, actors, run)
    return utils.Result(run.dir, run.step, [score for _, score in run.evaluations])


if __name__ == "__main__":
    utils.cli(main, Args, DEFAULTS)
