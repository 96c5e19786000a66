"""Runs our scripts and their peers in turn on the same work, and prints steps/s, start-up and memory.

    python benchmarks/speed.py breakout cartpole --repeats 5

Every side is a process of its own that writes a `metrics.csv`. Run nothing else meanwhile.
"""

import contextlib
import csv
import json
import os
import shlex
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import tyro

ROOT = Path(__file__).resolve().parent.parent
WARM_UP = 0.25  # the share of a run that its speed leaves out


def ours(script: str, flags: str) -> list[str]:
    quiet = ["--eval-episodes", "0", "--checkpoint-every", "0"]
    return [sys.executable, str(ROOT / "algos" / f"{script}.py"), *flags.split(), *quiet]


def peer(name: str, flags: str, python: str = sys.executable) -> list[str]:
    return [python, str(ROOT / "benchmarks" / "peers.py"), name, *flags.split()]


CNN = [20 * 20 * 32 * 256, 9 * 9 * 64 * 512, 7 * 7 * 64 * 576, 3136 * 512]  # multiplications in each layer


def training_flops(layers: list[int]) -> int:
    """Of one sample's forward and backward pass. Its input needs no gradient."""
    return 2 * (3 * sum(layers) - layers[0])


def ppo_flops(*networks: list[int]) -> int:
    """Of the products that PPO needs for one env step: a forward pass, and 4 epochs."""
    return sum(2 * sum(layers) + 4 * training_flops(layers) for layers in networks)


def mlp_ppo_flops(inputs: int, actions: int) -> int:
    return ppo_flops(*([inputs * 64, 64 * 64, 64 * outputs] for outputs in (actions, 1)))


def sac_flops(inputs: int = 17, actions: int = 6, batch: int = 256) -> int:
    """Of one update, by default on HalfCheetah: the target, the critics, and the policy through those."""
    policy = [inputs * 256, 256 * 256, 256 * 2 * actions]
    critic = [(inputs + actions) * 256, 256 * 256, 256]
    target, through_critics = 2 * (sum(policy) + 2 * sum(critic)), 2 * 4 * sum(critic)
    return batch * (target + 2 * training_flops(critic) + training_flops(policy) + through_critics)


def cases(rejax_python: str) -> dict[str, dict[str, list[str]]]:
    """Case -> side -> command. Ratios are to the first side, and shares are of the side named limit."""
    breakout = "--env-id Breakout-v5 --num-envs 8 --total-timesteps 8192"
    cartpole = "--env-id CartPole-v1 --num-envs 4 --num-steps 128 --total-timesteps"
    pole_flops = mlp_ppo_flops(4, 2)

    def anakin(flags: str, chunk: int, flops: int) -> dict[str, list[str]]:
        """`chunk` is the default in a run of full length. The peer has tanh on every env."""
        return {
            "rejax": peer("rejax_ppo", flags, rejax_python),
            "anakin_ppo": ours("anakin_ppo", f"{flags} --no-relu --chunk-cycles {chunk}"),
            "limit": peer("limit", f"--flops {flops} --total-timesteps {2 * 10**11 // flops}"),
        }

    def teams(flags: str) -> dict[str, list[str]]:
        return {"limit": peer("random_teams", flags), "sebulba_ippo": ours("sebulba_ippo", flags)}

    def small_ppo(sizes: str) -> dict[str, list[str]]:
        flags = f"--env-id Pendulum-v1 --total-timesteps 163840 {sizes}"
        own = f"{flags} --hidden-sizes 64 64 --relu"
        return {
            "RLtools": peer("rltools_ppo", flags),
            "anakin_ppo": ours("anakin_ppo", f"{own} --env-id jax_pendulum:Pendulum"),
            "sebulba_ppo": ours("sebulba_ppo", f"{own} --env-backend gymnasium"),
        }

    small_sac = "--env-backend gymnasium --hidden-sizes 64 64 --batch-size 100 --learning-starts 100"
    pendulum = "--env-id Pendulum-v1 --total-timesteps 12288"
    remote = "--env-id tasks:remote_cartpole --num-envs 4 --num-steps 64 --total-timesteps 3072"
    remote += " --hidden-sizes 512 512 --update-epochs 10"
    busy = "--env-id tasks:busy_cartpole --num-envs 4 --num-steps 128 --total-timesteps 4096"
    blind = "--env-id tasks:blind_cartpole --total-timesteps 65536"
    minatar = "--env-id Breakout-MinAtar --num-envs 64 --num-minibatches 8 --total-timesteps 327680"
    pqn = "--env-id CartPole-v1 --num-envs 32 --num-steps 32 --num-minibatches 8 --total-timesteps 1024000"
    cheetah = "--env-id HalfCheetah-v5 --total-timesteps"
    return {
        "breakout": {
            "SB3 on envpool": peer("sb3_ppo", f"{breakout} --envpool"),
            "SB3": peer("sb3_ppo", breakout),
            "SB3 under autocast": peer("sb3_ppo", f"{breakout} --envpool --autocast"),
            "--no-bfloat16": ours("sebulba_ppo", f"{breakout} --no-bfloat16"),
            "sebulba_ppo": ours("sebulba_ppo", breakout),
            "limit": peer("limit", f"{breakout} --total-timesteps 2048 --flops {ppo_flops([*CNN, 512 * 5])}"),
        },
        "cartpole": {
            "SB3 on envpool": peer("sb3_ppo", f"{cartpole} 25600 --envpool"),
            "SB3": peer("sb3_ppo", f"{cartpole} 25600"),
            "sebulba_ppo on Gymnasium": ours("sebulba_ppo", f"{cartpole} 102400 --env-backend gymnasium"),
            "sebulba_ppo": ours("sebulba_ppo", f"{cartpole} 102400"),
            "limit": peer("limit", f"{cartpole} 102400 --flops {pole_flops}"),
        },
        "pendulum-4-envs": small_ppo("--num-envs 4 --num-steps 1024 --update-epochs 2 --num-minibatches 16"),
        "pendulum-64-envs": small_ppo("--num-envs 64 --num-steps 64 --update-epochs 10 --num-minibatches 64"),
        "pendulum-sac": {
            "RLtools": peer("rltools_sac", pendulum),
            "sac": ours("sac", f"{pendulum} {small_sac}"),
        },
        "rnn-cartpole": {
            "sb3-contrib": peer("sb3_recurrent_ppo", "--num-envs 16 --total-timesteps 16384"),
            "sebulba_ppo_rnn": ours("sebulba_ppo_rnn", f"{blind} --no-feed-action"),
        },
        "rnn-breakout": {script: ours(script, breakout) for script in ("sebulba_ppo", "sebulba_ppo_rnn")},
        "anakin-cartpole": anakin(f"{cartpole} 512000", 9, pole_flops),
        "anakin-16-seeds": anakin(f"{cartpole} 51200 --num-seeds 16", 3, 16 * pole_flops),
        "anakin-256-seeds": anakin(f"{cartpole} 10240 --num-seeds 256", 1, 256 * pole_flops),
        "anakin-minatar": anakin(minatar, 1, mlp_ppo_flops(400, 3)),
        "pqn-cartpole": {
            "rejax": peer("rejax_pqn", pqn, rejax_python),
            "anakin_pqn": ours("anakin_pqn", pqn),
        },
        "sac": {
            "SBX": peer("sbx_sac", f"{cheetah} 1600"),
            "SB3": peer("sb3_sac", f"{cheetah} 1200"),
            "sac": ours("sac", f"{cheetah} 2560 --learning-starts 100 --policy-frequency 1"),
            "limit": peer("limit", f"{cheetah} 512 --num-envs 4 --flops {sac_flops()}"),
        },
        "sac-strong": {  # not the same work: what a step of the preset costs beside one of SBX
            "SBX": peer("sbx_sac", f"{cheetah} 1600"),
            "--preset strong": ours("sac", f"{cheetah} 2560 --learning-starts 100 --preset strong"),
        },
        "r2d2-learner": {
            "limit": peer("matmul", "--total-timesteps 1280"),
            "r2d2": ours("r2d2", "--env-id Breakout-v5 --learning-starts 1024 --total-timesteps 3072"),
        },
        "split": {  # a learner about as slow as the envs, as overlap gives nothing where one side is all
            f"lag {lag}, {threads} thread(s)": ours(
                "sebulba_ppo",
                f"{remote} --policy-lag {lag} --num-actor-threads {threads}",
            )
            for threads in (1, 2)
            for lag in (0, 1)
        },
        "workers": {
            "1 thread": ours("sebulba_ppo", busy),
            "2 threads": ours("sebulba_ppo", f"{busy} --num-actor-threads 2"),
            "2 workers": ours("sebulba_ppo", f"{busy} --num-actor-threads 2 --worker-processes"),
        },
        "foraging": teams("--env-id Foraging-8x8-2p-1f-v3 --num-envs 128 --total-timesteps 98304"),
        "rware": teams("--env-id rware-tiny-2ag-v2 --num-envs 128 --total-timesteps 65536"),
    }


class Measurement(NamedTuple):
    speed: float  # steps/s, or GFLOP/s
    start_up: float  # seconds from launch to the end of the first cycle
    peak_mb: float


def rows_of(folder: Path, tag: str) -> list[dict[str, str]]:
    with contextlib.suppress(FileNotFoundError), (folder / "metrics.csv").open(newline="") as file:
        return [row for row in csv.DictReader(file) if row["tag"] == tag and row["value"]]
    return []


def cycle_ends(folder: Path) -> list[tuple[int, float]]:
    """(step, seconds) of each logged cycle."""
    return [(int(row["step"]), float(row["seconds"])) for row in rows_of(folder, "charts/SPS")]


def r2d2_update_flops(flags: dict[str, Any]) -> float:
    """Of the matrix products that the method needs on Breakout's 84 x 84 frames and 4 actions."""
    size, trained = flags["recurrent_size"], flags["sequence_length"]
    layers = [*CNN, 4 * size * (512 + 5 + size), 2 * size * size, 5 * size]
    forward = 2 * sum(layers)
    backward = training_flops(layers) - forward
    rows = flags["burn_in"] + trained + flags["n_step"]
    return flags["batch_size"] * (2 * rows * forward + trained * backward)


def learner_gflops(folder: Path) -> float:
    """Without a policy lag the actors wait for as long as the learner takes, replay and logs included."""
    flags = json.loads((folder / "args.json").read_text())
    updates = flags["num_envs"] * flags["num_steps"] * flags["updates_per_step"]
    waits = [float(row["value"]) for row in rows_of(folder, "time/actor_wait")[-3:]]
    return updates * r2d2_update_flops(flags) / statistics.mean(waits) / 1e9


def steady_speed(ends: list[tuple[int, float]]) -> float:
    """Leaves out the last cycle too: with a policy lag no acting runs beside it, which would flatter us."""
    first = next(end for end in ends if end[0] >= WARM_UP * ends[-1][0])
    return (ends[-2][0] - first[0]) / (ends[-2][1] - first[1])


@contextlib.contextmanager
def launched(command: list[str], cache: Path) -> Iterator[tuple[psutil.Popen, Path]]:
    """A side and its run folder. It is ended with the block; if it has failed by then, so does this."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        folder = Path(scratch, "run")
        search_path = os.pathsep.join(filter(None, [str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache), "PYTHONPATH": search_path}
        with psutil.Popen(
            [*command, "--run-dir", str(folder)], stdout=output, stderr=output, env=env
        ) as side:
            try:
                yield side, folder
            finally:
                if side.poll() is None:
                    for process in (*side.children(), side):
                        with contextlib.suppress(psutil.NoSuchProcess):
                            process.kill()
                elif side.returncode:
                    output.seek(0)
                    sys.exit(f"{output.read()}\n{shlex.join(command)} failed. Is the bench extra installed?")


def measure(command: list[str], cache: Path) -> Measurement:
    began, start_up, peak = time.monotonic(), 0.0, 0
    with launched(command, cache) as (process, folder):
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children()]))
            if not start_up and cycle_ends(folder):
                start_up = time.monotonic() - began
            time.sleep(0.1)
        speed = learner_gflops(folder) if command[1].endswith("r2d2.py") else steady_speed(cycle_ends(folder))
        return Measurement(speed, start_up or time.monotonic() - began, peak / 1e6)


def report(results: dict[str, list[Measurement]], unit: str = "steps/s") -> str:
    """A Markdown table of medians. A ratio is taken within each round, as a machine's speed drifts."""
    heads = ["side", unit, "ratio (range)", "share of the limit", "first cycle, s", "again, s", "peak MB"]
    lines = [f"| {' | '.join(heads)} |", "| --- " * len(heads) + "|"]

    def ratio(runs: list[Measurement], others: list[Measurement]) -> str:
        ratios = [run.speed / other.speed for run, other in zip(runs, others)]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})" if ratios else "-"

    for side, runs in results.items():
        cells = [
            side,
            f"{statistics.median(run.speed for run in runs):,.0f}",
            ratio(runs, next(iter(results.values()))),
            ratio(runs, results.get("limit", [])),
            f"{runs[0].start_up:.1f}",
            f"{statistics.median(run.start_up for run in runs[1:]):.1f}" if runs[1:] else "-",
            f"{max(run.peak_mb for run in runs):,.0f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def against(sides: dict[str, list[str]], baseline: Path) -> dict[str, list[str]]:
    """Our last side of a case, after the same command on another checkout's script."""
    name, (python, script, *flags) = [
        side for side in sides.items() if Path(side[1][1]).parent.name == "algos"
    ][-1]
    return {"baseline": [python, str(baseline / Path(script).name), *flags], name: sides[name]}


def main(
    names: tuple[str, ...] = (),
    /,
    repeats: int = 3,
    rejax_python: str = ".venv-rejax/bin/python",
    baseline: Path | None = None,
) -> None:
    """Compares speeds.

    Args:
        names: the cases to run; by default all
        repeats: rounds; the first starts with an empty compilation cache
        rejax_python: of a virtual environment with rejax, which needs an older gymnax than ours
        baseline: the algos folder of another checkout, to run in the place of the peers and limits
    """
    known = {
        name: against(sides, baseline) if baseline else sides for name, sides in cases(rejax_python).items()
    }
    if set(names) - set(known) or repeats < 1:
        print(f"error: give cases among {', '.join(known)}, and --repeats of at least 1.", file=sys.stderr)
        sys.exit(2)
    if any("rejax" in known[name] for name in names or known) and not shutil.which(rejax_python):
        print(f"error: there is no {rejax_python}; docs/benchmarks.md shows how to make it.", file=sys.stderr)
        sys.exit(2)
    for name in names or known:
        results: dict[str, list[Measurement]] = {side: [] for side in known[name]}
        unit = "GFLOP/s" if name == "r2d2-learner" else "steps/s"
        with tempfile.TemporaryDirectory() as caches:
            for _ in range(repeats):
                for number, (side, command) in enumerate(known[name].items()):
                    results[side].append(measure(command, Path(caches, str(number))))
                    print(f"{name}: {side}: {results[side][-1].speed:,.0f} {unit}", file=sys.stderr)
        print(f"\n{name}\n\n{report(results, unit)}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
