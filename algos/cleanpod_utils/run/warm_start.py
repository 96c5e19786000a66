"""Gives a new run the networks and normalisers of another, for --init-from."""

from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from ..arrays import named_leaves
from ..errors import require, warn
from ..flags.declared import BaseArgs, spelled
from ..learn.moments import forget_counts
from ..machine import jobs
from . import migrations, sources
from .checkpoints import Checkpoint


def load_source[Args: BaseArgs](args: Args, is_given: bool) -> tuple[Args, Checkpoint]:
    """Loads the run of --init-from. It may be of any script whose arrays fit."""
    args, source = sources.load(args, "init_from", is_given)
    folder = Path(args.init_from or "")
    require(
        not Path(args.run_dir or "/").resolve().is_relative_to(folder.resolve()),
        f"--init-from leaves {folder} as it is; give a --run-dir outside it, or go on there with --resume.",
    )
    return args, source._replace(is_source=True)


def require_as_begun(args: BaseArgs, saved: Checkpoint | None, *names: str) -> None:
    """Refuses a change of these flags on a resume. They act only at a run's start."""
    if saved and not saved.is_source:
        for name in names:
            begun = saved.meta["args"].get(name, getattr(args, name))
            require(
                getattr(args, name) == begun,
                f"{spelled(name)} acts at a run's start, and this one began with {begun}; keep that, "
                "or start a new run from this one with --init-from.",
            )


def agent_of(source: Checkpoint, seed: int) -> dict[str, np.ndarray]:
    """Returns one agent's arrays from the --init-from checkpoint.

    From an Anakin run it takes the same seed. If that is absent or diverged, it cycles over the rest.
    """
    if "diverged" not in source.arrays:
        return source.arrays
    rows = np.flatnonzero(~source.arrays["diverged"])
    row = seed - source.meta["args"]["seed"]
    row = row if row in rows else rows[row % len(rows)]
    return {k.removeprefix("learner/"): x[row] for k, x in source.arrays.items() if k.startswith("learner/")}


def inherit[State](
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


def warm_start[State](
    args: BaseArgs,
    saved: Checkpoint | None,
    state: State,
    *parts: str,
    seeds: int = 0,
    set_by: Mapping[str, str] = {},
) -> State:
    """Returns `state` with the fields `parts` from the run of --init-from.

    `seeds` is the length of the state's leading axis of seeds, or 0 if it has none.
    `set_by` maps an array to the flag that initialises it, as in {"log_std": "init_std"}. If the user gave
    that flag, the array is not copied from the source. A resume refuses a change of the flag.

    In a job only process 0 has the arrays, and `Run` hands its state to the others.
    """
    fields = {*getattr(state, "_fields", ()), *(name.split("/")[0] for name in named_leaves(state))}
    for part in parts:
        require(
            part in fields,
            f"warm_start takes {part!r}, which is no field of the state; give each one's name.",
        )
    require_as_begun(args, saved, *set_by.values())
    if saved is None or not saved.is_source:
        return state
    args.sources["init_from"]["parts"] = parts  # by which `Run` knows that the script handles --init-from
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
