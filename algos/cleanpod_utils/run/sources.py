"""Finds the other runs that a run starts from or plays against, by their id and their checkpoint's step.

`args.sources` has, for each flag that names one, its "id", the "step" and the absolute "folder" where it was.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import UsageError, require
from ..files import read_json
from ..flags.declared import BaseArgs, spelled
from . import checkpoints
from .checkpoints import Checkpoint

OPPONENT_FLAGS = "opponent_policy", "eval_opponent_policy"


def named_by(flags: Mapping[str, Any]) -> dict[str, str]:
    """Returns the paths of the runs that these flags name, by flag."""
    no_run = {flag: (None, "random", "self") for flag in OPPONENT_FLAGS} | {"init_from": (None,)}
    return {flag: flags[flag] for flag, words in no_run.items() if flags.get(flag) not in words}


def id_of(folder: str | Path) -> str | None:
    with contextlib.suppress(UsageError):
        return read_json(Path(folder, "run.json")).get("id")
    return None


def record_of(flags: Mapping[str, Any], flag: str) -> dict[str, Any]:
    """Returns the record of the run that a flag names. Before format 4 it is made from what is there now."""
    folder = Path(flags[flag]).expanduser().resolve()
    step = max(checkpoints.checkpoint_files(folder), default=None)
    return flags["sources"].get(flag) or {"id": id_of(folder), "step": step, "folder": str(folder)}


def find(record: Mapping[str, Any], own_folder: Path, first: Iterable[Path]) -> Path | None:
    """Looks for a run in the `first` places, where it used to be, and beside the run that names it."""
    former = Path(record["folder"])
    places = (*first, former, own_folder.resolve().parent / former.name)
    return next((place for place in places if record["id"] and id_of(place) == record["id"]), None)


def load[Args: BaseArgs](args: Args, flag: str, is_given: bool) -> tuple[Args, Checkpoint]:
    """Returns `args` with a record of the run that a flag names, and that run's checkpoint."""
    folder = named = Path(getattr(args, flag))
    known = None if is_given else args.sources.get(flag)
    try:
        if known:
            found = find(known, Path(args.resume or args.evaluate or ""), [named])
            require(found, f"that run is no longer in {named}; put it back, or give {spelled(flag)} DIR.")
            folder = found or named
        saved = checkpoints.load_checkpoint(folder, None, args.best and flag == "init_from")
        if known and flag in OPPONENT_FLAGS:
            require(
                known["step"] == saved.step,
                f"it was played as of step {known['step']:,}, and is now at {saved.step:,}; to play against "
                "the newer policy, give the flag again.",
            )
    except UsageError as error:
        raise UsageError(f"{spelled(flag)} {named}: {error}") from None
    record = {"id": id_of(folder), "step": saved.step, "folder": str(folder.resolve())}
    changes: dict[str, Any] = {flag: str(folder), "sources": args.sources | {flag: record}}
    return dataclasses.replace(args, **changes), saved


def began_from(flags: Mapping[str, Any], path: str) -> bool:
    """Returns whether the run of these saved flags began from `path`, which may since have been deleted."""
    if not flags["init_from"]:
        return False
    record = record_of(flags, "init_from")
    if id_of(path):
        return id_of(path) == record["id"]
    return Path(path).resolve() in (Path(record["folder"]), Path(flags["init_from"]).resolve())
