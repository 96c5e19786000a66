"""Makes tables of final scores: by env, and over envs (Agarwal et al. 2021, arxiv.org/abs/2108.13264)."""

import html
import itertools
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from tabulate import tabulate

from cleanpod_utils.errors import warn

from .curves import WINDOW, Curve, Group, Groups

TAIL = 0.1  # a final score is the mean over this share of a run's steps
FEW = 5  # up to so many seeds are shown one by one
ENOUGH_SEEDS = 10  # with fewer, a bootstrap's 95% interval misses the truth far more than one time in twenty


class Cell(NamedTuple):
    text: str
    numbers: Mapping[str, float]  # for CSV, by the names of their columns


Table = list[dict[str, Any]]  # rows of texts, counts and Cells


def final(curve: Curve) -> float:
    tail = curve.points[curve.points.step >= (1 - TAIL) * curve.points.step.max()]
    return float(np.average(tail.value, weights=tail.weight))


def finals(group: Group) -> np.ndarray:
    return np.array(list(map(final, group.curves.values())))


def first_reaching(curve: Curve, threshold: float) -> pd.DataFrame:
    """Returns any first point at which the mean of the last WINDOW episodes reaches the threshold."""
    points = curve.points
    counts = np.r_[0, points.weight.cumsum()]
    excess = np.r_[0, ((points.value - threshold) * points.weight).cumsum()]
    starts = np.searchsorted(counts, counts[1:] - WINDOW, side="right") - 1
    reached = points[(starts >= 0) & (excess[1:] >= excess[starts])]
    return (reached if len(reached) else curve.stop[curve.stop.value >= threshold]).head(1)


def rounded(value: float, like: float) -> str:
    """Rounds to the place of the third digit of `like`."""
    places = 2 - math.floor(math.log10(abs(like))) if 0 < abs(like) < math.inf else 2
    return f"{value:,.{max(0, places)}f}"


def with_margin(name: str, value: float, margin: float, like: float) -> Cell:
    text = rounded(value, like) + ("" if np.isnan(margin) else f" ± {rounded(margin, like)}")
    return Cell("-" if np.isnan(value) else text, {name: value, f"{name}_margin": margin})


def mean_of(name: str, values: Any) -> Cell:
    """Returns the mean, with half the width of its 95% interval by Student's t."""
    values = pd.Series(values, dtype=float)
    return with_margin(
        name, values.mean(), stats.t.ppf(0.975, len(values) - 1) * values.sem(), values.abs().max()
    )


def by_env(groups: Groups, threshold: float | None, wall_time: bool) -> Table:
    rows: Table = []
    for (env, name), group in groups.items():
        scores = finals(group)
        ends = sorted({curve.points.step.max() for curve in group.curves.values()})
        each = [rounded(x, abs(scores).max()) for x in scores]
        shown = "; ".join(each) if len(each) <= FEW else f"{each[scores.argmin()]} to {each[scores.argmax()]}"
        row = {"env": env, "name": name, "seeds": len(group.curves.keys() | group.diverged)}
        if any(other.diverged for other in groups.values()):
            row["diverged"] = len(group.diverged)
        span = f"{ends[0]:,} to {ends[-1]:,}" if ends[1:] else f"{ends[0]:,}"
        row["steps"] = Cell(span, {"fewest_steps": ends[0], "steps": ends[-1]})
        row["final"] = mean_of("final", scores)
        row["each seed"] = Cell(shown, {f"seed_{seed}": x for seed, x in zip(group.curves, scores)})
        if threshold is not None:
            firsts = pd.concat(first_reaching(curve, threshold) for curve in group.curves.values())
            row[f"reached {threshold:g}"] = Cell(f"{len(firsts)} of {row['seeds']}", {"reached": len(firsts)})
            row["in steps"] = mean_of("in_steps", firsts.step)
            if wall_time:
                row["in seconds"] = mean_of("in_seconds", firsts.seconds)
        rows.append(row)
    return rows


def differences(groups: Groups) -> Table:
    """Makes Welch's test of each two settings on one env, if both have several seeds."""
    rows: Table = []
    scores = {key: finals(group) for key, group in groups.items() if len(group.curves) > 1}
    for ((env, name), ours), ((other_env, other), theirs) in itertools.combinations(scores.items(), 2):
        if env == other_env:
            gap = ours.mean() - theirs.mean()
            margin = p = np.nan
            if np.ptp(ours) or np.ptp(theirs):
                with warnings.catch_warnings(action="ignore"):  # of seeds that all have one score
                    test = stats.ttest_ind(ours, theirs, equal_var=False)
                margin, p = test.confidence_interval().high - gap, test.pvalue
            row: dict[str, Any] = {"env": env, "name": name, "against": other}
            row["difference"] = with_margin("difference", gap, margin, abs(np.r_[ours, theirs]).max())
            rows.append(row | {"p (Welch's t-test)": Cell(f"{p:.2g}".replace("nan", "-"), {"p": p})})
    return rows


def interquartile_mean(*scores: np.ndarray, axis: int = -1) -> np.ndarray:
    """Takes each env's scores, [..., seeds]. Each env weighs the same, however many seeds it has."""
    pooled = np.concatenate(scores, axis)
    weights = np.concatenate([np.full(x.shape[axis], 1 / x.shape[axis] / len(scores)) for x in scores])
    shares = weights[pooled.argsort(axis)].cumsum(axis).clip(0.25, 0.75)
    return 2 * (np.sort(pooled, axis) * np.diff(shares, prepend=0.25)).sum(axis)


def chance_of_winning(*scores: np.ndarray, axis: int = -1) -> np.ndarray:
    """Takes our scores on each env and then theirs, and gives our chance to win. A tie counts half."""
    pairs = zip(scores, scores[len(scores) // 2 :])
    return (np.mean([np.sign(x[..., :, None] - y[..., None, :]).mean((-2, -1)) for x, y in pairs], 0) + 1) / 2


def with_bootstrap(name: str, statistic: Callable[..., np.ndarray], scores: Sequence[np.ndarray]) -> Cell:
    """Returns its value, with a 95% interval if there are enough seeds to draw again within each env."""
    value = float(statistic(*scores))
    if min(map(len, scores)) < ENOUGH_SEEDS:
        return Cell(f"{value:.2f}", {name: value})
    with warnings.catch_warnings(action="ignore"):
        low, high = stats.bootstrap(
            scores, statistic, batch=100, method="percentile", rng=0
        ).confidence_interval
    return Cell(f"{value:.2f} ({low:.2f} to {high:.2f})", {name: value, "low": low, "high": high})


def over_envs(groups: Groups, ranges: Mapping[str, Sequence[float]] | None) -> list[Table]:
    """Compares the settings that have every env. `ranges` has the scores of each env that become 0 and 1."""
    envs, names = map(dict.fromkeys, zip(*groups))
    whole = [name for name in names if all((env, name) in groups for env in envs)]
    if len(envs) < 2 or len(whole) < (1 if ranges else 2):
        return []
    for name in names.keys() - whole:
        warn(f"{name} lacks some of the envs, so it has no score over all of them")
    scaled: dict[str, list[np.ndarray]] = {name: [] for name in whole}
    for env in envs:
        scores = [finals(groups[env, name]) for name in whole]
        low, high = ranges[env] if ranges else (min(map(min, scores)), max(map(max, scores)))
        for name, own in zip(whole, scores):
            scaled[name].append((own - low) / ((high - low) or 1))

    scale = "scaled by --ranges" if ranges else "from each env's worst run (0) to its best (1)"
    head = f"interquartile mean over {len(envs)} envs, {scale}"
    means = [
        {"name": x, head: with_bootstrap("interquartile_mean", interquartile_mean, scaled[x])} for x in whole
    ]
    duels = []
    for name, other in itertools.combinations(whole, 2):
        chance = with_bootstrap("probability", chance_of_winning, scaled[name] + scaled[other])
        duels.append({"name": name, "against": other, "probability of a higher score": chance})
    return [means, duels]


def as_csv(table: pd.DataFrame, digits: int) -> str:
    """Returns a table as CSV. A name that a spreadsheet would take for a formula gets a quote before it."""
    table = table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    return table.to_csv(index=False, lineterminator="\n", float_format=f"%.{digits}g")


def as_markdown(cell: str) -> str:
    """Keeps a name as text in its cell. An underscore within a word means nothing there."""
    cell = re.sub(r"[\\|`*~$\[\]]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", html.escape(cell, quote=False))
    return " ".join(cell.splitlines())


def formatted(table: Table, style: str) -> str:
    if style == "csv":
        cells = [
            [x.numbers if isinstance(x, Cell) else {head: x} for head, x in row.items()] for row in table
        ]
        columns = [pd.DataFrame(column) for column in zip(*cells)]
        return as_csv(pd.concat(columns, axis=1), digits=9).removesuffix("\n")
    rows = [
        list(table[0]),
        *([x.text if isinstance(x, Cell) else str(x) for x in row.values()] for row in table),
    ]
    if style == "markdown":
        rows.insert(1, ["---"] * len(rows[0]))
        return "\n".join("| " + " | ".join(map(as_markdown, row)) + " |" for row in rows)
    text = tabulate(rows, "firstrow", "latex" if style == "latex" else "simple", disable_numparse=True)
    return text.replace("±", r"$\pm$").replace("--", "-{}-") if style == "latex" else text
