"""Reads the curves of run folders, and groups them by env and setting."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from cleanpod_utils.errors import require, warn
from cleanpod_utils.files import read_json
from cleanpod_utils.run import history
from cleanpod_utils.run.record import early_stop

from . import settings

RETURN = "charts/episodic_return"
WINDOW = 20  # episodes whose mean must reach a threshold


class Curve(NamedTuple):
    points: pd.DataFrame  # step, seconds, value and weight, which is the number of episodes in the value
    stop: pd.DataFrame  # the evaluation that met --target-return, if the curve is of the return in training


class Group(NamedTuple):
    curves: dict[Any, Curve]  # by seed
    diverged: set[int]  # seeds


Groups = dict[tuple[str, str], Group]  # by env and setting, in the order of the arguments


class Run(NamedTuple):
    folder: Path
    setting: settings.Setting
    group: Group
    written: float  # when its logs last were


def find_folders(paths: Iterable[Path]) -> list[Path]:
    """Returns each run at or below the paths once, also through links."""
    found: dict[Path, Path] = {}
    for path in map(Path.expanduser, paths):
        seen: set[Path] = set()
        below = []
        for folder, children, files in os.walk(path, followlinks=True):
            if "args.json" in files:
                below.append(Path(folder))
            if "args.json" in files or Path(folder).resolve() in seen:
                children.clear()
            seen.add(Path(folder).resolve())
        found |= {folder.resolve(): folder for folder in sorted(below) or [path]}
    return list(found.values())


def usual_tag(folders: list[Path]) -> str:
    """Returns the tag to plot by default: that of evaluation if agents compete, and else that of training."""
    for folder in find_folders(folders):
        with contextlib.suppress(ValueError):
            if read_json(folder / "args.json").get("eval_opponent_policy", "self") != "self":
                return "eval/return"
    return RETURN


def read_curve(log: pd.DataFrame, prefix: str, tag: str, met_target: bool) -> Curve:
    """Reads one seed's curve, whose tags begin with `prefix`."""
    points = log[log.tag == prefix + tag].assign(weight=WINDOW)
    if tag.startswith(("charts/episodic_", "env/", "agent/")):
        counts = log[log.tag == prefix + history.EPISODES].groupby("step").value.last()
        points["weight"] = points.step.map(counts).fillna(2)  # before 0.4, episodes were not counted
    evaluations = log[log.tag == f"{prefix}eval/return"]
    return Curve(points, evaluations.tail(int(met_target and tag == RETURN)))


def read_run(folder: Path, tag: str, plotted: list[Path]) -> Run:
    setting = settings.read_setting(folder, plotted)
    flags = setting.saved
    log = pd.DataFrame(history.read_history(folder), columns=history.Row._fields)
    end = log.step.max()
    scores = list(log[log.tag == "eval/return"].value)
    met_target = bool(early_stop(scores, flags.get("target_return"), None))
    has_stopped = any([met_target, early_stop(scores, None, flags.get("patience"))])
    has_stopped |= history.STOPPED_EARLY in set(log[log.step == end].tag)
    budget = int(flags.get("total_timesteps") or 0)
    if end < budget and not has_stopped:
        warn(f"{folder} ends at step {end:,} of {budget:,}, so it counts as unfinished")
        setting = setting._replace(suffix=" (unfinished)")

    # A folder of Anakin may hold several seeds. One that has diverged logs no more losses.
    tags = pd.Series(log.tag.unique())
    prefixes = {int(seed): f"seed{seed}/" for seed in tags.str.extract(r"^seed(\d+)/")[0].dropna()}
    losses = log[log.tag.isin(tags[tags.str.contains("losses/")])]
    learning = " ".join(losses[losses.step == losses.step.max()].tag)
    diverged = {seed for seed, prefix in prefixes.items() if learning and prefix not in learning}

    if not any(prefix + tag in set(tags) for prefix in prefixes.values()):
        prefixes = {flags.get("seed", folder): ""}
    on_this_task = log[log.step > setting.first_step]
    curves = {seed: read_curve(on_this_task, prefix, tag, met_target) for seed, prefix in prefixes.items()}
    curves = {seed: curve for seed, curve in curves.items() if len(curve.points)}
    require(curves, f"its logs have no row with the tag {tag} on its present task")
    # The record's name has the time, which a copy of the folder keeps.
    times = [float(path.name.split(".")[3]) + log.seconds.max() for path in folder.glob(history.EVENTS)]
    written = max(times) if times else (folder / "metrics.csv").stat().st_mtime
    return Run(folder, setting, Group(curves, diverged), written)


def merge(runs: list[Run]) -> Group:
    """Joins one setting's runs, in the order of their seeds. Of two with one seed, the newer counts."""
    curves: dict[Any, Curve] = {}
    diverged: set[int] = set()
    for run in sorted(runs, key=lambda run: -run.written):
        diverged |= run.group.diverged - curves.keys()
        for seed, curve in run.group.curves.items():
            if curves.setdefault(seed, curve) is not curve:
                warn(f"left out seed {seed} of {run.folder}: a newer run of its setting has that seed")
    return Group(dict(sorted(curves.items(), key=lambda pair: f"{pair[0]!s:>12}")), diverged)


def read_groups(folders: list[Path], tag: str) -> Groups:
    runs = []
    found = find_folders(folders)
    for folder in found:
        try:
            runs.append(read_run(folder, tag, found))
        except Exception as error:  # whatever is wrong with one folder, the others are drawn
            warn(f"left out {folder}: {f'args.json lacks {error}' if type(error) is KeyError else error}")
    members = defaultdict(list)
    for run, label in zip(runs, settings.labels([run.setting for run in runs])):
        members[run.setting.env, label].append(run)
    return {key: merge(own) for key, own in members.items()}
