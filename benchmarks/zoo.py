"""Scales the last evaluations of `learning.py zoo`: random play is 0, and the RL Baselines3 Zoo's score is 1.

python benchmarks/learning.py zoo --jobs 2
python benchmarks/zoo.py runs/zoo
"""

import functools
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import envpool
import gymnasium as gym
import numpy as np
import tyro

from speed import rows_of


class Task(NamedTuple):
    script: str
    env_id: str
    steps: int
    score: float  # from the zoo's benchmark.md: one run, tuned for this task, on an older version of the env
    floor: float | None = None  # the score that counts as 0, where random play is too bad to be that


SOLVED = 0.9  # the scaled score from which a task counts as solved
DQN_TASKS = [
    ("CartPole-v1", 50_000, 500),
    ("Acrobot-v1", 100_000, -77),
    ("LunarLander-v3", 100_000, 154),
    ("MountainCar-v0", 120_000, -101),
]
TASKS = [
    Task("sebulba_ppo", "Pendulum-v1", 100_000, -172),
    Task("sebulba_ppo", "MountainCar-v0", 1_000_000, -110),
    Task("sebulba_ppo", "Acrobot-v1", 1_000_000, -74),
    Task("sebulba_ppo", "LunarLander-v3", 1_000_000, 242),
    Task("sebulba_ppo", "LunarLanderContinuous-v3", 1_000_000, 271),
    Task("sebulba_ppo", "HalfCheetah-v5", 1_000_000, 5819),
    Task("sebulba_ppo", "Hopper-v5", 1_000_000, 2410),
    Task("sebulba_ppo", "Walker2d-v5", 1_000_000, 3479),
    Task("sebulba_ppo", "Ant-v5", 1_000_000, 1327),
    Task("sac", "Pendulum-v1", 20_000, -157),
    Task("sac", "MountainCarContinuous-v0", 50_000, 95),
    *(Task(script, *task) for script in ("sac", "r2d2") for task in DQN_TASKS),
]


class Pooled(gym.Env[Any, Any]):
    """One of envpool's envs as one of Gymnasium's."""

    def __init__(self, env_id: str, seed: int) -> None:
        self.pool: Any = envpool.make(env_id, "gymnasium", seed=seed)
        self.observation_space = self.pool.observation_space
        self.action_space = self.pool.action_space

    def reset(self, **_: Any) -> Any:
        return self.first_row(self.pool.reset()[0]), {}

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, _ = self.pool.step(np.array([action]))
        return self.first_row(obs), reward[0], terminated[0], truncated[0], {}

    def first_row(self, obs: Any) -> Any:
        return {key: x[0] for key, x in obs.items()} if isinstance(obs, dict) else obs[0]


def make_env(env_id: str, seed: int = 0) -> gym.Env[Any, Any]:
    if not env_id.endswith("-bsuite"):
        return gym.wrappers.FlattenObservation(Pooled(env_id, seed))
    import gymnax
    from gymnax.wrappers import GymnaxToGymWrapper

    return GymnaxToGymWrapper(*gymnax.make(env_id), seed=seed)


@functools.cache
def random_score(env_id: str, episodes: int = 100) -> float:
    total = 0.0
    with make_env(env_id) as env:
        env.action_space.seed(0)
        for seed in range(episodes):
            env.reset(seed=seed)
            ended = False
            while not ended:
                _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                total += float(reward)
                ended = terminated or truncated
    return total / episodes


def last_scores(folder: Path, task: Task) -> list[float]:
    """Of the seeds that have run to the end."""
    runs = sorted(folder.glob(f"{task.env_id}__{task.script}__*"))
    last_rows = [row for run in runs for row in rows_of(run, "eval/return")[-1:]]
    return [float(row["value"]) for row in last_rows if int(row["step"]) >= task.steps]


def shown(score: float) -> str:
    return f"{score:,.0f}" if abs(score) >= 10 else f"{score:.3g}"


def report(folder: Path, tasks: list[Task]) -> None:
    """Prints a Markdown table, and the median of each script and of the suite once it is complete."""
    print("| script | env | steps | each seed | floor | reference | scaled |\n" + "| --- " * 7 + "|")
    scaled = {}
    for task in tasks:
        cells = [f"`{task.script}`", task.env_id, f"{task.steps:,}", "not run", "", f"{task.score:,}", ""]
        if scores := last_scores(folder, task):
            floor = random_score(task.env_id) if task.floor is None else task.floor
            scaled[task] = (statistics.median(scores) - floor) / (task.score - floor)
            cells[3:5] = "; ".join(map(shown, scores)), shown(floor)
            cells[6] = f"{scaled[task]:.2f}"
        print(f"| {' | '.join(cells)} |")
    groups = {task.script: [other for other in tasks if other.script == task.script] for task in tasks}
    for name, group in (groups | {"all": tasks}).items():
        if all(task in scaled for task in group):
            median = statistics.median(scaled[task] for task in group)
            solved = sum(scaled[task] >= SOLVED for task in group)
            print(f"{name}: median {median:.2f}, {solved} of {len(group)} solved")


def main(folder: Path = Path("runs/zoo"), /) -> None:
    """Prints a Markdown table of the suite's runs in this folder."""
    report(folder, TASKS)


if __name__ == "__main__":
    tyro.cli(main)
