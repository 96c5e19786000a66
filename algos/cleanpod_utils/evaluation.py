"""Plays whole episodes in host envs, and reports the outcome of --evaluate."""

import contextlib
import csv
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import logs, video
from .arrays import where
from .checkpoints import Checkpoint
from .envs.host import Envs, Episode, HostEnv, seed_for
from .errors import UsageError, no_exit_by_the_env
from .flags import RunArgs
from .policy import Player

Totals = dict[str, tuple[float, int]]  # for each tag, the sum of its values and their number


class Result(NamedTuple):
    """What `main` returns."""

    run_dir: Path
    steps: int
    eval_returns: list[float]  # the mean of each evaluation, oldest first


class Evaluation(NamedTuple):
    scores: dict[str, float]  # by their tags in the log
    episodes: Iterable[Episode]  # of each one: "return", "length" and the numbers in its last `info`


def early_stop(scores: list[float], target_return: float | None, patience: int | None) -> str:
    """Why a run with these evaluations stops, or ""."""
    if scores and target_return is not None and scores[-1] >= target_return:
        return f"reached --target-return {target_return:g}"
    if scores and patience and len(scores) - 1 - scores.index(max(scores)) >= patience:
        return f"no new best within --patience {patience}"
    return ""


def totals_of(episodes: Sequence[Episode]) -> Totals:
    totals: Totals = {}
    for episode in episodes:
        for tag, value in episode.items():
            total, count = totals.get(tag, (0.0, 0))
            totals[tag] = total + value, count + 1
    return totals


def means_of(shares: Sequence[Totals]) -> dict[str, float]:
    means = {}
    for tag in {tag: None for totals in shares for tag in totals}:
        pairs = [totals[tag] for totals in shares if tag in totals]
        means[tag] = sum(total for total, _ in pairs) / sum(count for _, count in pairs)
    return means


def with_short_tags(episode: Episode) -> Episode:
    """charts/episodic_return -> return, and agent/a/episodic_return -> agent/a/return."""
    return {re.sub(r"^(?:charts/|(agent/.*/))episodic_", r"\1", tag): x for tag, x in episode.items()}


def play(envs: Envs, player: Player, rngs: list[np.random.Generator], goes_on: Callable[[int], bool]) -> None:
    """Until each env's episode has ended. `goes_on` is asked before each step, with its number."""
    memory = player.blank_memory(len(rngs))
    reward = np.zeros(len(rngs), np.float32)
    steps = 0
    while envs.episodes.playing.any() and goes_on(steps):
        memory, action = player.choose(memory, envs.obs, reward, player.noise(rngs))
        step = envs.step(np.asarray(action))
        if player.reads_reward:
            reward = step.reward
        memory = where(step.terminated, player.memory, memory)  # at a lost life, as in training
        steps += 1


def evaluate(
    args: RunArgs,
    env: HostEnv,
    player: Player,
    folder: Path,
    step: int,
    stopped: Callable[[], bool] = lambda: False,
) -> Evaluation:
    """One episode in each of some new envs: taking the first episodes to end would favour short ones."""
    episodes: list[Episode] = []
    cut_off = 0

    def goes_on(steps: int) -> bool:
        if add_frame and envs.episodes.playing[0] and steps < args.eval_max_steps:
            add_frame(envs.render())
        return steps < args.eval_max_steps and not stopped()

    for first in range(0, args.eval_episodes, args.eval_envs):
        numbers = range(first, min(first + args.eval_envs, args.eval_episodes))
        is_filmed = args.capture_video and first == 0
        with no_exit_by_the_env(), contextlib.ExitStack() as stack:
            envs = stack.enter_context(
                env.for_evaluation([seed_for(args.seed, "eval", i) for i in numbers], is_filmed)
            )
            add_frame = stack.enter_context(video.recording(folder, step, envs.fps)) if is_filmed else None
            play(
                envs,
                player,
                [np.random.default_rng(seed_for(args.seed, "eval act", i)) for i in numbers],
                goes_on,
            )
        for row in np.flatnonzero(envs.episodes.playing):
            envs.episodes.end(row, {})  # it counts with what it has earned
            cut_off += 1
        episodes += map(with_short_tags, envs.episodes.take())
        if stopped():
            break
    scores = {f"eval/{tag}": mean for tag, mean in means_of([totals_of(episodes)]).items()}
    return Evaluation(scores | {"eval/cut_off": cut_off}, episodes)


def evaluate_saved(args: RunArgs, saved: Checkpoint, env: HostEnv, player: Player) -> Result:
    """All of --evaluate."""
    return report(args, saved.step, evaluate(args, env, player, Path(args.evaluate or ""), saved.step))


def report(args: RunArgs, step: int, evaluation: Evaluation) -> Result:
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
                writer = csv.DictWriter(file, list(totals_of(episodes)))
                writer.writeheader()
                writer.writerows(episodes)
        except OSError as error:
            raise UsageError(
                f"cannot write {args.episodes_csv}: {error.strerror}; give another file."
            ) from None
    with contextlib.suppress(BrokenPipeError):  # `| head` has read enough
        logs.show("\n".join(lines))
    return Result(Path(args.evaluate or ""), step, [float(scores["eval/return"])])
