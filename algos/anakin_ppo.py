"""PPO on the Anakin architecture: envs written in JAX and the learner in one compiled program.

PPO: Schulman et al. 2017, arxiv.org/abs/1707.06347
Anakin: Hessel et al. 2021, arxiv.org/abs/2104.06272

    host: log, evaluate, save <--> each device: vmap over seeds (loop over cycles (rollout, updates))
                                   on its share of the seeds and envs, with gradients averaged

    python algos/anakin_ppo.py --env-id CartPole-v1 --num-seeds 16
    python algos/anakin_ppo.py --env-id Breakout-MinAtar
    python algos/anakin_ppo.py --env-id my_module:MyEnv
    python algos/anakin_ppo.py --resume runs/NAME
"""

import contextlib
import functools
import inspect
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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
    env_id: str = "CartPole-v1"  # a gymnax id, or module:ClassName
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # for the env's constructor or its EnvParams
    seed: int = 1  # of the network, the envs and all noise
    num_seeds: int = 1  # independent agents, with the seeds --seed, --seed + 1 and so on
    total_timesteps: int = AUTO  # env steps over all envs of one seed, rounded up to a whole cycle

    num_envs: int = AUTO  # per seed, over all devices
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
    relu: bool = AUTO  # in that torso, instead of tanh

    learner_device_ids: tuple[int, ...] | None = None  # by default as many as can share the seeds evenly
    chunk_cycles: int = AUTO  # cycles between visits to the host, which logs and answers signals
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
    eval_seed: int | None = None  # with --evaluate: play this seed alone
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
    "kind":             ("pixels",   "grid",     "discrete", "continuous"),
    "total_timesteps":  (10_000_000, 10_000_000, 500_000,    1_000_000),
    "num_envs":         (8,          64,         4,          32),
    "num_steps":        (128,        128,        128,        128),
    "update_epochs":    (4,          4,          4,          10),
    "num_minibatches":  (4,          8,          4,          8),
    "learning_rate":    (2.5e-4,     5e-3,       1e-3,       2e-3),
    "clip_coef":        (0.1,        0.2,        0.2,        0.2),
    "ent_coef":         (0.01,       0.01,       0.01,       0.0),
    "norm_obs":         (False,      False,      True,       True),
    "norm_reward":      (False,      True,       True,       True),
    "shared_torso":     (True,       False,      False,      False),
    "relu":             (False,      True,       False,      False),
    "checkpoint_every": (100_000,    1_000_000,  100_000,    100_000),
    "eval_every":       (1_000_000,  1_000_000,  125_000,    200_000),
}
# fmt: on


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


class Env:
    """One gymnax env, with observations and actions as the network has them."""

    def __init__(self, cls: Any, kwargs: dict[str, Any], registered: str = "") -> None:
        import gymnax  # late: a saved policy loads without it
        from gymnax.environments import environment, spaces

        own = {key: value for key, value in kwargs.items() if key in inspect.signature(cls).parameters}
        self.env = env = gymnax.make(registered, **own)[0] if registered else cls(**own)
        self.params = env.default_params.replace(**{key: kwargs[key] for key in kwargs.keys() - own})
        both = env.observation_space(self.params), env.action_space(self.params)
        self.spaces = utils.Spaces.of(*map(spaces.gymnax_space_to_gym_space, both))
        self.stock_step = type(env).step is environment.Environment.step

    def observe(self, raw: Any) -> Array:
        return self.spaces.observe(raw, xp=jnp)[0]

    def reset(self, key: Array) -> tuple[Array, Any]:
        raw, state = self.env.reset(key, self.params)
        return self.observe(raw), state

    def step(self, key: Array, state: Any, action: Array, first: tuple[Array, Any]) -> tuple[Any, ...]:
        """The next state, a `Step` and the numbers in `info`. An ended episode is followed by `first`."""
        action = self.spaces.env_actions(action[None], jnp)[0]
        if self.stock_step:  # which we skip, as it draws a reset at every step
            raw, state, reward, terminated, info = self.env.step_env(key, state, action, self.params)
            truncated, final_obs = self.env.is_truncated(state, self.params), self.observe(raw)
            obs, state = choose(jnp.logical_or(terminated, truncated), first, (final_obs, state))
        else:
            raw, state, reward, terminated, truncated, info = self.env.step(key, state, action, self.params)
            obs, final_obs = self.observe(raw), self.observe(info["final_observation"])
        numbers = {
            f"env/{name}": jnp.float32(value)
            for name, value in info.items()
            if isinstance(value, jax.Array | int | float) and jnp.ndim(value) == 0
            if name not in ("discount", "terminated", "truncated", "final_observation")
        }
        outcome = jnp.float32(reward).reshape(()), jnp.bool(terminated), jnp.bool(truncated)
        return state, utils.Step(obs, final_obs, *outcome), numbers

    def render(self, state: Any, obs: np.ndarray) -> np.ndarray:
        """An RGB picture: the env's own, Gymnasium's for classic control, or else of a grid's channels."""
        from gymnax.visualize import vis_gym
        from matplotlib import pyplot

        if hasattr(self.env, "render"):
            if not isinstance(picture := self.env.render(state, self.params), tuple):
                return np.asarray(picture)
            picture[0].canvas.draw()  # gymnax's envs give a figure and its axes
            pyplot.close(picture[0])
            return np.asarray(picture[0].canvas.buffer_rgba())[..., :3]
        if self.env.name in vis_gym.SUPPORTED_GYM_ENVS:
            return vis_gym.render_gym_frame(self.env.name, state, self.params)
        utils.require(self.env.name.endswith("MinAtar"), "it has no render(state, params)")
        grid = obs.reshape(self.spaces.parts[0]["shape"])
        colours = pyplot.get_cmap("tab10")(grid.argmax(-1), bytes=True)[..., :3] * grid.any(-1, keepdims=True)
        return colours.repeat(32, 0).repeat(32, 1)


class ActorState(NamedTuple):
    """Of one env."""

    key: Array
    env_state: Any
    obs: Array
    sums: Array  # of this episode so far: discounted return, return and length


def draw_noise(key: Array, shape: tuple[int, ...], spaces: utils.Spaces) -> Array:
    return (jax.random.gumbel if spaces.discrete else jax.random.normal)(key, (*shape, spaces.num_actions))


def act(network: Network, policy: Policy, obs: Array, noise: Array) -> tuple[Array, Array]:
    """The action for one raw observation, and its log-probability."""
    dist, _ = network.apply(policy.params, preprocess(obs[None], policy.obs_moments))
    action = dist.sample(noise)
    return action[0], dist.log_prob(action)[0]


def values(
    network: Network, policy: Policy, obs: Array, final_obs: Array, truncated: Array
) -> tuple[Array, Array]:
    """Of one env's observations and of what followed each, [T] twice.

    What follows is the next observation, but for the last step and at a time limit. (After a termination
    the value is not used.) So only those few final observations go through the network.
    """

    def value_of(obs: Array) -> Array:
        return network.apply(policy.params, preprocess(obs, policy.obs_moments))[1]

    def fill_in(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        next_value, missing = carry
        t = missing.argmax()
        return next_value.at[t].set(value_of(final_obs[t, None])[0]), missing.at[t].set(False)

    value = value_of(obs)
    start = jnp.roll(value, -1), truncated.at[-1].set(True)
    return value, lax.while_loop(lambda carry: carry[1].any(), fill_in, start)[0]


def choose(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def collect(
    args: Args, env: Env, network: Network, policy: Policy, actor: ActorState
) -> tuple[ActorState, Rollout, dict[str, Array]]:
    """One env's rollout [T, ...], and sums over the episodes that ended in it.

    The loop holds only what must wait for the step before. Random numbers and first states are drawn
    ahead of it, and values computed after it, each in one batch.
    """

    def advance(actor: ActorState, drawn: tuple[Any, ...]) -> tuple[ActorState, tuple[Any, ...]]:
        step_key, noise, first = drawn
        action, log_prob = act(network, policy, actor.obs, noise)
        env_state, step, info = env.step(step_key, actor.env_state, action, first)
        sums = actor.sums * jnp.array([args.gamma, 1, 1]) + jnp.array([step.reward, step.reward, 1])
        kept = jnp.where(step.terminated | step.truncated, 0, sums)
        # One array, since each costs a write at every step.
        small = jnp.hstack([step.reward, step.terminated, step.truncated, sums, log_prob, action])
        return ActorState(actor.key, env_state, step.obs, kept), (actor.obs, step.final_obs, small, info)

    key, step_key, noise_key, reset_key = jax.random.split(actor.key, 4)
    noise = draw_noise(noise_key, (args.num_steps,), env.spaces)
    firsts = jax.vmap(env.reset)(jax.random.split(reset_key, args.num_steps))
    drawn = jax.random.split(step_key, args.num_steps), noise, firsts
    actor, (obs, final_obs, small, info) = lax.scan(advance, actor._replace(key=key), drawn)
    (reward, terminated, truncated, so_far, returns, lengths, log_prob), action = small.T[:7], small[:, 7:]
    terminated, truncated = terminated > 0, truncated > 0

    value, next_value = values(network, policy, obs, final_obs, truncated)
    rollout = Rollout(obs, action, log_prob, value, next_value, reward, terminated, truncated, so_far)
    episodes = info | {"charts/episodic_return": returns, "charts/episodic_length": lengths, "episodes": 1.0}
    return actor, rollout, {tag: jnp.where(terminated | truncated, x, 0).sum() for tag, x in episodes.items()}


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


class Agents(NamedTuple):
    """All that a run is, with the seeds as the first axis."""

    learner: LearnerState
    actors: ActorState  # [seeds, envs, ...]
    diverged: Array


LAYOUT = Agents._make([P("seed"), P("seed", "learner"), P("seed")])  # over the mesh's two axes


def resting_place(mesh: Mesh) -> Any:
    """Of `Agents` between chunks. In a job each process gets all of it, so that process 0 can save alone."""
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec if jax.process_count() == 1 else P()), LAYOUT)


@functools.partial(jax.jit, static_argnums=1)
def init_agents(args: Args, env: Env, seeds: Array) -> Agents:
    def init_actor(key: Array) -> ActorState:
        key, reset_key = jax.random.split(key)
        obs, state = env.reset(reset_key)
        action = jnp.zeros(1, int) if env.spaces.discrete else jnp.zeros(env.spaces.num_actions)
        # A reset may give the integer 0 for what a step makes a float.
        stepped = jax.eval_shape(env.step, key, state, action, (obs, state))[0]
        state = jax.tree.map(lambda x, y: jnp.array(x, jnp.result_type(x, y)), state, stepped)
        return ActorState(key, state, obs, jnp.zeros(3))

    def init_agent(seed: Array) -> Agents:
        key, env_key = jax.random.split(jax.random.PRNGKey(seed))
        learner = init_state(args, make_network(args, env.spaces), env.spaces.blank_obs, key)
        actors = jax.vmap(init_actor)(jax.random.split(env_key, args.num_envs))
        return Agents(learner, actors, jnp.bool(False))

    return lax.map(init_agent, seeds)  # not vmap: batched QR factorisations can deadlock a CPU's threads


def cycle(
    args: Args, env: Env, agent: Agents, index: Array
) -> tuple[Agents, dict[str, Array], dict[str, Array]]:
    """One seed's rollout and updates. A seed that meets a NaN stays as it was before."""
    network, policy = make_network(args, env.spaces), agent.learner.policy
    collect_all = jax.vmap(functools.partial(collect, args, env, network, policy), out_axes=(0, 1, 0))
    actors, rollout, episodes = collect_all(agent.actors)
    progress = jnp.float32(index) * args.num_envs * args.num_steps / args.total_timesteps
    learner, metrics = learn(args, network, agent.learner, rollout, policy.obs_moments, progress)
    diverged = agent.diverged | ~jnp.isfinite(jnp.stack(list(metrics.values()))).all()
    learner, actors = choose(diverged, (agent.learner, agent.actors), (learner, actors))
    agent = Agents(learner, actors, diverged)
    return agent, metrics, lax.psum(jax.tree.map(jnp.sum, episodes), "learner")


@functools.partial(jax.jit, static_argnums=(1, 2))
def run_chunk(args: Args, env: Env, mesh: Mesh, agents: Agents, first: int, count: int) -> tuple[Any, ...]:
    """`count` cycles from the cycle `first` on, with each seed's sums of their metrics and episodes."""

    def on_device(args: Args, agents: Agents, first: int, count: int) -> tuple[Any, ...]:
        all_seeds = jax.jit(jax.vmap(functools.partial(cycle, args, env), in_axes=(0, None)))

        def body(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            agents, *logs = all_seeds(carry[0], index)
            return agents, optax.tree.add(carry[1], logs)

        _, *logs = all_seeds.eval_shape(agents, first)
        return lax.fori_loop(first, first + count, body, (agents, optax.tree.zeros_like(logs)))

    specs: Any = {"in_specs": (P(), LAYOUT, P(), P()), "out_specs": (LAYOUT, P("seed")), "check_vma": False}
    agents, logs = jax.shard_map(on_device, mesh=mesh, **specs)(args, agents, first, count)
    return lax.with_sharding_constraint((agents, logs), (resting_place(mesh), NamedSharding(mesh, P())))


def seeds_of(args: Args) -> np.ndarray:
    return args.seed + np.arange(args.num_seeds)


def over_seeds(args: Args, values: dict[str, np.ndarray], chosen: np.ndarray) -> dict[str, float]:
    """Each tag's mean over the chosen seeds that have a value; for returns also the spread and each one."""
    row = {}
    for tag, column in values.items():
        if (known := chosen & ~np.isnan(column)).any():
            row[tag] = column[known].mean()
            if tag.endswith("return") and args.num_seeds > 1:
                row[f"{tag}_std"] = column[known].std()
                row |= {f"seed{seed}/{tag}": x for seed, x in zip(seeds_of(args)[known], column[known])}
    return row


def summarise(args: Args, agents: Agents, logs: Any, cycles: int) -> dict[str, float]:
    """One row of the log, from a chunk's sums."""
    (metrics, episodes), diverged = jax.device_get((logs, agents.diverged))
    if diverged.all():
        return {"losses/policy_norm": math.nan}  # which ends the run
    count = episodes.pop("episodes")
    means = {tag: total / cycles for tag, total in metrics.items()}
    means |= {tag: total / np.where(count, count, np.nan) for tag, total in episodes.items()}
    return over_seeds(args, means, ~diverged)


def train(args: Args, env: Env, mesh: Mesh, run: utils.Run) -> None:
    cycle_steps = args.num_envs * args.num_steps
    periods = [n for n in (args.chunk_cycles * cycle_steps, args.checkpoint_every, args.eval_every) if n]
    agents = jax.device_put(run.state, resting_place(mesh))
    try:
        while True:
            if run.evaluation_due:
                run.log_evaluation(evaluate(args, env, agents, run.dir, run.step) if run.leads else {})
            if run.checkpoint_due:
                run.save(agents)
            if run.finished or run.signal:
                return
            next_visit = min(args.total_timesteps, *((run.step // n + 1) * n for n in periods))
            cycles = math.ceil((next_visit - run.step) / cycle_steps)
            new_agents, logs = run_chunk(args, env, mesh, agents, run.step // cycle_steps, cycles)
            run.log_cycle(cycles * cycle_steps, summarise(args, new_agents, logs, cycles))
            for seed in seeds_of(args)[np.greater(new_agents.diverged, agents.diverged)]:
                run.say(f"seed {seed} diverged by step {run.step:,}; the others go on without it")
            agents = new_agents  # only now: `log_cycle` raises on NaN
    finally:
        run.save(agents)


# ----------------------------------------------------------------------------------------- Evaluation


@functools.partial(jax.jit, static_argnums=1)
def play_step(args: Args, env: Env, policy: Policy, key: Array, state: Any, obs: Array) -> tuple[Any, ...]:
    key, step_key, noise_key = jax.random.split(key, 3)
    action, _ = act(make_network(args, env.spaces), policy, obs, draw_noise(noise_key, (), env.spaces))
    state, step, _ = env.step(step_key, state, action, (obs, state))
    return (key, state, step.obs), step.reward, step.terminated | step.truncated


def start_episode(env: Env, seed: Any, episode: Any) -> tuple[Array, Any, Array]:
    root = jax.random.fold_in(jax.random.PRNGKey(seed), 2**31)  # apart from all keys of training
    key, reset_key = jax.random.split(jax.random.fold_in(root, episode))
    return key, *env.reset(reset_key)[::-1]


@functools.partial(jax.jit, static_argnums=1)
def play(args: Args, env: Env, policies: Policy, seeds: Array) -> tuple[Array, Array, Array]:
    """[seeds, episodes]: the return and length of one whole episode per env, and whether it ended."""

    def one_episode(policy: Policy, seed: Array, episode: Array) -> tuple[Array, Array, Array]:
        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            now, reward, ended = play_step(args, env, policy, *carry[0])
            return now, carry[1] + reward, carry[2] + 1, ended

        start = start_episode(env, seed, episode), 0.0, 0, False
        return lax.while_loop(lambda carry: ~carry[3] & (carry[2] < args.eval_max_steps), step, start)[1:]

    episodes = jnp.arange(args.eval_episodes)
    return jax.vmap(jax.vmap(one_episode, (None, None, 0)), (0, 0, None))(policies, seeds, episodes)


def evaluate(args: Args, env: Env, agents: Agents, folder: Path, step: int) -> dict[str, float]:
    seeds, chosen = seeds_of(args), choose_seeds(args, agents, args.eval_seed)
    policies = jax.device_get(agents.learner.policy)
    returns, lengths, ended = jax.device_get(play(args, env, policies, seeds))
    if args.capture_video:
        policy = jax.tree.map(lambda x: x[chosen.argmax()], policies)
        now = start_episode(env, seeds[chosen][0], 0)
        with contextlib.closing(utils.Video(folder / f"videos/step_{step:012d}.mp4", 30)) as video:
            for _ in range(lengths[chosen][0, 0]):
                video.add(env.render(*jax.device_get(now[1:])))
                now = play_step(args, env, policy, *now)[0]
    scores = {"eval/return": returns.mean(1, np.float64), "eval/length": lengths.mean(1)}
    row = over_seeds(args, scores, chosen) | {"eval/cut_off": (~ended[chosen]).sum()}
    return {"eval/return": math.nan} | row


def choose_seeds(args: Args, agents: Agents, seed: int | None) -> np.ndarray:
    """A mask: the given seed, or else all that have not diverged."""
    seeds = seeds_of(args)
    cure = f"give one from {seeds[0]} to {seeds[-1]}"
    utils.require(seed in (None, *seeds), f"the run has no seed {seed}; {cure}.")
    return ~np.asarray(agents.diverged) if seed is None else seeds == seed


class SavedPolicy:
    """Maps one raw observation of the env to one action that the env accepts."""

    def __init__(
        self, checkpoint: utils.Checkpoint, deterministic: bool = False, seed: int | None = None
    ) -> None:
        args = utils.args_from(Args, checkpoint.meta["args"])
        self.spaces = utils.Spaces(**checkpoint.meta["spaces"])
        network = make_network(args, self.spaces)
        init = jax.vmap(functools.partial(init_state, args, network, self.spaces.blank_obs))
        learner = jax.eval_shape(init, np.zeros((args.num_seeds, 2), np.uint32))
        arrays = {name: x for name, x in checkpoint.arrays.items() if not name.startswith("actors/")}
        shapes = Agents._make([learner, None, np.zeros(args.num_seeds)])
        agents = checkpoint._replace(arrays=arrays).restore(shapes)
        row = choose_seeds(args, agents, seed).argmax()
        self.policy = jax.device_put(jax.tree.map(lambda x: x[row], agents.learner.policy))
        self.act = jax.jit(functools.partial(act, network))
        self.rng, self.deterministic = np.random.default_rng(args.seed), deterministic

    def __call__(self, obs: Any) -> Any:
        draw = self.rng.gumbel if self.spaces.discrete else self.rng.normal
        noise = draw(size=self.spaces.num_actions) * (not self.deterministic)
        action, _ = self.act(self.policy, self.spaces.observe(obs)[0], noise)
        action = self.spaces.env_actions(np.asarray(action)[None])[0]
        return int(action) if self.spaces.discrete else action

    def reset(self) -> None:
        """Call at the start of an episode. This policy has no memory to clear."""


def load_policy(
    run_dir: str | Path, best: bool = False, deterministic: bool = False, seed: int | None = None
) -> SavedPolicy:
    """A run's latest or best policy, by default of its first seed. It samples unless `deterministic`."""
    return SavedPolicy(utils.load_checkpoint(run_dir, __file__, best), deterministic, seed)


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


def make_mesh(args: Args) -> Mesh:
    """Devices share out the seeds first, which needs no communication, and then each seed's envs."""

    def even_share(limit: int) -> int:
        return max(n for n in range(1, limit + 1) if args.num_seeds % n == 0)

    if args.learner_device_ids is None:
        if (cores := even_share(min(os.cpu_count() or 1, 16))) > 1:  # one device keeps just one core busy
            with contextlib.suppress(RuntimeError):  # too late once JAX has run, as in a sweep
                jax.config.update("jax_num_cpu_devices", cores)
        args.learner_device_ids = tuple(range(even_share(jax.local_device_count())))
    devices = find_devices(args.learner_device_ids).ravel()
    grid = np.reshape(devices, (math.gcd(args.num_seeds, len(devices)), -1))
    return Mesh(grid, ("seed", "learner"), axis_types=(AxisType.Auto, AxisType.Auto))


def find_env(env_id: str) -> tuple[Any, str]:
    """Its class, and its id in gymnax's registry if it has one."""
    with utils.deferred("seaborn"):  # a second of start-up, for the colours of one env
        import gymnax

    module, _, name = env_id.rpartition(":")
    user = utils.import_user_module(module) if module else None  # which may also register an id
    if name in gymnax.registered_envs:
        return type(gymnax.make(name)[0]), name
    if hasattr(cls := getattr(user, name, None), "step_env"):
        return cls, ""
    host_env = cls or utils.is_host_env(name)
    utils.require(not host_env, f"{env_id} is not a gymnax env; train envs on the host with sebulba_ppo.py.")
    raise utils.unknown_env(name, [*gymnax.registered_envs, *(dir(user) if user else [])])


@functools.lru_cache(maxsize=8)  # `jit` knows an env by its identity
def make_env(cls: Any, registered: str, kwargs_json: str) -> Env:
    try:
        return Env(cls, json.loads(kwargs_json), registered)
    except (TypeError, NotImplementedError) as error:
        raise utils.UsageError(f"cannot make {cls.__name__}: {error}. Check --env-kwargs.") from None


def check(args: Args, env: Env, learners: int) -> None:
    spaces = env.spaces
    utils.require_range(args, "total_timesteps num_envs num_steps update_epochs num_minibatches", 1)
    utils.require_range(args, "hidden_sizes num_seeds chunk_cycles eval_max_steps patience", 1)
    utils.require_range(args, "ent_coef vf_coef eval_episodes eval_every checkpoint_every", 0)
    utils.require_range(args, "learning_rate clip_coef max_grad_norm", 0, strict=True)
    utils.require_range(args, "gamma gae_lambda", 0, 1)
    utils.require_range(args, "seed", 0, 2**31 - args.num_seeds)
    utils.require(not (args.norm_obs and spaces.pixels), "--norm-obs is for vectors; leave it out on pixels.")
    utils.require(args.evaluate or args.eval_seed is None, "--eval-seed needs a run; add --evaluate DIR.")
    utils.require_multiple("num_envs", args.num_envs, learners, f"{learners} device(s) share them")
    shares, steps = args.num_minibatches * learners, args.num_envs * args.num_steps
    reason = f"for {args.num_envs} envs to fill {args.num_minibatches} minibatches on {learners} device(s)"
    utils.require_multiple("num_steps", args.num_steps, shares // math.gcd(shares, args.num_envs), reason)
    utils.require(
        steps > args.num_minibatches or not args.norm_adv,
        "a minibatch of one step has no spread of advantages; lower --num-minibatches, or use --no-norm-adv.",
    )
    env_size = sum(x.size for x in jax.tree.leaves(jax.eval_shape(env.reset, jax.random.PRNGKey(0))))
    widths = (spaces.blank_obs.size, *args.hidden_sizes)
    size = (16 * env_size + 8 * sum(widths) + 64) * max(steps, args.eval_episodes)
    size += sum(40 * a * b for a, b in zip(widths, widths[1:]))
    cure = "lower --num-seeds, --num-envs, --num-steps, --eval-episodes or --hidden-sizes"
    utils.require_memory(size * args.num_seeds / args.num_processes, "rollouts and networks", cure)
    if args.capture_video:
        try:
            env.render(*jax.device_get(start_episode(env, 0, 0)[1:]))
        except Exception as error:
            cure = "leave out --capture-video"
            raise utils.UsageError(f"{args.env_id} cannot render here ({error}); {cure}.") from None


def choose_chunk_cycles(args: Args, agents: Agents) -> int:
    """About a tenth of a second of a CPU's work, yet 100 points on a curve. Not timed, so logs repeat."""
    cycle_steps = args.num_envs * args.num_steps
    work = optax.tree.size(agents.learner.policy) * cycle_steps * args.update_epochs
    return max(1, min(10**9 // work, args.total_timesteps // cycle_steps // 100))


def main(args: Args) -> utils.Result:
    args = utils.start_jax(args)
    args = utils.with_saved_flags(args, __file__)
    mesh = make_mesh(args)
    env = make_env(*find_env(args.env_id), json.dumps(args.env_kwargs, default=utils.plain))
    is_grid = not env.spaces.pixels and len(env.spaces.parts[0]["shape"]) == 3
    args = utils.fill_defaults(args, DEFAULTS, kind := "grid" if is_grid else env.spaces.kind)
    check(args, env, mesh.shape["learner"])
    agents = init_agents(args, env, seeds_of(args))
    args.chunk_cycles = args.chunk_cycles or choose_chunk_cycles(args, agents)

    if args.evaluate:
        checkpoint = utils.load_checkpoint(args.evaluate, __file__, args.best)
        agents, step = checkpoint.restore(agents), checkpoint.meta["step"]
        return utils.report(args, step, evaluate(args, env, agents, Path(args.evaluate), step))

    with utils.Run(args, __file__, agents, env.spaces) as run:
        print(f"{args.env_id} (gymnax, {kind})")
        print(
            f"{args.num_seeds} seed(s) of {args.num_envs} envs each, on {mesh.devices.tolist()}", flush=True
        )
        train(args, env, mesh, run)
    return run.result


if __name__ == "__main__":
    utils.cli(main, Args, DEFAULTS)
