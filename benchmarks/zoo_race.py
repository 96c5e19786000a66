"""Times our defaults and then the RL Baselines3 Zoo's tuned settings, to 0.9 of the zoo's score.

    python benchmarks/zoo_race.py --seeds 11 12 13

The clock starts with the process, and its compilation cache is empty. Run nothing else meanwhile.
"""

import math
import statistics
from pathlib import Path
from typing import NamedTuple

import tyro

import zoo
from race import Finish, run_until
from speed import ours, peer, rows_of

SHARE = 0.9  # of the way from random play to the zoo's score
EVALUATIONS = 20  # in the zoo's budget of steps, each of 10 episodes


class Race(NamedTuple):
    env_id: str
    algo: str  # the zoo's
    counterpart: str  # the script whose row in `zoo.TASKS` has that algorithm's budget and score
    script: str  # that races it


RACES = [
    Race("Pendulum-v1", "ppo", "sebulba_ppo", "sebulba_ppo"),
    Race("Pendulum-v1", "sac", "sac", "sac"),
    Race("Acrobot-v1", "dqn", "sac", "sebulba_ppo"),
]


def best_evaluation(folder: Path) -> float:
    return max((float(row["value"]) for row in rows_of(folder, "eval/return")), default=-math.inf)


def cell(finishes: list[Finish], score: float) -> str:
    """A run that ended short of the score would have taken longer."""
    return "; ".join(f"{'over ' * (finish.score < score)}{finish.seconds:,.0f}" for finish in finishes)


def times_sooner(our_runs: list[Finish], their_runs: list[Finish], score: float) -> float:
    """The median over seeds. A run of ours that ended short of the score counts as never getting there."""
    pairs = zip(our_runs, their_runs)
    return statistics.median(other.seconds / own.seconds if own.score >= score else 0 for own, other in pairs)


def main(seeds: tuple[int, ...] = (11, 12, 13)) -> None:
    """Prints each seed's seconds, and how many times sooner we are, as a geometric mean over the races."""
    print("| env | score | the zoo's | its seconds | ours | our seconds | sooner |\n" + "| --- " * 7 + "|")
    ratios = []
    for env_id, algo, counterpart, script in RACES:
        (task,) = (task for task in zoo.TASKS if (task.script, task.env_id) == (counterpart, env_id))
        score = SHARE * task.score + (1 - SHARE) * zoo.random_score(env_id)
        both = f"--env-id {env_id} --total-timesteps {task.steps} --eval-every {task.steps // EVALUATIONS}"
        own = [*ours(script, both), "--eval-episodes", "10", *["--deterministic"] * (script != "sac")]
        our_runs: list[Finish] = []
        their_runs: list[Finish] = []
        for seed in seeds:
            for runs, command in ((our_runs, own), (their_runs, peer("rl_zoo3", f"{both} --algo {algo}"))):
                runs.append(run_until([*command, "--seed", str(seed)], score, math.inf, best_evaluation))
        ratios.append(times_sooner(our_runs, their_runs, score))
        cells = [env_id, f"{score:,.0f}", algo.upper(), cell(their_runs, score)]
        cells += [f"`{script}`", cell(our_runs, score), f"{ratios[-1]:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"{math.prod(ratios) ** (1 / len(ratios)):.1f} times sooner")


if __name__ == "__main__":
    tyro.cli(main)
