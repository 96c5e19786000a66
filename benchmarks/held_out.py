"""Tasks that no default is tuned on. A default that is changed to mend one of them makes it worthless here.

python benchmarks/learning.py held-out --jobs 2
python benchmarks/held_out.py runs/held-out
python benchmarks/held_out.py --reference FingerSpin-v1    # repeats a run of Stable-Baselines3
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import zoo
from zoo import Task

TASKS = [
    # The score is that of `reference_score`, below.
    Task("sebulba_ppo", "CartpoleSwingup-v1", 200_000, 534),
    Task("sebulba_ppo", "BallInCupCatch-v1", 200_000, 259),
    Task("sebulba_ppo", "FingerSpin-v1", 200_000, 508),
    Task("sebulba_ppo", "BipedalWalker-v3", 300_000, 249),
    # That of PPO after 100k steps, in the zoo's benchmark.md.
    Task("sebulba_ppo", "MiniGrid-DoorKey-5x5-v0", 100_000, 0.964),
    Task("sebulba_ppo", "MiniGrid-Empty-Random-5x5-v0", 100_000, 0.968),
    Task("sac", "MiniGrid-Empty-Random-5x5-v0", 20_000, 0.968),
    Task("r2d2", "MiniGrid-Empty-Random-5x5-v0", 20_000, 0.968),  # not held out: it chose R2D2's --n-step
    # The env's reward_threshold in Gymnasium. A taxi that never picks anyone up scores -200.
    Task("sebulba_ppo", "FrozenLake8x8-v1", 300_000, 0.85),
    Task("sebulba_ppo", "Taxi-v3", 300_000, 8, floor=-200),
    Task("sac", "Taxi-v3", 40_000, 8, floor=-200),
    Task("r2d2", "Taxi-v3", 40_000, 8, floor=-200),
    # That of the baselines in gymnax's README.
    Task("anakin_ppo", "Catch-bsuite", 500_000, 1),
    Task("anakin_ppo", "UmbrellaChain-bsuite", 500_000, 1),
]


def reference_score(task: Task) -> float:
    """Of one seed of Stable-Baselines3's PPO under VecNormalize: its defaults, with the rollout in 8 envs."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

    makers: Any = [functools.partial(zoo.make_env, task.env_id, seed) for seed in range(8)]
    envs = VecNormalize(VecMonitor(DummyVecEnv(makers)))
    model = PPO("MlpPolicy", envs, n_steps=256, seed=0).learn(task.steps)
    envs.training = False
    scores, _ = evaluate_policy(model, envs, 48, return_episode_rewards=True)
    return float(np.mean(scores))


def main(folder: Path = Path("runs/held-out"), /, reference: str = "") -> None:
    """Prints a Markdown table, in which a task's floor is 0 and its reference score 1.

    Args:
        folder: of the suite's runs
        reference: train Stable-Baselines3 on this env of the suite instead, and print its score
    """
    if reference:
        print(reference_score({task.env_id: task for task in TASKS}[reference]))
    else:
        zoo.report(folder, TASKS)


if __name__ == "__main__":
    tyro.cli(main)
