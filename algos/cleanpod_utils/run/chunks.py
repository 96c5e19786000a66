"""Logs and evaluates an Anakin run on the host, between its compiled chunks of cycles."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from ..arrays import Array, Tree, take
from ..envs.in_jax.base import ENDED, JaxEnv, JaxEnvs
from ..errors import require
from ..flags.declared import JaxArgs
from ..machine.cpu import fit_threads
from ..machine.limits import bytes_of
from ..play.on_device import evaluate_on_device
from ..play.policy import MakePlayer
from ..play.seeds import Agents, Sums, over_seeds, seeds_of
from .checkpoints import Checkpoint
from .diagnostics import bad_input_in, not_finite
from .history import EPISODES
from .outcome import Result, report
from .run import Run

SMALL_ENVS = 16_000  # bytes of state. The steps of larger ones may gain from several threads


def fit_threads_to_env(args: JaxArgs, env: JaxEnv, rows: int, hidden_sizes: Sequence[int]) -> None:
    """Calls `fit_threads` for minibatches of `rows`, if there is one seed and its envs are small too."""
    if args.num_seeds == jax.device_count() == 1 and not env.spaces.pixels:
        obs, state = jax.eval_shape(env.reset, jax.ShapeDtypeStruct((2,), np.uint32))
        if args.num_envs * bytes_of(state) < SMALL_ENVS:
            fit_threads(rows, (obs.vector.size, *hidden_sizes))


def next_chunk(args: JaxArgs, run: Run[Agents]) -> tuple[int, int]:
    """Returns the next cycle's number, and how many lie before the next log row, evaluation or checkpoint.

    By default a chunk takes under a second on a CPU, and a run logs at least 100 rows if it has the cycles.
    The length comes from the network's size and not from a clock, so that logs are reproducible.
    """
    cycle_steps = args.num_envs * args.num_steps
    work = optax.tree.size(run.state.learner.policy) * cycle_steps
    cycles = args.chunk_cycles or max(1, min(250_000_000 // work, args.total_timesteps // cycle_steps // 100))
    periods = [n for n in (cycles * cycle_steps, args.checkpoint_every, args.eval_every) if n]
    next_visit = min(args.total_timesteps, *((run.step // n + 1) * n for n in periods))
    return run.step // cycle_steps, math.ceil((next_visit - run.step) / cycle_steps)


def find_bad_input(args: JaxArgs, env: JaxEnv, actors: Any) -> str | None:
    """Looks for a NaN by random play from one seed's last good state, as compiled code keeps no record."""
    actors = take(actors, 0)
    envs = JaxEnvs(
        actors.env_state, actors.obs, np.zeros((args.num_envs, *env.reward_shape)), np.zeros(args.num_envs)
    )
    rng = np.random.default_rng(0)

    @jax.jit
    def advance(key: Array, envs: JaxEnvs, action: Array) -> Tree:
        return env.advance(take(env.draw(key, 1, args.num_envs), 0), envs, action)

    for key in jax.random.split(jax.random.PRNGKey(0), min(10 * args.num_steps, 2000)):
        envs, step, _ = advance(key, envs, env.spaces.random_actions(jax.device_get(envs.obs), rng))
        if found := bad_input_in({"obs": step.obs, "reward": step.reward**2}):  # a huge one's square is inf
            return found
    return None


def end_chunk(args: JaxArgs, run: Run[Agents], env: JaxEnv, agents: Agents, sums: Sums, cycles: int) -> None:
    """Calls `run.end_cycle` with the means of what `repeat_cycle` has summed."""
    (metrics, episodes), diverged, had_diverged = jax.device_get((sums, agents.diverged, run.state.diverged))
    step = run.step + cycles * args.num_envs * args.num_steps
    if diverged.all():
        not_finite(
            "a loss or the state is nan", step, find_bad_input(args, env, jax.device_get(agents.actors))
        )
    count = episodes.pop(ENDED)
    means = {tag: total / cycles for tag, total in metrics.items()}
    means |= {tag: total / np.where(count, count, np.nan) for tag, total in episodes.items()}
    means[EPISODES] = np.where(count, count, np.nan)
    run.end_cycle(agents, step - run.step, over_seeds(args, means, ~diverged))
    for seed in seeds_of(args)[diverged & ~had_diverged]:
        run.say(f"seed {seed} diverged by step {run.step:,}; it stays as it was, and the others go on")


def evaluate_agents(args: JaxArgs, run: Run[Agents], env: JaxEnv, player: MakePlayer) -> None:
    """Evaluates a run on the device. `player` is the script's function of that name."""
    policies = jax.device_get(run.state.learner.policy)
    every_seed = np.ones(args.num_seeds, bool)  # leaving out those that diverged would flatter the setting
    run.evaluate_with(lambda: evaluate_on_device(args, env, player, policies, every_seed, run.dir, run.step))


def saved_policies(
    args: JaxArgs, saved: Checkpoint, blank: Tree, seed: int | None
) -> tuple[Tree, np.ndarray]:
    """Returns the policies of all seeds, and a mask of the given seed, or else of all."""
    seeds = seeds_of(args)
    hint = f"the run has no seed {seed}; give one from {seeds[0]} to {seeds[-1]}."
    require(seed is None or seed in seeds, hint)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(seeds), *x.shape), x.dtype), blank)
    return saved.restore(shapes, "learner/policy/"), (seeds == seed) | (seed is None)


def policy_of_seed(args: JaxArgs, saved: Checkpoint, blank: Tree, seed: int | None) -> Any:
    """Returns a seed's policy, by default of the first that has not diverged. `blank` has its shapes."""
    policies, chosen = saved_policies(args, saved, blank, seed)
    row = chosen.argmax() if seed is not None else saved.arrays["diverged"].argmin()
    return jax.device_put(take(policies, row))


def evaluate_saved_agents(
    args: JaxArgs, saved: Checkpoint, env: JaxEnv, player: MakePlayer, blank: Tree
) -> Result:
    """Evaluates the saved agents and reports their scores, for --evaluate."""
    policies, chosen = saved_policies(args, saved, blank, args.eval_seed)
    folder = Path(args.evaluate or "")
    return report(
        args, saved.step, evaluate_on_device(args, env, player, policies, chosen, folder, saved.step)
    )
