"""`cleanpod plot`: draws the learning curves of run folders, and prints their final scores."""

import sys
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np

from cleanpod_utils.files import read_json

from . import scores
from .curves import Groups, read_groups, usual_tag
from .figure import draw, save, write_points


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def read_ranges(path: Path, groups: Groups) -> dict[str, Any]:
    cure = 'give each env the scores that count as 0 and 1, as in {"Pong-v5": [-20.7, 14.6]}'
    try:
        given = read_json(path)
        ranges = {env: np.array(given[env], float).reshape(2) for env, _ in groups}
    except (OSError, ValueError, KeyError, TypeError) as error:
        fail(f"--ranges {path}: {f'it lacks {error}' if type(error) is KeyError else error}; {cure}.")
    if not all(-np.inf < low < high < np.inf for low, high in ranges.values()):
        fail(f"--ranges {path}: each range must rise; {cure}.")
    return ranges


def renamed(groups: Groups, labels: tuple[str, ...]) -> Groups:
    names = dict.fromkeys(name for _, name in groups)
    if not len(labels) == len(set(labels)) == len(names):
        fail(f"--labels needs {len(names)} different name(s), for: {'; '.join(names)}.")
    label_of = dict(zip(names, labels))
    for name, label in label_of.items():
        print(f"{label} is {name}", file=sys.stderr)
    return {(env, label_of[name]): group for (env, name), group in groups.items()}


def main(
    folders: list[Path],
    /,
    tag: str | None = None,
    output: Path = Path("curves.png"),
    threshold: float | None = None,
    wall_time: bool = True,
    format: Literal["markdown", "text", "latex", "csv"] = "markdown",
    ranges: Path | None = None,
    labels: tuple[str, ...] = (),
    size: tuple[float, float] | None = None,
) -> None:
    """Draws a line for each setting, the mean of its seeds, and prints tables of final scores.

    Args:
        folders: of runs, or with runs below them
        tag: what to draw; by default charts/episodic_return, or in a zero-sum game eval/return
        output: a PNG, PDF or SVG file, or a CSV file for the lines' points
        threshold: also print when the tag first reached this value
        wall_time: draw and tell seconds too; turn it off for runs that shared a machine
        format: of the tables
        ranges: a JSON file with two scores for each env, which count as 0 and 1 in a mean over envs
        labels: a name for each setting, in the order in which the folders are given
        size: the figure's width and height in inches
    """
    if output.suffix.lower() not in (".png", ".pdf", ".svg", ".csv"):
        fail(f"--output {output} must end in .png, .pdf, .svg or .csv.")
    if output.name.lower() == "metrics.csv":
        fail(f"--output {output} would be taken for a run's log; choose another name.")
    if size and not all(1 <= x <= 50 for x in size):
        fail("--size is the width and height in inches; give two numbers from 1 to 50.")
    tag = tag or usual_tag(folders)
    if not (groups := read_groups(folders, tag)):
        fail(f"no folder has a row of {tag}; give run folders, or another --tag.")
    groups = renamed(groups, labels) if labels else groups
    tables = [scores.by_env(groups, threshold, wall_time)]
    tables += scores.over_envs(groups, read_ranges(ranges, groups) if ranges else None)
    tables.append(scores.differences(groups))
    print(*(scores.formatted(table, format) for table in tables if table), sep="\n\n")
    try:
        if output.suffix.lower() == ".csv":
            write_points(groups, output)
        else:
            save(draw(groups, tag, wall_time, size, in_words=not labels), output)
    except OSError as error:
        fail(f"cannot write {output}: {error.strerror}; choose another --output.")
    print(f"wrote {output}, of {tag}", file=sys.stderr)
