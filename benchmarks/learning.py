"""Runs a named suite of learning runs, one after another. It skips finished runs and resumes the others.

python benchmarks/learning.py memory
python benchmarks/plot.py runs/memory/* --tag eval/return
"""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import tyro

ROOT = Path(__file__).resolve().parent.parent


class Experiment(NamedTuple):
    script: str
    env_ids: str
    flags: str = ""
    seeds: tuple[int, ...] = (1, 2, 3)
    name: str = ""  # by default the script's


def experiments() -> dict[str, list[Experiment]]:
    often = "--eval-every 5000 --eval-episodes 5"
    fast = f"--preset fast {often}"
    blind = "--sequence-length 4 --total-timesteps 6e4 --eval-every 5000"
    return {
        "sac": [
            Experiment("sac", "HalfCheetah-v5", f"{fast} --target-return 5000", (4, 5, 6), "sac_fast"),
            Experiment("sac", "Hopper-v5", f"{fast} --total-timesteps 1e5", (4, 5, 6), "sac_fast"),
            Experiment(
                "sac", "HalfCheetah-v5", "--total-timesteps 1e5 --eval-every 1e4 --eval-episodes 5", (1,)
            ),
        ],
        "memory": [
            Experiment("r2d2", "tasks:blind_cartpole", blind, name="stored_state"),
            Experiment(
                "r2d2", "tasks:blind_cartpole", f"{blind} --no-stored-state --burn-in 0", name="zero_state"
            ),
        ],
        "foraging": [
            Experiment(
                "sebulba_ippo",
                "Foraging-8x8-2p-1f-v3",
                "--target-return 0.95 --eval-episodes 200 --eval-every 1e5",
            ),
        ],
    }


def commands(suite: list[Experiment], folder: Path) -> Iterator[list[str]]:
    for script, env_ids, flags, seeds, name in suite:
        for env_id in env_ids.split():
            for seed in seeds:
                run_dir = folder / f"{env_id.replace(':', '_')}__{name or script}__{seed}"
                own = ["--env-id", env_id, "--seed", str(seed), "--exp-name", name or script]
                path = ROOT / "algos" / f"{script}.py"
                yield [str(path), *own, *shlex.split(flags), "--run-dir", str(run_dir), "--auto-resume"]


def run_suite(suite: list[Experiment], folder: Path) -> int:
    """The exit status. A run that fails does not hold up the others; one that is stopped ends the suite."""
    search_path = os.pathsep.join(filter(None, [str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]))
    failures = 0
    for command in commands(suite, folder):
        print(f"\npython {shlex.join(command)}", flush=True)
        with subprocess.Popen(
            [sys.executable, *command], env=os.environ | {"PYTHONPATH": search_path}
        ) as run:
            try:
                run.wait()
            except KeyboardInterrupt:  # which the run got too; it saves first
                run.wait()
                return 130
        if run.returncode > 128:
            return run.returncode
        failures += run.returncode != 0
    if failures:
        print(f"error: {failures} run(s) failed; see above, then repeat this command.", file=sys.stderr)
    return min(failures, 1)


def main(suite: str, /, runs: Path = Path("runs"), dry_run: bool = False) -> None:
    """Runs a suite.

    Args:
        suite: its name; a wrong one gets the list
        runs: where its folder goes
        dry_run: only print the commands
    """
    if suite not in (known := experiments()):
        print(f"error: there is no suite {suite!r}; give one of {', '.join(known)}.", file=sys.stderr)
        sys.exit(2)
    if dry_run:
        print(
            *(f"python {shlex.join(command)}" for command in commands(known[suite], runs / suite)), sep="\n"
        )
    else:
        sys.exit(run_suite(known[suite], runs / suite))


if __name__ == "__main__":
    tyro.cli(main)
