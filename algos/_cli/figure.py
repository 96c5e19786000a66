"""Draws learning curves, or writes their points as a table."""

import itertools
import math
import re
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy import stats

from . import scores
from .curves import Group, Groups

BINS = 40  # points on a line
COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"  # Okabe and Ito's
TAGS = {
    "charts/episodic_return": "return in training",
    "charts/episodic_length": "episode length in training",
    "charts/SPS": "steps per second",
    "eval/return": "return in evaluation",
    "eval/length": "episode length in evaluation",
    "losses/approx_kl": "approximate KL divergence",
}
WORDS = {
    "lr": "learning rate",
    "ent": "entropy",
    "coef": "coefficient",
    "num": "number of",
    "vf": "value",
    "sebulba": "Sebulba",
    "anakin": "Anakin",
} | {name: name.upper() for name in ("ppo", "ippo", "pqn", "sac", "r2d2", "rnn", "gae", "kl", "td")}


def spelled_out(name: str) -> str:
    return " ".join(WORDS.get(word, word) for word in re.split("[-_/]", name))


def legend_of(setting: str) -> str:
    """Spells "sebulba_ppo --ent-coef 0.1" out as "Sebulba PPO, entropy coefficient 0.1"."""
    name, *flags = setting.split(" --")
    parts = [part.partition(" ") for part in flags]
    name = re.sub(r"^\w+", lambda word: spelled_out(word[0]), name)
    return ", ".join([name, *(f"{spelled_out(flag)} {value}".strip() for flag, _, value in parts)])


def lines_of(group: Group, axis: str) -> pd.DataFrame:
    """Returns each seed's means over bins of steps or seconds, joined by lines as far as that seed got."""
    grid = np.linspace(0, max(curve.points[axis].max() for curve in group.curves.values()) or 1, BINS + 1)
    lines = {}
    for seed, (points, _) in group.curves.items():
        bins = (points[axis] / grid[1]).round()
        sums = points[[axis, "value"]].mul(points.weight, axis=0).groupby(bins).sum()
        means = sums.div(points.weight.groupby(bins).sum(), axis=0)
        within = (bins.min() <= np.arange(len(grid))) & (np.arange(len(grid)) <= bins.max())
        lines[f"seed_{seed}"] = np.where(within, np.interp(grid, means[axis], means.value), np.nan)
    return pd.DataFrame(lines, grid)


def band(lines: pd.DataFrame) -> pd.DataFrame:
    """Returns the mean over seeds and its 95% interval by Student's t, where all seeds have a value."""
    mean = lines.mean(axis=1, skipna=False)
    margin = stats.t.ppf(0.975, lines.shape[1] - 1) * lines.sem(axis=1)
    ends = {"lowest": lines.min(axis=1), "highest": lines.max(axis=1)}
    return pd.DataFrame({"mean": mean, **ends, "interval_low": mean - margin, "interval_high": mean + margin})


def draw(
    groups: Groups, tag: str, wall_time: bool, size: tuple[float, float] | None, in_words: bool
) -> Figure:
    envs, names = map(dict.fromkeys, zip(*groups))
    axes = {"step": "environment steps"} | ({"seconds": "seconds"} if wall_time else {})
    columns = 2 if wall_time else min(len(envs), 4)
    rows = math.ceil(len(envs) * len(axes) / columns)
    width, height = size or (max(5.5, 3.3 * columns), 2.7 * rows + 0.4 + 0.2 * len(names))
    font = 9 if width / columns > 2.5 and height / rows > 2.5 else 7

    def wrapped(text: str, inches: float) -> str:
        return textwrap.fill(text, int(110 * inches / font) + 1).replace("$", r"\$")

    figure = Figure(figsize=(width, height), layout="constrained")
    handles = {}
    for index, (env, axis) in enumerate(itertools.product(envs, axes)):
        panel = figure.add_subplot(
            rows, columns, index + 1, sharey=figure.axes[-1] if axis == "seconds" else None
        )
        for number, name in enumerate(names):
            if group := groups.get((env, name)):
                line = band(lines_of(group, axis))
                colour = COLOURS[number % len(COLOURS)]
                style = ("-", "--", ":", "-.")[number % 4]  # for print in grey, and more lines than colours
                marker = "o" if line["mean"].count() == 1 else ""
                (handles[name],) = panel.plot(line["mean"], color=colour, linestyle=style, marker=marker)
                panel.fill_between(
                    line.index, line.interval_low, line.interval_high, color=colour, alpha=0.18, lw=0
                )
        panel.set_title(wrapped(env, 0.7 * width / columns), loc="left", fontsize=font + 1)
        panel.set_xlabel(axes[axis], fontsize=font)
        if index % columns == 0:
            meaning = TAGS.get(tag) or spelled_out(re.sub("^(charts|losses)/", "", tag))
            panel.set_ylabel(wrapped(meaning, 0.55 * height / rows), fontsize=font)
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.tick_params(labelsize=font)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.3)

    def label(name: str) -> str:
        counts = sorted({len(group.curves) for key, group in groups.items() if key[1] == name})
        seeds = " or ".join(map(str, counts)) + (" seed" if counts == [1] else " seeds")
        return wrapped(f"{legend_of(name) if in_words else name} ({seeds})", width - 0.4)

    has_band = any(len(group.curves) > 1 for group in groups.values())
    title = wrapped("mean over seeds, with its 95% confidence interval", width) if has_band else None
    options: Any = {"loc": "outside lower center", "fontsize": font, "title_fontsize": font, "frameon": False}
    figure.legend(handles.values(), list(map(label, handles)), title=title, **options)
    return figure


def save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # TrueType, as publishers refuse Type 3
        figure.savefig(path, dpi=300)


def write_points(groups: Groups, path: Path) -> None:
    """Writes the lines against steps, for others to draw beside their own."""
    lines = {key: lines_of(group, "step").dropna(how="all") for key, group in groups.items()}
    tables = {key: band(own).join(own).rename(index=round) for key, own in lines.items()}
    table = pd.concat(tables, names=["env", "name", "step"]).reset_index()
    path.write_text(scores.as_csv(table, digits=4), encoding="utf-8")
