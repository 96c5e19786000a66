"""Reads the curves of run folders, and groups them by env and setting."""

import csv
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cleanpod_utils.errors import warn

# These change what is logged, or where a run is, but not what it learns.
BOOKKEEPING = """env_id exp_name seed num_seeds run_dir resume auto_resume evaluate best eval_seed
    episodes_csv eval_episodes eval_envs eval_every checkpoint_every chunk_cycles capture_video track
    wandb_project_name wandb_entity coordinator num_processes process_id slurm join_timeout actor_device_ids
    learner_device_ids num_actor_threads worker_processes"""
# What a run counts as having if it is older than these flags. Any other that it lacks counts as off.
IF_ABSENT: dict[str, Any] = {"preset": "textbook", "frame_stack": 1, "obs_layout": "auto"}


class Curve(NamedTuple):
    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray


Groups = dict[tuple[str, str], list[Curve]]  # (env, setting) -> a curve per seed


class Run(NamedTuple):
    folder: Path
    env: str
    name: str
    script: str
    flags: dict[str, str]  # those that make its setting, as JSON
    curves: dict[Any, Curve]  # by seed
    finished: bool


def read_points(folder: Path, tag: str) -> tuple[dict[str, Curve], float]:
    """The curves of a tag by their full tags, in any order of rows; and the last step of any tag."""
    points, last = defaultdict(list), 0.0
    with (path := folder / "metrics.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = csv.DictReader(file)
        try:
            if not {"step", "seconds", "tag", "value"} <= set(rows.fieldnames or ()):
                raise ValueError("its first line is not step,seconds,tag,value")
            for row in filter(lambda row: row["value"], rows):  # a live run's last row may be unfinished
                if row.get(None):
                    raise ValueError(f"line {rows.line_num} has more cells than the first")
                last = max(last, float(row["step"]))
                if re.sub(r"^seed\d+/", "", row["tag"]) == tag or row["tag"] == tag:
                    points[row["tag"]].append([float(row[key]) for key in ("step", "seconds", "value")])
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}: {error}; save it as UTF-8, with commas and decimal points") from None
    if len(points) > 1:
        points.pop(tag, None)  # their mean
    names = sorted(points, key=lambda name: (len(name), name))
    return {name: Curve(*np.array(sorted(points[name])).T) for name in names}, last


def read_curves(folder: Path, tag: str) -> list[Curve]:
    """One per seed: a folder of `anakin_ppo.py` may hold several."""
    return list(read_points(folder, tag)[0].values())


def read_object(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) | {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None


def read_run(folder: Path, tag: str) -> Run:
    flags, (by_tag, last) = IF_ABSENT | read_object(folder / "args.json"), read_points(folder, tag)
    flags.setdefault("action_mask", "team_reward" in flags)  # teams obeyed masks before there was a flag
    if not by_tag:
        raise ValueError(f"its metrics.csv has no row with the tag {tag}")
    curves = {}
    for name, curve in by_tag.items():
        own = re.match(r"seed(\d+)/", name)
        curves[int(own[1]) if own else flags.get("seed", folder)] = curve
    script = read_object(folder / "run.json").get("script", "") if (folder / "run.json").exists() else ""
    name = re.sub(rf"[\W_]*seed[\W_]?{flags.get('seed')}(?!\d)", "", str(flags.get("exp_name", ""))) or script
    setting = {k: json.dumps(x, sort_keys=True) for k, x in flags.items() if k not in BOOKKEEPING.split()}
    if not (finished := last >= (total := float(flags.get("total_timesteps") or 0))):
        warn(f"{folder} ends at step {last:,.0f} of {total:,.0f}, so it is kept apart as unfinished")
    return Run(folder, str(flags["env_id"]), name, script, setting, curves, finished)


def find_folders(paths: Iterable[Path]) -> list[Path]:
    """Each run at or below the paths, once."""
    found: dict[Path, Path] = {}
    for path in map(Path.expanduser, paths):
        below = [path] if (path / "args.json").exists() else [x.parent for x in path.rglob("args.json")]
        found |= {folder.resolve(): folder for folder in sorted(below) or [path]}
    return list(found.values())


def differing_flags(runs: list[Run]) -> set[str]:
    """Among the runs of one script on one env. Those that only follow from --preset go without saying."""
    values: dict[tuple[str, str, Any], set[str]] = defaultdict(set)
    for flag in {flag for run in runs for flag in run.flags}:
        for run in runs:
            values[flag, run.env, flag != "preset" and run.flags["preset"]].add(run.flags.get(flag, ""))

    def differ(seen: set[str]) -> bool:
        given = seen - {""}  # which stands for an older run that lacks the flag
        return len(given) > 1 or "" in seen and any(map(json.loads, given))

    return {flag for (flag, _, _), seen in values.items() if differ(seen)}


def label(run: Run, flags: set[str], runs: list[Run]) -> str:
    shared_name = any(other.name == run.name and other.script != run.script for other in runs)
    words = [f"{run.name} ({run.script})" if shared_name else run.name]
    for flag in sorted(flags & run.flags.keys()):
        value, spelled = json.loads(run.flags[flag]), flag.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{spelled}" if value else f"--no-{spelled}")
        else:
            text = " ".join(map(str, value)) if isinstance(value, list) else run.flags[flag]
            words.append(f"--{spelled} {value if isinstance(value, str) else text}")
    return " ".join(words) + ("" if run.finished else " (unfinished)")


def check_group(members: list[Run]) -> None:
    copies = [path for run in members for path in run.folder.glob("*.py.txt")]
    if len({hashlib.sha256(path.read_bytes()).digest() for path in copies}) > 1:
        warn(f"the script was changed between the runs {', '.join(str(run.folder) for run in members)}")
    ends = {run.folder: max(curve.steps[-1] for curve in run.curves.values()) for run in members}
    if min(ends.values()) < 0.9 * max(ends.values()):
        warn(f"one row has runs of other lengths: {', '.join(f'{x} ({n:,.0f})' for x, n in ends.items())}")


def read_groups(folders: list[Path], tag: str) -> Groups:
    runs = []
    for folder in find_folders(folders):
        try:
            runs.append(read_run(folder, tag))
        except (OSError, ValueError, KeyError, TypeError) as error:
            warn(f"left out {folder}: {f'args.json lacks {error}' if type(error) is KeyError else error}")
    flags = {
        name: differing_flags([x for x in runs if x.script == name]) for name in {x.script for x in runs}
    }
    members: dict[tuple[str, str], list[Run]] = defaultdict(list)
    for run in runs:
        members[run.env, label(run, flags[run.script], runs)].append(run)
    groups: Groups = {}
    for key, group in sorted(members.items()):
        check_group(group)
        by_seed: dict[Any, Curve] = {}
        for run in group:
            for seed, curve in run.curves.items():
                if by_seed.setdefault(seed, curve) is not curve:
                    warn(f"left out seed {seed} of {run.folder}: another run of its setting has that seed")
        groups[key] = list(by_seed.values())
    return groups
