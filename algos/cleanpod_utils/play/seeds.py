"""Trains independent agents, one for each seed, in one compiled program."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..arrays import Array, Tree, is_finite
from ..flags.declared import JaxArgs

Sums = tuple[dict[str, Array], dict[str, Array]]  # for each seed: of its cycles' metrics, and of its episodes


class Agents(NamedTuple):
    """Holds all that a checkpoint has, with the seeds as the first axis."""

    learner: Tree  # its field `policy` has all that acting needs
    actors: Tree  # the envs, with the fields `env_state` and `obs`. A resume on another task starts them anew
    diverged: Array


def seeds_of(args: JaxArgs) -> np.ndarray:
    return args.seed + np.arange(args.num_seeds)


def for_each_seed(args: JaxArgs, init_agent: Callable[[Array], tuple[Tree, Tree]]) -> Agents:
    """Makes each seed's agent with `init_agent`, which maps a key to a learner and its actors."""

    def init(seed: Array) -> Agents:
        learner, actors = init_agent(jax.random.PRNGKey(seed))
        return Agents(learner, actors, jnp.bool(False))

    # Not vmap: batched QR factorisations can deadlock a CPU's threads.
    return lax.map(init, args.seed + jnp.arange(args.num_seeds))


def repeat_cycle(
    args: JaxArgs, cycle: Callable[..., Tree], agents: Agents, first: int, count: int
) -> tuple[Agents, Sums]:
    """Runs `count` cycles of each seed, from the cycle `first` on. A seed that meets a NaN stays as it was.

    cycle(learner, actors, the share of the run that is done) -> learner, actors, metrics, sums of episodes
    """

    def guarded(agent: Agents, index: Array) -> tuple[Agents, Sums]:
        progress = jnp.float32(index) * args.num_envs * args.num_steps / args.total_timesteps
        learner, actors, metrics, episodes = cycle(agent.learner, agent.actors, progress)
        diverged = agent.diverged | ~is_finite((learner, metrics))
        learner, actors = lax.cond(diverged, lambda: (agent.learner, agent.actors), lambda: (learner, actors))
        return Agents(learner, actors, diverged), (metrics, jax.tree.map(jnp.sum, episodes))

    @jax.jit  # so that it is traced once
    def all_seeds(agents: Agents, index: Array) -> tuple[Agents, Sums]:
        if len(agents.diverged) > 1:
            return jax.vmap(guarded, in_axes=(0, None))(agents, index)
        alone = guarded(jax.tree.map(lambda x: x[0], agents), index)  # XLA is slower with an axis of one
        return jax.tree.map(lambda x: x[None], alone)

    def body(index: Array, carry: tuple[Agents, Sums]) -> tuple[Agents, Sums]:
        agents, sums = carry
        agents, logs = all_seeds(agents, index)
        return agents, optax.tree.add(sums, logs)

    _, logs = all_seeds.eval_shape(agents, first)
    return lax.fori_loop(first, first + count, body, (agents, optax.tree.zeros_like(logs)))


def over_seeds(args: JaxArgs, values: Mapping[str, np.ndarray], chosen: np.ndarray) -> dict[str, float]:
    """Returns each tag's mean over the chosen seeds, and if there are several, each one's value too."""
    row = {}
    for tag, column in values.items():
        known = chosen & ~np.isnan(column)
        if known.any():
            row[tag] = column[known].mean()
        if known.any() and args.num_seeds > 1:
            row |= {f"seed{seed}/{tag}": x for seed, x in zip(seeds_of(args)[known], column[known])}
            if tag.endswith("return"):
                row[f"{tag}_std"] = column[known].std()
    return row
