"""Times `sebulba_ppo.py --preset fast` and then Stable-Baselines3 to a training score on an Atari game.

    python benchmarks/race.py --env-id Breakout-v5 --score 20
    python benchmarks/race.py --env-id Breakout-v5 --score 20 --peer-steps 1000000

The clock starts with the process, and its compilation cache is empty. Run nothing else meanwhile.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tyro

from speed import cycle_ends, launched, ours, peer, rows_of, steady_speed

WINDOW = 30_000  # steps that a score is the mean of: about 40 games of Breakout
SAMPLE = 16_384  # steps for which the peer is timed under --peer-steps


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


def estimate(command: list[str], steps: int, score: float) -> Finish:
    with tempfile.TemporaryDirectory() as cache, launched(command, Path(cache)) as (process, folder):
        process.wait()
        return Finish(steps, steps / steady_speed(cycle_ends(folder)), score)


def main(
    env_id: str = "Breakout-v5",
    score: float = 20,
    seed: int = 1,
    minutes: float = 180,
    peer_steps: int | None = None,
) -> None:
    """Prints the steps and seconds that each side took.

    Args:
        env_id: one of envpool's Atari games
        score: of whole games in training
        seed: of both sides
        minutes: after which a side is stopped at the score that it has
        peer_steps: that the peer is known to need. It is then timed briefly, and its seconds are an estimate
    """
    both = f"--env-id {env_id} --seed {seed}"
    sides = {"--preset fast": run_until(ours("sebulba_ppo", f"{both} --preset fast"), score, 60 * minutes)}
    both += " --envpool --num-envs 8 --total-timesteps"
    if peer_steps:
        sides["SB3, estimated"] = estimate(peer("sb3_ppo", f"{both} {SAMPLE}"), peer_steps, score)
    else:
        sides["SB3"] = run_until(peer("sb3_ppo", f"{both} 10000000"), score, 60 * minutes)
    print(f"| {env_id} | score | steps | seconds |\n| --- | --- | --- | --- |")
    for name, finish in sides.items():
        remark = "" if finish.score >= score else f", short of {score:g}"
        print(f"| {name} | {finish.score:.1f}{remark} | {finish.steps:,} | {finish.seconds:,.0f} |")


if __name__ == "__main__":
    tyro.cli(main)
