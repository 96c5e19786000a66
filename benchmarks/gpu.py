"""Runs each script briefly with --preset gpu, and prints its steps/s, its limit and where its time goes.

    python benchmarks/gpu.py
    python benchmarks/gpu.py sebulba_ppo --flags '--num-actor-threads 2'

It takes under 10 minutes and needs no envpool. It leaves the preset out on a CPU, and for PQN.
"""

import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tyro

from speed import CNN, launched, ours, peer, r2d2_update_flops, rows_of, sac_flops, training_flops

ENDLESS = "--total-timesteps 2000000000"
GRID_CNN = [8 * 8 * 16 * 36, 1024 * 128, 128 * 3]  # multiplications in each layer of PQN
Flags = dict[str, Any]


def ppo_flops(flags: Flags, *networks: list[int]) -> float:
    return sum(2 * sum(layers) + flags["update_epochs"] * training_flops(layers) for layers in networks)


def mlps(inputs: int, actions: int) -> list[list[int]]:
    return [[inputs * 64, 64 * 64, 64 * outputs] for outputs in (actions, 1)]


def smax_layers(flags: Flags) -> list[int]:
    (torso,), size, (head,) = flags["hidden_sizes"], flags["recurrent_size"], flags["head_sizes"]
    return [132 * torso, 3 * size * (torso + size), 2 * size * head, 11 * head]


class Case(NamedTuple):
    env_id: str
    bare: str  # the peer that steps those envs alone
    flops: Callable[[Flags], float]  # of the products for one env step
    flags: str = ""


CASES = {
    "sebulba_ppo": Case("tasks:breakout", "random_vector_env", lambda f: ppo_flops(f, [*CNN, 512 * 5])),
    "sebulba_ppo_rnn": Case(
        "tasks:breakout", "random_vector_env", lambda f: ppo_flops(f, [*CNN, 4 * 128 * (516 + 128), 128 * 5])
    ),
    "anakin_ppo": Case("Breakout-MinAtar", "random_gymnax", lambda f: ppo_flops(f, *mlps(400, 3))),
    "anakin_pqn": Case(
        "Breakout-MinAtar", "random_gymnax", lambda f: ppo_flops(f, GRID_CNN) + 2 * sum(GRID_CNN)
    ),
    "anakin_ippo": Case("jaxmarl/smax_2s3z", "random_jax_team", lambda f: 5 * ppo_flops(f, smax_layers(f))),
    "sac": Case(
        "tasks:pendulum",
        "random_vector_env",
        lambda f: f["updates_per_step"] * sac_flops(3, 1, f["batch_size"]),
        "--learning-starts 1024",
    ),
    "sac-pixels": Case(
        "tasks:breakout",
        "random_vector_env",
        lambda f: (
            f["updates_per_step"] * f["batch_size"] * (training_flops(CNN) + 4 * sum(CNN)) + 2 * sum(CNN)
        ),
        "--learning-starts 512 --buffer-size 100000",
    ),
    "r2d2": Case(
        "tasks:breakout",
        "random_vector_env",
        lambda f: f["updates_per_step"] * r2d2_update_flops(f) + 2 * sum(CNN),
        "--learning-starts 512 --buffer-size 100000",
    ),
    "sebulba_ippo": Case("Foraging-8x8-2p-1f-v3", "random_teams", lambda f: 2 * ppo_flops(f, *mlps(11, 6))),
}


class Sample(NamedTuple):
    speed: float  # steps/s; NaN if too few cycles ended in time
    busy: list[float]  # the shares of the time in which the actors and the learner worked
    flags: Flags


def sample(command: list[str], cache: Path, seconds: float, most: float, tag: str = "charts/SPS") -> Sample:
    """Of `seconds` from the second cycle with this tag on, when all is compiled; within `most` in all."""
    deadline, ends = time.monotonic() + most, list[tuple[int, float]]()
    with launched(command, cache) as (process, folder):
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(1)
            ends = [(int(row["step"]), float(row["seconds"])) for row in rows_of(folder, tag)][1:]
            if ends and ends[-1][1] - ends[0][1] > seconds:
                break
        flags = json.loads((folder / "args.json").read_text()) if ends else {}
        if len(ends) < 2:
            return Sample(float("nan"), [], flags)
        (first, began), (last, ended) = ends[0], ends[-1]
        waits = (rows_of(folder, f"time/{side}_wait") for side in ("actor", "learner"))
        waited = [
            sum(float(r["value"]) for r in rows if first < int(r["step"]) <= last) for rows in waits if rows
        ]
        return Sample((last - first) / (ended - began), [1 - x / (ended - began) for x in waited], flags)


def row(name: str, own: Sample, env_speed: float, product_speed: float, overlap: bool) -> str:
    """Envs and products share a CPU, or Anakin's one device. Else the slower of the two is the limit."""
    shares = [own.speed / env_speed, own.speed / product_speed]
    cells = [max(shares) if overlap else sum(shares), *shares, *own.busy]
    texts = [f"{x:.0%}" for x in cells] + ["-"] * (5 - len(cells))
    return f"| {name} | {own.speed:,.0f} | {' | '.join(texts)} |"


def main(names: tuple[str, ...] = (), /, flags: str = "") -> None:
    """Measures scripts.

    Args:
        names: of scripts, or sac-pixels; by default all
        flags: for each of them, to try a setting
    """
    if set(names) - set(CASES):
        print(f"error: give scripts among {', '.join(CASES)}.", file=sys.stderr)
        sys.exit(2)
    ask = "import jax; print(jax.devices()[0].device_kind)"  # in a process of its own, which frees the GPU
    device = subprocess.check_output([sys.executable, "-c", ask], text=True).strip()
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch)
        gflops = sample(peer("matmul", ENDLESS), cache, 3, 15).speed
        print(f"{device}: {gflops:,.0f} GFLOP/s in one large float32 product\n")
        heads = ["script", "steps/s", "share of the limit", "envs", "products", "actors busy", "learner busy"]
        print(f"| {' | '.join(heads)} |\n{'| --- ' * len(heads)}|")
        for name in names or CASES:
            case = CASES[name]
            script = name.removesuffix("-pixels")
            preset = "" if device == "cpu" or script == "anakin_pqn" else "--preset gpu"
            command = ours(script, f"--env-id {case.env_id} {ENDLESS} {preset} {case.flags} {flags}")
            own = sample(command, cache, 10, 60, "losses/policy_norm")
            if math.isnan(own.speed):
                print(f"| {name} | under three cycles of learning in a minute |", flush=True)
                continue
            envs = f"--env-id {case.env_id} --num-envs {own.flags['num_envs']} {ENDLESS}"
            env_speed = sample(peer(case.bare, envs), cache, 3, 15).speed
            overlap = bool(preset) and "anakin" not in name
            print(row(name, own, env_speed, 1e9 * gflops / case.flops(own.flags), overlap), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
