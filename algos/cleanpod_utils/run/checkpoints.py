"""Writes and reads the checkpoints of a run folder."""

import dataclasses
import io
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import jax
import numpy as np

from ..arrays import Tree, first_not_finite, named_leaves
from ..envs.spaces.single import Spaces
from ..envs.spaces.team import TeamSpaces
from ..errors import UsageError, require, warn
from ..files import read_json, reading, replacing, to_json
from ..flags.checks import as_typed
from ..flags.declared import LAUNCH, BaseArgs
from ..machine import cpu
from . import migrations

FORMAT = 5  # of the run folder
KEPT = 3  # of the latest checkpoints, beside the best


class Checkpoint(NamedTuple):
    meta: dict[str, Any]  # the format, step, seconds, evaluations, flags and spaces
    arrays: dict[str, np.ndarray]  # by their paths in the state
    is_source: bool = False  # of another run, which --init-from names

    @property
    def step(self) -> int:
        return self.meta["step"]

    @property
    def spaces(self) -> Any:
        """Returns the saved `Spaces`, or a team's `TeamSpaces`."""
        return (TeamSpaces if "agents" in self.meta["spaces"] else Spaces)(**self.meta["spaces"])

    def args[Args: BaseArgs](self, cls: type[Args]) -> Args:
        return args_from(cls, self.meta["args"])

    def with_part(self, path: str, tree: Tree) -> Checkpoint:
        kept = {name: x for name, x in self.arrays.items() if not name.startswith(path)}
        return self._replace(arrays=kept | {path + name: x for name, x in named_leaves(tree).items()})

    def restore[State](self, template: State, path: str = "") -> State:
        """Returns the saved state, or its part at a path such as "policy/", shaped as `template`."""
        wanted = {path + name: x for name, x in named_leaves(template).items()}
        arrays = migrations.upgrade_actors(migrations.upgrade_moments(self.arrays, wanted), wanted)
        saved = {name: x for name, x in arrays.items() if name.startswith(path)}
        for name in sorted(wanted.keys() | saved.keys()):
            before = saved[name].shape if name in saved else "absent"
            now = wanted[name].shape if name in wanted else "absent"
            require(
                before == now,
                f"these flags change the saved shape of {name} from {before} to {now}; leave out "
                "those that change the network, the normalisers or the env, or start a new run.",
            )
        return jax.tree.unflatten(jax.tree.structure(template), [saved[name] for name in wanted])


def args_from(cls: Any, saved: dict[str, Any]) -> Any:
    """Builds the dataclass `cls` from JSON, and passes over saved flags that it no longer has."""
    kinds = get_type_hints(cls)
    values = {}
    for name in {flag.name for flag in dataclasses.fields(cls) if flag.init} & saved.keys() - LAUNCH:
        is_nested = dataclasses.is_dataclass(kinds[name]) and isinstance(saved[name], dict)
        values[name] = (
            args_from(kinds[name], saved[name]) if is_nested else as_typed(saved[name], kinds[name])
        )
    if values.get("preset") == "textbook":  # what the default preset was called before format 5
        del values["preset"]
    return cls(**values)


def best_first(evaluations: Iterable[tuple[int, float]]) -> list[int]:
    """Ranks the steps of (step, mean return) pairs. Of two equal scores, the later is the better."""
    return [step for _, step in sorted(((score, step) for step, score in evaluations), reverse=True)]


def save(folder: Path, state: Tree, meta: dict[str, Any]) -> None:
    """Writes a checkpoint, then deletes all but the latest `KEPT` and the best on each task."""
    arrays = jax.device_get(named_leaves(state))
    with replacing(folder / f"checkpoints/step_{meta['step']:012d}.npz") as file:
        np.savez(file, meta=to_json({"format": FORMAT, "arrays": sorted(arrays), **meta}), **arrays)
    files = sorted(folder.glob(f"checkpoints/step_{'[0-9]' * 12}.npz"))
    steps = [int(file.stem.removeprefix("step_")) for file in files]
    tasks = (*meta["earlier_tasks"], meta["evaluations"])
    best = [next((step for step in best_first(task) if step in steps), None) for task in tasks]
    for step, old in zip(steps, files[:-KEPT]):
        if step not in best:
            old.unlink()


def read_info(folder: Path, script: str | Path | None) -> dict[str, Any]:
    """Returns `run.json`. It refuses a newer format, or a run of another script than the one named."""
    info = read_json(folder / "run.json")
    require("format" in info, f"{folder}/run.json has no format; restore that file from a copy.")
    is_known = info.get("format") in range(1, FORMAT + 1)
    require(is_known, f"{folder} has format {info.get('format')}; upgrade cleanpod to open it.")
    owner = info.get("script")
    hint = "open it with that script"
    require(not script or owner == Path(script).stem, f"{folder} is a run of {owner}.py; {hint}.")
    return info


def checkpoint_files(folder: Path) -> dict[int, Path]:
    """Returns the checkpoints' paths by step, newest first."""
    with reading(folder / "checkpoints"):  # `glob` would take a missing permission for an empty folder
        paths = list((folder / "checkpoints").iterdir()) if (folder / "checkpoints").exists() else []
    files = {int(path.stem[5:]): path for path in paths if re.fullmatch(r"step_\d+\.npz", path.name)}
    return dict(sorted(files.items(), reverse=True))


def read(content: bytes, to_train: bool) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns a file's meta and arrays. Refuses NaN or inf in the policy, or anywhere if `to_train`."""
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:  # a zip file: reading checks each CRC
        arrays = dict(archive)
    meta = json.loads(arrays.pop("meta").item())
    require(sorted(arrays) == meta["arrays"], "arrays are missing")
    bad = first_not_finite({name: x for name, x in arrays.items() if to_train or "policy/" in name})
    require(not bad, f"{bad} is not finite")
    meta["evaluations"] = [(step, x) for step, x in meta["evaluations"] if math.isfinite(x)]
    return meta, arrays


def first_intact(files: Iterable[Path], to_train: bool = False, quiet: bool = False) -> Checkpoint:
    for file in files:
        with reading(file):  # a file that cannot be opened may well be intact
            content = file.read_bytes()
        try:
            meta, arrays = read(content, to_train)
        except MemoryError:
            raise
        except Exception as error:
            if not quiet:
                warn(f"{file} is damaged ({error}); trying the one before.")
        else:
            return Checkpoint(*migrations.upgrade(meta, arrays))
    hint = "restore one from a copy, or start a new run"
    raise UsageError(f"the run has no such checkpoint that loads and is finite; {hint}.")


def to_resume(folder: Path, quiet: bool = False) -> Checkpoint | None:
    files = checkpoint_files(folder)
    return first_intact(files.values(), to_train=True, quiet=quiet) if files else None


def load_checkpoint(run_dir: str | Path, script: str | None, best: bool = False) -> Checkpoint:
    """Returns the newest checkpoint that loads, or the one with the best evaluation."""
    cpu.allocate_on_demand()  # as a policy may be loaded beside the run that trains it
    folder = Path(run_dir).expanduser()
    read_info(folder, script)
    files = checkpoint_files(folder)
    require(files, f"{folder} has no checkpoint; restore its checkpoints/, or train it with --resume.")
    latest = first_intact(files.values())
    if not best:
        return latest
    ranked = best_first(latest.meta["evaluations"])
    if latest.meta["format"] < 3:  # in which the first of equal scores is the best
        ranked = [step for step, _ in sorted(latest.meta["evaluations"], key=lambda pair: -pair[1])]
    when = "on its present task" if latest.meta["task_changes"] else "in training"
    require(ranked, f"{folder} was never evaluated {when}, so it has no best policy; leave out --best.")
    return first_intact(files[step] for step in ranked if step in files)
