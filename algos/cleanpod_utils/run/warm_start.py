"""--init-from: a new run takes its networks and normalisers from a checkpoint of another."""

from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path

import jax
import numpy as np

from ..arrays import named_leaves
from ..errors import require, warn
from ..flags.declared import Args, BaseArgs, spelled
from ..learn.moments import forget_counts
from ..machine import jobs
from . import migrations, sources
from .checkpoints import Checkpoint, State

UNUSED_SOURCE = ContextVar("unused_source", default=False)  # from `start` until `warm_start`


def load_source(args: Args, is_given: bool) -> tuple[Args, Checkpoint]:
    """Of any script: its arrays decide whether it fits."""
    args, source = sources.load(args, "init_from", is_given)
    folder = Path(args.init_from or "")
    require(
        not Path(args.run_dir or "/").resolve().is_relative_to(folder.resolve()),
        f"--init-from leaves {folder} as it is; give a --run-dir outside it, or go on there with --resume.",
    )
    return args, source._replace(is_source=True)


def require_as_begun(args: BaseArgs, saved: Checkpoint | None, *names: str) -> None:
    """These flags act only at a run's start, so its saved state would overrule a change of them."""
    if saved and not saved.is_source:
        for name in names:
            begun = saved.meta["args"].get(name, getattr(args, name))
            require(
                getattr(args, name) == begun,
                f"{spelled(name)} acts at a run's start, and this one began with {begun}; keep that, "
                "or start a new run from this one with --init-from.",
            )


def agent_of(source: Checkpoint, seed: int) -> dict[str, np.ndarray]:
    """Of a run of several seeds, that with this seed. If it lacks that, the others are taken in turn."""
    if "diverged" not in source.arrays:
        return source.arrays
    rows = np.flatnonzero(~source.arrays["diverged"])
    row = seed - source.meta["args"]["seed"]
    row = row if row in rows else rows[row % len(rows)]
    return {k.removeprefix("learner/"): x[row] for k, x in source.arrays.items() if k.startswith("learner/")}


def inherit(
    state: State, parts: tuple[str, ...], arrays: dict[str, np.ndarray], args: BaseArgs, anew: set[str]
) -> State:
    leaves = named_leaves(state)
    arrays = migrations.upgrade_moments(arrays, leaves)
    for part in parts:
        new, old = ({k: x for k, x in own.items() if k.split("/")[0] == part} for own in (leaves, arrays))
        if part != "policy" and not (new and old):  # as a normaliser of rewards that only one of them has
            if new:
                warn(f"{args.init_from} has no {part}, so that starts anew.")
            continue
        for name in sorted(new.keys() | old.keys()):
            here, there = (own[name].shape if name in own else "absent" for own in (new, old))
            require(
                here == there,
                f"{name} is {here} here, but {there} in {args.init_from}; give --init-from a run whose "
                "script builds the same network for the same spaces.",
            )
        leaves |= {name: x for name, x in old.items() if name.split("/")[-1] not in anew}
    return jax.tree.unflatten(jax.tree.structure(state), list(leaves.values()))


def warm_start(
    args: BaseArgs,
    saved: Checkpoint | None,
    state: State,
    *parts: str,
    seeds: int = 0,
    set_by: Mapping[str, str] = {},
) -> State:
    """With these fields from the run of --init-from, if `saved` is that. `seeds` is the size of a first axis.

    `set_by` has the arrays that a flag gives their first value, as {"log_std": "init_std"}. If the flag was
    given, it wins over the source's array; a resume refuses a change of it.

    In a job only process 0 has the arrays, and `Run` hands its state to the others.
    """
    UNUSED_SOURCE.set(False)
    fields = {*getattr(state, "_fields", ()), *(name.split("/")[0] for name in named_leaves(state))}
    for part in parts:
        require(
            part in fields,
            f"warm_start takes {part!r}, which is no field of the state; give each one's name.",
        )
    require_as_begun(args, saved, *set_by.values())
    if saved is None or not saved.is_source:
        return state
    anew = {array for array, flag in set_by.items() if flag in args.given}
    agents = []

    def load() -> None:
        for row in range(seeds or 1):
            own = jax.tree.map(lambda x, row=row: np.asarray(x)[row], state) if seeds else state
            agents.append(inherit(own, parts, agent_of(saved, args.seed + row), args, anew))

    jobs.from_leader(load)
    if not agents:
        return state
    return forget_counts(jax.tree.map(lambda *x: np.stack(x), *agents) if seeds else agents[0])
