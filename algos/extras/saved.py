"""Opens the checkpoints of a saved run."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, get_type_hints

import jax
import numpy as np

from . import finite, flags, migration, observations, spaces, utils

# These belong to a launch, and are never restored from a folder.
LAUNCH_FLAGS = {"run_dir", "resume", "auto_resume", "evaluate", "best", "eval_seed", "episodes_csv"}
LAUNCH_FLAGS |= {"actor_device_ids", "learner_device_ids", "num_actor_threads", "worker_processes"}
LAUNCH_FLAGS |= {"coordinator", "num_processes", "process_id", "slurm", "join_timeout"}


class Checkpoint(NamedTuple):
    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def restore(self, template: Any) -> Any:
        """The saved state, in the structure of `template`."""
        wanted = utils.named_leaves(template)
        arrays = migration.in_layout_of(wanted, self.arrays)
        for name in sorted(wanted.keys() | arrays.keys()):
            saved, needed = (x[name].shape if name in x else "absent" for x in (arrays, wanted))
            utils.require(
                saved == needed,
                f"these flags change the saved shape of {name} from {saved} to {needed}; leave out "
                "those that change the network, the normalisers or the env, or start a new run.",
            )
        return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in wanted])

    def without(self, part: str) -> Self:
        return self._replace(arrays={k: x for k, x in self.arrays.items() if not k.startswith(f"{part}/")})

    def args(self, cls: Any) -> Any:
        return args_from(cls, self.meta["args"])

    def spaces(self) -> Any:
        return spaces.Spaces(**self.meta["spaces"])


def as_first_release_had(saved: dict[str, Any]) -> dict[str, Any]:
    """A run from before these flags keeps its network and its reading of its env. Only teams had masks."""
    reading = {"obs_layout": observations.FIRST_RULES, "action_mask": "team_reward" in saved}
    return reading | {"cross_q": False, "motion_gain": 0.0} | saved


def args_from(cls: Any, saved: dict[str, Any]) -> Any:
    """The dataclass `cls` from JSON. Flags that a fork has since added or dropped do no harm."""
    kinds, values = get_type_hints(cls), {}
    for name in {field.name for field in dataclasses.fields(cls) if field.init} & saved.keys() - LAUNCH_FLAGS:
        nested = dataclasses.is_dataclass(kinds[name]) and isinstance(saved[name], dict)
        values[name] = (
            args_from(kinds[name], saved[name]) if nested else flags.as_typed(saved[name], kinds[name])
        )
    return cls(**values)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise utils.UsageError(f"cannot read {path}: {error.strerror}. Give the folder of a run.") from None
    except ValueError as error:
        raise utils.UsageError(f"{path} is not a JSON object ({error}); mend it.") from None
    utils.require(isinstance(value, dict), f"{path} is not a JSON object; mend it or restore it from a copy.")
    return value


def read_info(folder: Path, script: str) -> dict[str, Any]:
    """`run.json`, once it is clear that this script can open the folder."""
    info = read_json(folder / "run.json")
    known = info.get("format") in range(1, utils.FORMAT + 1)
    utils.require(known, f"{folder} has format {info.get('format')}; upgrade cleanpod to open it.")
    owner = info.get("script")
    utils.require(owner == Path(script).stem, f"{folder} is a run of {owner}.py; open it with that script.")
    return info


def checkpoint_files(folder: Path) -> dict[int, Path]:
    """By step, newest first."""
    files = {int(p.stem[5:]): p for p in folder.glob("checkpoints/step_*.npz") if p.stem[5:].isdecimal()}
    return dict(sorted(files.items(), reverse=True))


def first_intact(files: Iterable[Path], to_train: bool = False, quiet: bool = False) -> Checkpoint:
    """A policy can be played without the rest of the state, but `to_train` all of it must be finite."""
    for file in files:
        try:
            with np.load(file, allow_pickle=False) as archive:  # a zip file: reading checks each CRC
                arrays = dict(archive)
            meta = json.loads(arrays.pop("meta").item())
            assert sorted(arrays) == meta["arrays"], "arrays are missing"
            bad = finite.first_bad({name: x for name, x in arrays.items() if to_train or "policy/" in name})
            assert not bad, f"{bad} is not finite"
            meta["evaluations"] = [(step, x) for step, x in meta["evaluations"] if math.isfinite(x)]
            return Checkpoint(meta, arrays)
        except Exception as error:
            if not quiet:
                print(f"warning: {file} is damaged ({error}); trying the one before.", file=sys.stderr)
    cure = "restore one from a copy, or start a new run"
    raise utils.UsageError(f"the run has no such checkpoint that loads and is finite; {cure}.")


def load_checkpoint(folder: str | Path, script: str, best: bool = False, quiet: bool = False) -> Checkpoint:
    """The newest checkpoint that loads, or the one with the best evaluation."""
    read_info(folder := Path(folder).expanduser(), script)
    files = checkpoint_files(folder)
    utils.require(files, f"{folder} has no checkpoint; restore its checkpoints/, or train it with --resume.")
    latest = first_intact(files.values(), quiet=quiet)
    if not best:
        return latest
    ranked = sorted(latest.meta["evaluations"], key=lambda step_and_return: -step_and_return[1])
    utils.require(ranked, f"{folder} was never evaluated, so it has no best policy; leave out --best.")
    return first_intact((files[step] for step, _ in ranked if step in files), quiet=quiet)


def to_evaluate(args: Any, script: str, template: Any) -> tuple[Any, int]:
    """The state that --evaluate names, and its step."""
    checkpoint = load_checkpoint(args.evaluate, script, args.best)
    return checkpoint.restore(template), checkpoint.meta["step"]


def report(args: Any, step: int, scores: Mapping[str, Any]) -> utils.Result:
    """Prints the outcome of --evaluate."""
    print(f"policy of step {step:,}, {args.eval_episodes} episodes")
    if "episodes" in scores:
        utils.extra("episode_table").report(scores["episodes"], args.episodes_csv)
    for tag in sorted(scores.keys() - {"episodes"}, key=lambda tag: (tag == "eval/return", tag)):
        print(tag, float(scores[tag]))
    return utils.Result(Path(args.evaluate), step, [float(scores["eval/return"])])
