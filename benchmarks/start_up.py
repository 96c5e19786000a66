"""Times each script from its launch to its first env step and to the end of its first cycle.

    python benchmarks/start_up.py

The flags are the defaults, but the first evaluation is cut to one step, so that its row marks that step.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from speed import ROOT, rows_of

COMMANDS = [
    "sebulba_ppo.py --env-id CartPole-v1",
    "sebulba_ppo.py --env-id Breakout-v5",
    "anakin_ppo.py --env-id CartPole-v1",
    "sac.py --env-id HalfCheetah-v5",
    "r2d2.py --env-id Breakout-v5",
    "sebulba_ippo.py --env-id Foraging-8x8-2p-1f-v3",
]


def time_launch(command: list[str], cache: str) -> list[float]:
    """Seconds to the first step, and to the first logged cycle."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*command, "--eval-max-steps", "1", "--run-dir", folder]
        env, times, began = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}, [], time.monotonic()
        with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
            for tag in ("eval/return", "charts/SPS"):
                while not rows_of(Path(folder), tag):
                    if process.poll() is not None:
                        sys.exit(f"{subprocess.list2cmdline(command)} failed; see above.")
                    time.sleep(0.02)
                times.append(time.monotonic() - began)
            process.terminate()
    return times


def time_help(command: list[str]) -> float:
    began = time.monotonic()
    subprocess.run([*command, "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def main(repeats: int = 3) -> None:
    """Prints a table of seconds: with an empty compilation cache, and the medians with a full one.

    Args:
        repeats: launches with a full cache
    """
    if repeats < 1:
        print(f"error: --repeats is {repeats}; give 1 or more.", file=sys.stderr)
        sys.exit(2)
    print("| command | `--help` | first step | again | first cycle | again |\n" + "| --- " * 6 + "|")
    for line in COMMANDS:
        script, *flags = line.split()
        command = [sys.executable, str(ROOT / "algos" / script), *flags]
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (time_launch(command, cache) for _ in range(1 + repeats))
        step, cycle = map(statistics.median, zip(*warm))
        cells = [time_help(command), cold[0], step, cold[1], cycle]
        print(f"| `{line}` | {' | '.join(f'{seconds:.1f}' for seconds in cells)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
