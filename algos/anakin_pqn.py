"""PQN: Q(lambda) with layer norm, no replay and no target network, for envs that are written in JAX.

PQN: Gallici et al. 2024, arxiv.org/abs/2407.04811
Anakin: Hessel et al. 2021, arxiv.org/abs/2104.06272

    a cycle:  step all envs, epsilon-greedy -> lambda-returns -> a few passes of updates towards them

Envs and learner are one compiled program. It runs a chunk of cycles for all seeds at once, and between
chunks the host logs, evaluates and saves.

    python algos/anakin_pqn.py --env-id CartPole-v1
    python algos/anakin_pqn.py --env-id Breakout-MinAtar --num-seeds 3
    python algos/anakin_pqn.py --resume runs/NAME
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.linen.initializers import he_normal, normal
from jax import lax

import cleanpod_utils as utils

AUTO = utils.AUTO  # a flag with this default takes its value from DEFAULTS, by the kind of env
Array = utils.Array
Metrics = dict[str, Array]  # by their tags in the log


@dataclass
class Args(utils.JaxArgs, utils.CnnArgs):  # the flags of the env, seeds, run folder and evaluation
    env_id: str = "CartPole-v1"  # a gymnax id, module:name, or one of craftax/, jumanji/, pgx/

    num_envs: utils.Count = AUTO  # per seed
    num_steps: utils.Count = AUTO  # per env in a rollout
    update_epochs: utils.Size = AUTO  # passes over each rollout
    num_minibatches: utils.Count = AUTO  # updates in each pass
    learning_rate: utils.Positive = AUTO  # of RAdam; it falls linearly to 0
    max_grad_norm: utils.Positive = 10.0  # longer gradients are scaled down to this
    gamma: utils.Fraction = 0.99  # discount
    q_lambda: utils.Fraction = AUTO  # 0 trusts the Q-values, 1 the rewards
    reward_scale: utils.Positive = AUTO  # multiplies rewards for learning; aim at values of 0.1 to 10
    final_epsilon: utils.Fraction = AUTO  # epsilon, the chance of a random action, falls from 1 to this
    exploration_fraction: utils.Positive = AUTO  # the share of the run in which epsilon falls
    eval_epsilon: utils.Fraction = 0.0  # the chance of a random action in evaluation
    hidden_sizes: tuple[utils.Size, ...] = AUTO  # of the dense layers
    bfloat16: bool = False  # train the convolution on a grid in half precision


DEFAULTS = {  # a grid is an observation [H, W, C] that is too small for an image. Its values are the paper's
    "kind":                 ("grid",     "discrete"),
    "total_timesteps":      (10_000_000, 500_000),
    "num_envs":             (128,        32),
    "num_steps":            (32,         32),
    "update_epochs":        (2,          4),
    "num_minibatches":      (32,         8),
    "learning_rate":        (5e-4,       1e-3),
    "q_lambda":             (0.65,       0.95),
    "reward_scale":         (1.0,        0.1),
    "final_epsilon":        (0.05,       0.2),
    "exploration_fraction": (0.1,        0.2),
    "hidden_sizes":         ((128,),     (64, 64)),
    "chunk_cycles":         (4,          8),
    "checkpoint_every":     (1_000_000,  100_000),
    "eval_every":           (1_000_000,  125_000),
}  # fmt: skip


# -------------------------------------------------------------------------------------------- Network


class QNetwork(nn.Module):
    num_actions: int
    grid_shape: tuple[int, ...] | None
    hidden_sizes: tuple[int, ...]
    dtype: type = jnp.float32  # of the CNN's arithmetic. Its parameters and its output are always float32

    @nn.compact
    def __call__(self, obs: utils.Obs) -> Array:
        """Maps observations [B, ...] to Q-values [B, A]. The layer norms do the work of a target network."""
        x = obs.vector  # [B, D]: any observation arrives flat
        if self.grid_shape:
            conv = nn.Conv(16, (3, 3), padding="VALID", kernel_init=he_normal(), dtype=self.dtype)
            x = jnp.float32(conv(x.reshape(-1, *self.grid_shape)))
            x = nn.relu(nn.LayerNorm()(x)).reshape(len(x), -1)
        for size in self.hidden_sizes:
            x = nn.relu(nn.LayerNorm()(nn.Dense(size, kernel_init=he_normal())(x)))
        return nn.Dense(self.num_actions, kernel_init=normal(1e-3))(x)  # or it would drown small rewards


def build_network(args: Args, spaces: utils.Spaces, training: bool = True) -> QNetwork:
    dtype = jnp.bfloat16 if args.bfloat16 and training else jnp.float32  # so it plays alike on any machine
    return QNetwork(spaces.num_actions, spaces.grid_shape, args.hidden_sizes, dtype)


# ---------------------------------------------------------------------------------------------- Maths


class Rollout(NamedTuple):
    """Holds T steps in each of B envs, [T, B, ...]."""

    obs: utils.Obs
    action: Array
    next_obs: utils.Obs  # what the action led to, even where the env then reset
    reward: Array
    terminated: Array
    truncated: Array  # by a time limit


class Batch(NamedTuple):
    """Holds N steps to learn from, [N, ...]."""

    obs: utils.Obs
    action: Array
    target: Array


def q_of(q: Array, action: Array) -> Array:
    return jnp.where(action[..., None] == jnp.arange(q.shape[-1]), q, 0).sum(-1)


def best_action(q: Array, mask: Array | None) -> Array:
    """Returns the legal action with the highest Q-value."""
    return jnp.argmax(q if mask is None else jnp.where(mask, q, -jnp.inf), axis=-1)


def epsilon_greedy(q: Array, mask: Array | None, epsilon: Array, noise: Array) -> Array:
    """Returns the best action [B], or with a chance of epsilon a random one.

    `noise` is uniform, [B, 1 + A]: a coin, and a random score for each action. Noise of 0 never explores.
    """
    explores = noise[:, :1] > 1 - epsilon
    return best_action(jnp.where(explores, noise[:, 1:], q), mask)


def lambda_returns(rollout: Rollout, next_value: Array, gamma: float, q_lambda: float) -> Array:
    """Returns G_t = r_t + gamma ((1 - lambda) V(s_t+1) + lambda G_t+1). [T, B]

    A termination has no future value. At a time limit, and after the last step, V alone stands for it.
    """

    def step_back(later: Array, now: tuple[Rollout, Array]) -> tuple[Array, Array]:
        step, value = now
        future = jnp.where(step.truncated, value, (1 - q_lambda) * value + q_lambda * later)
        target = step.reward + gamma * jnp.where(step.terminated, 0, future)
        return target, target

    _, targets = lax.scan(step_back, next_value[-1], (rollout, next_value), reverse=True)
    return targets


def td_loss(q: Array, batch: Batch) -> tuple[Array, Metrics]:
    """Returns (Q(s, a) - target)^2 / 2, and its metrics."""
    chosen = q_of(q, batch.action)
    loss = ((chosen - batch.target) ** 2).mean() / 2
    return loss, {"losses/td_loss": loss, "losses/q_values": chosen.mean()}


# ---------------------------------------------------------------------------------------------- Actor


def noise_of(spaces: utils.Spaces) -> utils.Noise:
    return utils.Noise("uniform", (1 + spaces.num_actions,))


def act(network: QNetwork, params: optax.Params, epsilon: Array, obs: utils.Obs, noise: Array) -> Array:
    """Chooses every action, both in training and in playing."""
    return epsilon_greedy(network.apply(params, obs), obs.mask, epsilon, noise)


# In compiled code `args` is `utils.traced(args)`, whose floats are traced: use jnp.where on them, not `if`.
def collect(
    args: Args, env: utils.JaxEnv, params: optax.Params, epsilon: Array, envs: utils.JaxEnvs, key: Array
) -> tuple[utils.JaxEnvs, Rollout, Metrics]:
    """Returns the envs after a rollout, the rollout, and the scores of the episodes that ended in it."""
    network = build_network(args, env.spaces)

    def advance(envs: utils.JaxEnvs, drawn: utils.Tree) -> tuple[utils.JaxEnvs, utils.Tree]:
        for_envs, noise = drawn
        action = act(network, params, epsilon, envs.obs, noise)
        after, step, episodes = env.advance(for_envs, envs, action[:, None])  # envs take a row of choices
        row = Rollout(envs.obs, action, step.final_obs, step.reward, step.terminated, step.truncated)
        return after, (row, episodes)

    env_key, noise_key = jax.random.split(key)
    for_envs = env.draw(env_key, args.num_steps, args.num_envs)  # keys, and the states that follow an end
    noises = noise_of(env.spaces).draw(noise_key, args.num_steps, args.num_envs)
    envs, (rollout, episodes) = lax.scan(advance, envs, (for_envs, noises))
    return envs, rollout, episodes


# -------------------------------------------------------------------------------------------- Learner


class LearnerState(NamedTuple):
    policy: optax.Params  # all that acting needs
    opt_state: optax.OptState
    key: Array


def make_optimizer(args: Args) -> optax.GradientTransformation:
    """Returns RAdam without its learning rate. It works on one flat vector, which is faster."""
    clip = optax.clip_by_global_norm(args.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.scale_by_radam()))


def init_state(args: Args, spaces: utils.Spaces, key: Array) -> LearnerState:
    network_key, key = jax.random.split(key)
    params = build_network(args, spaces).init(network_key, spaces.blank_obs)
    return LearnerState(params, make_optimizer(args).init(params), key)


def targets(args: Args, network: QNetwork, state: LearnerState, rollout: Rollout) -> Array:
    """Returns the lambda-returns [T, B], with V(s) = max_a Q(s, a)."""
    next_q = jax.vmap(network.apply, in_axes=(None, 0))(state.policy, rollout.next_obs)
    next_value = q_of(next_q, best_action(next_q, rollout.next_obs.mask))
    scaled = rollout._replace(reward=args.reward_scale * rollout.reward)
    return lambda_returns(scaled, next_value, args.gamma, args.q_lambda)


def update(
    args: Args, network: QNetwork, state: LearnerState, batch: Batch, learning_rate: Array
) -> tuple[LearnerState, Metrics]:
    """Takes one gradient step on a minibatch."""

    def loss(params: optax.Params) -> tuple[Array, Metrics]:
        return td_loss(network.apply(params, batch.obs), batch)

    grads, metrics = jax.grad(loss, has_aux=True)(state.policy)
    direction, opt_state = make_optimizer(args).update(grads, state.opt_state)
    params = optax.tree.add_scale(state.policy, -learning_rate, direction)
    return state._replace(policy=params, opt_state=opt_state), metrics


def cycle(
    args: Args, env: utils.JaxEnv, state: LearnerState, envs: utils.JaxEnvs, progress: Array
) -> tuple[LearnerState, utils.JaxEnvs, Metrics, Metrics]:
    """Makes one seed's rollout and updates, with their metrics and episodes. `progress` runs from 0 to 1."""
    network = build_network(args, env.spaces)
    key, collect_key, shuffle_key = jax.random.split(state.key, 3)
    epsilon = 1 - (1 - args.final_epsilon) * jnp.minimum(1, progress / args.exploration_fraction)
    learning_rate = args.learning_rate * (1 - progress)

    envs, rollout, episodes = collect(args, env, state.policy, epsilon, envs, collect_key)
    steps = Batch(rollout.obs, rollout.action, targets(args, network, state, rollout))
    steps = utils.merge_axes(steps)  # [T * B, ...]

    def update_on(state: LearnerState, rows: Array) -> tuple[LearnerState, Metrics]:
        return update(args, network, state, utils.take(steps, rows), learning_rate)

    rows = jax.random.bits(shuffle_key, (args.update_epochs, len(steps.action))).argsort(stable=False)
    minibatches = rows.reshape(args.update_epochs * args.num_minibatches, -1)
    state, metrics = lax.scan(update_on, state._replace(key=key), minibatches)
    metrics = jax.tree.map(jnp.mean, metrics) | {
        "losses/policy_norm": optax.tree.norm(state.policy),
        "charts/learning_rate": learning_rate,
        "charts/epsilon": epsilon,
    }
    return state, envs, metrics, episodes


@functools.partial(jax.jit, static_argnames="env")
def init_agents(args: Args, env: utils.JaxEnv) -> utils.Agents:
    def init_agent(key: Array) -> tuple[LearnerState, utils.JaxEnvs]:
        key, env_key = jax.random.split(key)
        return init_state(args, env.spaces, key), env.start(env_key, args.num_envs)

    return utils.for_each_seed(args, init_agent)


@functools.partial(jax.jit, static_argnames="env")
def run_chunk(
    args: Args, env: utils.JaxEnv, agents: utils.Agents, first: int, count: int
) -> tuple[utils.Agents, utils.Tree]:
    """Runs `count` cycles from the cycle `first` on, and sums each seed's metrics and episodes."""
    return utils.repeat_cycle(args, functools.partial(cycle, args, env), agents, first, count)


def train(args: Args, env: utils.JaxEnv, run: utils.Run) -> None:
    agents = run.state  # on a resume, the checkpoint's
    while True:
        if run.evaluation_due:
            utils.evaluate_agents(args, run, env, player)
        if run.finished:
            return

        first, count = utils.next_chunk(args, run)
        agents, sums = run_chunk(utils.traced(args), env, agents, first, count)
        utils.end_chunk(args, run, env, agents, sums, count)


# -------------------------------------------------------------------------------------------- Playing


def player(args: Args, spaces: utils.Spaces, policy: optax.Params, deterministic: bool) -> utils.Player:
    """Returns the agent as it plays in evaluation, from `load_policy` and in an ONNX file."""
    network = build_network(args, spaces, training=False)

    @jax.jit
    def choose(memory: None, obs: utils.Obs, reward: Array, noise: Array) -> tuple[None, Array]:
        """Takes a step of the `Player`, which has no memory and no use for the last reward."""
        return None, act(network, policy, args.eval_epsilon, obs, noise)[:, None]

    return utils.Player(choose, noise_of(spaces), deterministic)


def load_policy(
    run_dir: str | Path, best: bool = False, deterministic: bool = False, seed: int | None = None
) -> utils.SavedPolicy:
    """Returns a run's latest or best policy, by default of its first seed. It acts as in evaluation."""
    return utils.load_policy(__file__, Args, init_state, player, run_dir, best, deterministic, seed)


# ----------------------------------------------------------------------------------------------- Main


def with_defaults(args: Args, env: utils.JaxEnv) -> Args:
    utils.require(env.spaces.discrete, f"{args.env_id} has continuous actions; use anakin_ppo.py for those.")
    utils.require(
        not env.spaces.pixels, f"{args.env_id} has images; use anakin_ppo.py, or --obs-layout vector."
    )
    args = utils.with_precision(args, has_cnn=bool(env.spaces.grid_shape))
    return utils.fill_defaults(args, "grid" if env.spaces.grid_shape else "discrete", DEFAULTS)


def check(args: Args, env: utils.JaxEnv) -> None:
    """Refuses flags that this method cannot work with."""
    steps = args.num_envs * args.num_steps
    hint = f"a rollout of {steps} steps does not split into {args.num_minibatches}; change --num-minibatches."
    utils.require(steps % args.num_minibatches == 0, hint)
    rollout = 2 * steps * utils.bytes_of(env.spaces.blank_obs)  # before and after each step
    shuffles = 16 * steps * args.update_epochs
    state = utils.bytes_of(utils.state_shapes(init_state, args, env.spaces))
    size = args.num_seeds * (rollout + shuffles + state)
    utils.require_memory(
        "training", size, "--num-seeds, --num-envs, --num-steps or --hidden-sizes", on_devices=1
    )


def main(args: Args, on_evaluation: utils.Hook = None) -> utils.Result:
    args, saved = utils.start(args, __file__)  # `saved` is a checkpoint to resume, evaluate or start from
    args, env = utils.find_jax_env(args, saved, factored=False)  # an action's parts become one choice
    args = with_defaults(args, env)
    if saved and args.evaluate:
        shapes = utils.state_shapes(init_state, args, env.spaces)
        return utils.evaluate_saved_agents(args, saved, env, player, shapes.policy)

    minibatch = args.num_envs * args.num_steps // args.num_minibatches
    utils.fit_threads_to_env(args, env, minibatch, args.hidden_sizes)
    check(args, env)
    agents = init_agents(utils.traced(args), env)
    learner = utils.warm_start(args, saved, agents.learner, "policy", seeds=args.num_seeds)
    with utils.Run(args, __file__, agents._replace(learner=learner), env.spaces, on_evaluation) as run:
        train(args, env, run)
    return run.result()


if __name__ == "__main__":
    utils.cli(main, Args, DEFAULTS)
