"""Defines what `main` returns, and reports the outcome of --evaluate."""

import contextlib
import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..envs.host.base import HostEnv
from ..errors import UsageError
from ..flags.declared import BaseArgs
from ..machine import terminal
from ..play.evaluation import Evaluation, evaluate, means_of
from ..play.policy import Player
from .checkpoints import Checkpoint


class Result(NamedTuple):
    """Holds what `main` returns."""

    run_dir: Path
    steps: int
    eval_returns: list[float]  # the mean of each evaluation, oldest first


def evaluate_saved(args: BaseArgs, saved: Checkpoint, env: HostEnv, player: Player) -> Result:
    """Evaluates a saved policy and reports its scores, for --evaluate."""
    return report(args, saved.step, evaluate(args, env, player, Path(args.evaluate or ""), saved.step))


def report(args: BaseArgs, step: int, evaluation: Evaluation) -> Result:
    """Prints the outcome of --evaluate, and writes --episodes-csv."""
    scores = evaluation.scores
    episodes = list(evaluation.episodes)
    returns = [episode["return"] for episode in episodes]
    spread = {"standard deviation": np.std(returns, ddof=1)} if len(returns) > 1 else {}
    spread |= {"min": np.min(returns), "median": np.median(returns), "max": np.max(returns)}
    lines = [f"policy of step {step:,}, {args.eval_episodes} episodes"]
    lines += ["returns: " + ", ".join(f"{name} {x:.6g}" for name, x in spread.items())]
    lines += [f"{tag} {float(scores[tag])}" for tag in sorted(scores, key=lambda x: (x == "eval/return", x))]
    if args.episodes_csv:
        try:
            with open(args.episodes_csv, "x", encoding="utf-8", newline="") as file:
                writer = csv.DictWriter(file, list(means_of(episodes)))
                writer.writeheader()
                writer.writerows(episodes)
        except OSError as error:
            raise UsageError(
                f"cannot write {args.episodes_csv}: {error.strerror}; give another file."
            ) from None
    with contextlib.suppress(BrokenPipeError):  # `| head` has read enough
        terminal.show("\n".join(lines))
    return Result(Path(args.evaluate or ""), step, [float(scores["eval/return"])])
