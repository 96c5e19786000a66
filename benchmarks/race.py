"""Times `sebulba_ppo.py --preset fast` and then Stable-Baselines3 to a training score on an Atari game.

    python benchmarks/race.py --env-id Breakout-v5 --score 20

The clock starts with the process, and its compilation cache is empty. Run nothing else meanwhile.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tyro

from speed import cycle_ends, launched, ours, peer, rows_of

WINDOW = 30_000  # steps that a score is the mean of: about 40 games of Breakout


class Finish(NamedTuple):
    steps: int
    seconds: float
    score: float


def recent_score(returns: list[tuple[int, float]]) -> float:
    """The mean of the rows in the last WINDOW steps, once there have been so many."""
    if not returns or returns[-1][0] < WINDOW:
        return -float("inf")
    return statistics.mean(value for step, value in returns if step > returns[-1][0] - WINDOW)


def training_score(folder: Path) -> float:
    rows = rows_of(folder, "charts/episodic_return")
    return recent_score([(int(row["step"]), float(row["value"])) for row in rows])


def run_until(
    command: list[str], score: float, seconds: float, score_of: Callable[[Path], float] = training_score
) -> Finish:
    began, reached, running = time.monotonic(), -float("inf"), True
    with tempfile.TemporaryDirectory() as cache, launched(command, Path(cache)) as (process, folder):
        while running and reached < score and time.monotonic() - began < seconds:
            time.sleep(max(0.1, (time.monotonic() - began) / 200))  # as a long log takes long to read
            running = process.poll() is None
            reached = score_of(folder)
        return Finish(max(cycle_ends(folder), default=(0, 0))[0], time.monotonic() - began, reached)


def main(
    env_id: str = "Breakout-v5", score: float = 20, seeds: tuple[int, ...] = (4, 5, 6), minutes: float = 180
) -> None:
    """Prints the steps and seconds that each side took.

    Args:
        env_id: one of envpool's Atari games
        score: of whole games in training
        seeds: ours. The peer takes far longer, and runs on only the first
        minutes: after which a side is stopped at the score that it has
    """
    fast = ours("sebulba_ppo", f"--env-id {env_id} --preset fast")
    sb3 = peer("sb3_ppo", f"--env-id {env_id} --envpool --num-envs 8 --total-timesteps 10000000")
    sides = [*(("--preset fast", fast, seed) for seed in seeds), ("SB3", sb3, seeds[0])]
    print(f"| {env_id} | seed | score | steps | seconds |\n" + "| --- " * 5 + "|")
    for name, command, seed in sides:
        finish = run_until([*command, "--seed", str(seed)], score, 60 * minutes)
        reached = f"{finish.score:.1f}" + f", short of {score:g}" * (finish.score < score)
        print(f"| {name} | {seed} | {reached} | {finish.steps:,} | {finish.seconds:,.0f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
