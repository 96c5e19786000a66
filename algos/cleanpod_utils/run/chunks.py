"""The host's part of a run whose state is `Agents`: it logs and evaluates between chunks of cycles."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from ..arrays import Array, Tree
from ..envs import watch
from ..envs.jax_envs import ENDED, JaxEnv, JaxEnvs
from ..errors import require
from ..flags.declared import JaxArgs
from ..machine.cpu import fit_threads
from ..machine.limits import bytes_of
from ..play.on_device import evaluate_on_device
from ..play.policy import MakePlayer
from ..play.seeds import Agents, Sums, over_seeds, seeds_of
from .advice import not_finite
from .checkpoints import Checkpoint
from .history import EPISODES
from .outcome import Result, report
from .run import Run

SMALL_ENVS = 16_000  # bytes of state. The steps of larger ones may gain from several threads


def fit_threads_to_env(args: JaxArgs, env: JaxEnv, rows: int, hidden_sizes: Sequence[int]) -> None:
    """`fit_threads` for minibatches of `rows`, if there is one seed and its envs are small too."""
    if args.num_seeds == jax.device_count() == 1 and not env.spaces.pixels:
        obs, state = jax.eval_shape(env.reset, jax.ShapeDtypeStruct((2,), np.uint32))
        if args.num_envs * bytes_of(state) < SMALL_ENVS:
            fit_threads(rows, (obs.vector.size, *hidden_sizes))


def next_chunk(args: JaxArgs, run: Run[Agents]) -> tuple[int, int]:
    """Returns the next cycle's number, and how many lie before the next log row, evaluation or checkpoint.

    By default a row takes under a second on a CPU, yet a curve has 100. It is not timed, so logs repeat.
    """
    cycle_steps = args.num_envs * args.num_steps
    work = optax.tree.size(run.state.learner.policy) * cycle_steps
    cycles = args.chunk_cycles or max(1, min(250_000_000 // work, args.total_timesteps // cycle_steps // 100))
    periods = [n for n in (cycles * cycle_steps, args.checkpoint_every, args.eval_every) if n]
    next_visit = min(args.total_timesteps, *((run.step // n + 1) * n for n in periods))
    return run.step // cycle_steps, math.ceil((next_visit - run.step) / cycle_steps)


def look_for_the_culprit(args: JaxArgs, env: JaxEnv, actors: Any) -> None:
    """Compiled code keeps no record, so one seed's envs play on at random from their last good state."""
    actors = jax.tree.map(lambda x: x[0], actors)
    envs = JaxEnvs(
        actors.env_state, actors.obs, np.zeros((args.num_envs, *env.reward_shape)), np.zeros(args.num_envs)
    )
    rng = np.random.default_rng(0)

    @jax.jit
    def advance(key: Array, envs: JaxEnvs, action: Array) -> Tree:
        return env.advance(jax.tree.map(lambda x: x[0], env.draw(key, 1, args.num_envs)), envs, action)

    for key in jax.random.split(jax.random.PRNGKey(0), min(10 * args.num_steps, 2000)):
        obs = jax.device_get(envs.obs)
        noise = rng.random(obs.mask.shape) if env.reward_shape else rng
        envs, step, _ = advance(key, envs, env.spaces.random_actions(obs, noise))
        watch.WATCH.see_steps(*jax.device_get(([step.obs], [step.reward])))
        if watch.WATCH.culprit:
            return


def end_chunk(args: JaxArgs, run: Run[Agents], env: JaxEnv, agents: Agents, sums: Sums, cycles: int) -> None:
    """`run.end_cycle`, with the means of what `repeat_cycle` has summed."""
    (metrics, episodes), diverged, had_diverged = jax.device_get((sums, agents.diverged, run.state.diverged))
    step = run.step + cycles * args.num_envs * args.num_steps
    if diverged.all():
        look_for_the_culprit(args, env, jax.device_get(agents.actors))
        not_finite("a loss or the state is nan", step)
    for what in {"vector", "image"} - watch.WATCH.varied:
        if (batch := getattr(agents.actors.obs, what)) is not None:
            watch.WATCH.see(what, np.concatenate(jax.device_get(batch)))
    count = episodes.pop(ENDED)
    means = {tag: total / cycles for tag, total in metrics.items()}
    means |= {tag: total / np.where(count, count, np.nan) for tag, total in episodes.items()}
    means[EPISODES] = np.where(count, count, np.nan)
    run.end_cycle(agents, step - run.step, over_seeds(args, means, ~diverged))
    for seed in seeds_of(args)[diverged & ~had_diverged]:
        run.say(f"seed {seed} diverged by step {run.step:,}; it stays as it was, and the others go on")


def evaluate_agents(args: JaxArgs, run: Run[Agents], env: JaxEnv, player: MakePlayer) -> None:
    """`run.evaluate`, on the device. `player` is the script's function of that name."""
    policies = jax.device_get(run.state.learner.policy)
    every_seed = np.ones(args.num_seeds, bool)  # leaving out those that diverged would flatter the setting
    scores = {}
    if run.leads:
        scores = evaluate_on_device(args, env, player, policies, every_seed, run.dir, run.step).scores
    run.log_evaluation(scores)


def saved_policies(
    args: JaxArgs, saved: Checkpoint, blank: Tree, seed: int | None
) -> tuple[Tree, np.ndarray]:
    """Returns the policies of all seeds, and a mask of the given seed, or else of all."""
    seeds = seeds_of(args)
    cure = f"the run has no seed {seed}; give one from {seeds[0]} to {seeds[-1]}."
    require(seed is None or seed in seeds, cure)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(seeds), *x.shape), x.dtype), blank)
    return saved.restore(shapes, "learner/policy/"), np.ones(
        len(seeds), bool
    ) if seed is None else seeds == seed


def policy_of_seed(args: JaxArgs, saved: Checkpoint, blank: Tree, seed: int | None) -> Any:
    """Returns a seed's policy, by default of the first that has not diverged. `blank` has its shapes."""
    policies, chosen = saved_policies(args, saved, blank, seed)
    row = chosen.argmax() if seed is not None else saved.arrays["diverged"].argmin()
    return jax.device_put(jax.tree.map(lambda x: x[row], policies))


def evaluate_saved_agents(
    args: JaxArgs, saved: Checkpoint, env: JaxEnv, player: MakePlayer, blank: Tree
) -> Result:
    """All of --evaluate."""
    policies, chosen = saved_policies(args, saved, blank, args.eval_seed)
    folder = Path(args.evaluate or "")
    return report(
        args, saved.step, evaluate_on_device(args, env, player, policies, chosen, folder, saved.step)
    )
