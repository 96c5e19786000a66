"""Times what a user does with a finished run, beside Stable-Baselines3 (SB3) where it can do the same.

    python benchmarks/uses.py
    python benchmarks/uses.py saved --env-ids Pendulum-v1 --repeats 5

A figure is a median over new processes. Run nothing else meanwhile.
"""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

import tyro

from speed import ROOT

Command = list[str]
CALLS = """
import timeit
for obs in (space.sample(), np.stack([space.sample() for _ in range(256)])):
    act(obs)
    count, seconds = timeit.Timer(lambda: act(obs)).autorange()
    print(seconds / count)
"""
OUR_POLICY = """
import numpy as np, envpool
from cleanpod.sebulba_ppo import load_policy
space = envpool.make_spec(ENV_ID).gymnasium_observation_space
act = load_policy("run", deterministic=True)
"""
SB3 = """
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
is_atari = ENV_ID != "Pendulum-v1"
def make():
    if not is_atari:
        return make_vec_env(ENV_ID, 8)
    import ale_py
    name = ENV_ID.replace("-v5", "NoFrameskip-v4")
    return VecFrameStack(make_atari_env(name, 8), 4)
def new():
    return PPO("CnnPolicy" if is_atari else "MlpPolicy", make(), n_steps=128, batch_size=256, n_epochs=4)
"""
SB3_USES = {
    "train": "new().learn(1024).save('model')",
    "calls": f"""model = PPO.load('model')
space = model.observation_space
act = lambda obs: model.predict(obs, deterministic=True){CALLS}""",
    "--evaluate": """from stable_baselines3.common.evaluation import evaluate_policy
evaluate_policy(PPO.load('model'), make(), 16, deterministic=False)""",
    "export": """import torch
model = PPO.load('model')
obs = torch.zeros(1, *model.observation_space.shape)
torch.onnx.export(model.policy, (obs, True), 'sb3.onnx', dynamo=False)""",
    "resume": "PPO.load('model', make()).learn(1024, reset_num_timesteps=False).save('scratch')",
    "warm start": "model = new()\nmodel.set_parameters('model')\nmodel.learn(1024).save('scratch')",
}


def cleanpod(words: str, *more: str) -> Command:
    return [str(Path(sys.executable).with_name("cleanpod")), *words.split(), *more]


def run(command: Command) -> str:
    env = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks"), "JAX_COMPILATION_CACHE_DIR": "cache"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\nThat command failed. Are the extras bench and export installed?")
    return done.stdout


def seconds(command: Command) -> float:
    """Times a command, which may resume the folder `copy` or write to the folder `new`."""
    for name in ("copy", "new"):
        shutil.rmtree(name, ignore_errors=True)
    shutil.copytree("run", "copy")
    began = time.monotonic()
    run(command)
    return time.monotonic() - began


def print_row(name: str, rounds: list[list[float]], unit: str = "s") -> None:
    """Prints the median of each side, ours first. The ratio is taken within each round."""
    cells = [f"{statistics.median(side):.3g} {unit}" for side in zip(*rounds)]
    if len(cells) == 2:
        cells.append(f"{statistics.median(theirs / ours for ours, theirs in rounds):.2f}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def time_row(name: str, sides: list[Command], repeats: int) -> None:
    seconds(sides[0])  # which fills the cache
    print_row(name, [[seconds(side) for side in sides] for _ in range(repeats)])


def time_saved(env_id: str, repeats: int) -> None:
    def python(code: str) -> Command:
        return [sys.executable, "-c", f"ENV_ID = {env_id!r}{code}"]

    sizes = "--num-envs 8 --num-steps 128 --update-epochs 4 --num-minibatches 4 --eval-episodes 0"
    train = f"sebulba_ppo --env-id {env_id} {sizes} --total-timesteps 1024"
    run(cleanpod(f"{train} --run-dir run"))
    run(python(SB3 + SB3_USES["train"]))

    sides = python(OUR_POLICY + CALLS), python(SB3 + SB3_USES["calls"])
    calls = [[[1e3 * float(x) for x in run(side).split()] for side in sides] for _ in range(repeats)]
    for column, name in enumerate(["one call of a policy", "a batch of 256"]):
        print_row(f"{env_id}: {name}", [[side[column] for side in both] for both in calls], "ms")
    ours = {
        "--evaluate": "sebulba_ppo --evaluate run --eval-episodes 16",
        "export": "export run policy.onnx",
        "resume": "sebulba_ppo --resume copy --total-timesteps 2048",
        "warm start": f"{train} --init-from run --run-dir new",
    }
    for name, words in ours.items():
        time_row(f"{env_id}: {name}", [cleanpod(words), python(SB3 + SB3_USES[name])], repeats)


def time_plot(repeats: int) -> None:
    """Plots one short run, and one of 64 seeds with 100 rows for each tag."""
    for seeds, steps in ((1, 5_120), (64, 51_200)):
        shutil.rmtree("run", ignore_errors=True)
        sizes = f"--num-seeds {seeds} --total-timesteps {steps} --num-envs 4 --num-steps 128"
        run(cleanpod(f"anakin_ppo {sizes} --update-epochs 1 --run-dir run"))
        time_row(f"plot of {seeds} seed(s)", [cleanpod("plot run --output plot.png")], repeats)


def time_seats(repeats: int) -> None:
    """Evaluates each seat of a game against random play, with an empty compilation cache."""
    for script, env_id in (("anakin_ippo", "tasks:JaxTable"), ("sebulba_ippo", "tasks:Table")):
        for seats in (2, 20):
            shutil.rmtree("run", ignore_errors=True)
            flags = f"--env-id {env_id} --num-envs 4 --num-steps 16 --total-timesteps 64 --eval-episodes 0"
            run(cleanpod(f"{script} {flags} --run-dir run --env-kwargs", json.dumps({"seats": seats})))
            evaluate = cleanpod(f"{script} --evaluate run --env-id {env_id} --eval-episodes 20")
            rounds = []
            for _ in range(repeats):
                shutil.rmtree("cache")
                rounds.append([seconds(evaluate)])
            print_row(f"{script}: --evaluate with {seats} seats", rounds)


def main(
    parts: tuple[Literal["saved", "plot", "seats"], ...] = ("saved", "plot", "seats"),
    /,
    env_ids: tuple[str, ...] = ("Pendulum-v1", "Qbert-v5"),
    repeats: int = 3,
) -> None:
    """Prints a Markdown table.

    Args:
        parts: the uses of a saved policy, plots, or the evaluation of a game
        env_ids: for the first part: Pendulum-v1, or Atari games
        repeats: rounds of each row
    """
    print("| use | ours | SB3 | times faster |\n" + "| --- " * 4 + "|")
    for env_id in env_ids if "saved" in parts else ():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            time_saved(env_id, repeats)
    for part, timer in (("plot", time_plot), ("seats", time_seats)):
        if part in parts:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                timer(repeats)


if __name__ == "__main__":
    tyro.cli(main)
