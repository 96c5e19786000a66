"""--init-from: a new run takes its networks and normalisers from a checkpoint of another."""

from pathlib import Path

import jax
import numpy as np

from . import checkpoints, jobs
from .arrays import named_leaves
from .checkpoints import Checkpoint, State
from .errors import require
from .flags import RunArgs


def load_source(args: RunArgs) -> Checkpoint:
    """Of any script: its arrays decide whether it fits."""
    folder = Path(args.init_from or "")
    require(
        not Path(args.run_dir or "/").resolve().is_relative_to(folder.resolve()),
        f"--init-from leaves {folder} as it is; give a --run-dir outside it, or go on there with --resume.",
    )
    return checkpoints.load_checkpoint(folder, None, args.best)._replace(is_source=True)


def agent_of(source: Checkpoint, seed: int) -> dict[str, np.ndarray]:
    """Of a run of several seeds, that with this seed. If it lacks that, the others are taken in turn."""
    if "diverged" not in source.arrays:
        return source.arrays
    rows = np.flatnonzero(~source.arrays["diverged"])
    row = seed - source.meta["args"]["seed"]
    row = row if row in rows else rows[row % len(rows)]
    return {k.removeprefix("learner/"): x[row] for k, x in source.arrays.items() if k.startswith("learner/")}


def inherit(state: State, parts: tuple[str, ...], arrays: dict[str, np.ndarray], args: RunArgs) -> State:
    leaves = named_leaves(state)
    for part in parts:
        new, old = ({k: x for k, x in own.items() if k.split("/")[0] == part} for own in (leaves, arrays))
        if part != "policy" and not (new and old):  # as a normaliser of rewards that only one of them has
            continue
        for name in sorted(new.keys() | old.keys()):
            here, there = (own[name].shape if name in own else "absent" for own in (new, old))
            require(
                here == there,
                f"{name} is {here} here, but {there} in {args.init_from}; give --init-from a run whose "
                "script builds the same network for the same spaces.",
            )
        leaves |= old
    return jax.tree.unflatten(jax.tree.structure(state), list(leaves.values()))


def warm_start(args: RunArgs, saved: Checkpoint | None, state: State, *parts: str, seeds: int = 0) -> State:
    """With these fields from the run of --init-from, if `saved` is that. `seeds` is the size of a first axis.

    In a job only process 0 has the arrays, and `Run` hands its state to the others.
    """
    if saved is None or not saved.is_source:
        return state
    agents = []

    def load() -> None:
        for row in range(seeds or 1):
            own = jax.tree.map(lambda x, row=row: np.asarray(x)[row], state) if seeds else state
            agents.append(inherit(own, parts, agent_of(saved, args.seed + row), args))

    jobs.from_leader(load)
    if not agents:
        return state
    return jax.tree.map(lambda *x: np.stack(x), *agents) if seeds else agents[0]
