"""Runs a named suite of learning runs. It skips finished runs and resumes the others.

python benchmarks/learning.py small --jobs 2
python benchmarks/learning.py small --match sac --dry-run
cleanpod plot runs/small
"""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, NoReturn

import tyro

import held_out
import zoo

ROOT = Path(__file__).resolve().parent.parent


class Experiment(NamedTuple):
    script: str
    env_ids: str
    flags: str = ""
    seeds: tuple[int, ...] = (1, 2, 3)
    name: str = ""  # by default the script's


def small_suite() -> list[Experiment]:
    """For a CPU. The longest runs come first, so that `--jobs` keeps every core busy."""
    brief = "--total-timesteps 1e5 --eval-every 5000 --eval-episodes 5"
    blind = "--sequence-length 4 --total-timesteps 6e4 --eval-every 5000"
    foraging = "--total-timesteps 3e5 --eval-episodes 200 --eval-every 1e5"
    return [
        # The published curve is the first tenth of a run, in which the learning rate hardly falls.
        Experiment("sac", "HalfCheetah-v5", brief),
        Experiment("anakin_ppo", "Breakout-MinAtar", "--num-seeds 3", (1,)),
        Experiment("sebulba_ippo", "rware-tiny-2ag-v2", "--no-anneal-lr"),
        Experiment("sac", "HalfCheetah-v5 Hopper-v5", f"--preset fast {brief}", (4, 5, 6), "sac_fast"),
        Experiment("sebulba_ippo", "Foraging-8x8-2p-1f-v3", foraging),
        Experiment("r2d2", "tasks:blind_cartpole", blind, name="stored_state"),
        Experiment(
            "r2d2", "tasks:blind_cartpole", f"{blind} --no-stored-state --burn-in 0", name="zero_state"
        ),
        Experiment("sac", "tasks:Catch", "--total-timesteps 3e4 --eval-every 2500 --eval-episodes 100"),
        Experiment("sebulba_ppo", "CartPole-v1"),
        Experiment("anakin_ppo", "CartPole-v1 Acrobot-v1 Pendulum-v1", "--num-seeds 8", (1,)),
    ]


def defaults_suite(tasks: list[zoo.Task]) -> list[Experiment]:
    """The defaults on these tasks and budgets, and on seeds that they were not tuned on."""
    flags = "--deterministic --eval-episodes 20 --eval-every 0 --total-timesteps"
    return [Experiment(task.script, task.env_id, f"{flags} {task.steps}", (11, 12, 13)) for task in tasks]


def cleanrl_suite() -> list[Experiment]:
    """CleanRL's settings, on tasks for which it has published scores."""
    flags = "--preset cleanrl --eval-episodes 0"
    return [Experiment("sebulba_ppo", "Hopper-v5 HalfCheetah-v5 CartPole-v1 Acrobot-v1", flags, (11, 12, 13))]


def presets_suite() -> list[Experiment]:
    """The presets that save steps or time, on seeds that they were not tuned on."""
    mujoco, seeds = "Hopper-v5 HalfCheetah-v5 Walker2d-v5 Ant-v5", (4, 5, 6)
    brief = "--total-timesteps 1e5 --eval-every 5000 --eval-episodes 5"
    return [
        Experiment("r2d2", "Breakout-v5", "--preset fast", name="r2d2_fast"),
        Experiment(
            "sebulba_ppo", "Breakout-v5", "--preset fast --total-timesteps 5e5", (4, 5, 6), "ppo_fast"
        ),
        Experiment("sebulba_ppo", "Pong-v5 Qbert-v5", "--preset fast --eval-episodes 0", (1,), "ppo_fast"),
        Experiment("sac", mujoco, f"--preset strong {brief}", seeds, "sac_strong"),
        Experiment("sac", mujoco, f"--preset fast {brief}", seeds, "sac_fast"),
    ]


def warm_suite() -> list[Experiment]:
    """In a flag, {folder} is the suite's and {seed} the run's."""
    common = "--env-backend gymnasium --eval-episodes 50"
    light = f"""{common} --env-kwargs '{{"g": 7}}' --total-timesteps 2e5"""
    heavy = f"{common} --total-timesteps 1e5 --eval-every 1e4"
    source = "--init-from {folder}/Pendulum-v1__light__{seed}"
    return [
        Experiment("sebulba_ppo", "Pendulum-v1", light, name="light"),
        Experiment("sebulba_ppo", "Pendulum-v1", heavy, name="heavy_from_scratch"),
        Experiment("sebulba_ppo", "Pendulum-v1", f"{heavy} {source}", name="heavy_from_light"),
    ]


def games_suite() -> list[Experiment]:
    """It needs mpe2."""
    spread, talk, tag = (
        f"mpe2.simple_{name}:parallel_env" for name in ("spread_v4", "speaker_listener_v4", "tag_v4")
    )
    brief = "--total-timesteps 3e5 --eval-every 3e5 --eval-episodes 200 --num-actor-threads 1"
    continuous = f"""{brief} --env-kwargs '{{"continuous_actions": true}}'"""
    return [
        Experiment("sebulba_ippo", f"{tag} {spread} {talk}", brief),
        Experiment("sebulba_ippo", f"{spread} {talk}", continuous, name="continuous"),
    ]


def pqn_suite() -> list[Experiment]:
    return [
        Experiment("anakin_pqn", "Breakout-MinAtar Asterix-MinAtar", "--eval-episodes 100", (11, 12, 13)),
        Experiment("anakin_pqn", "CartPole-v1 Acrobot-v1", "--num-seeds 3 --eval-episodes 100", (11,)),
    ]


def teams_suite() -> list[Experiment]:
    """The defaults of `anakin_ippo.py`. A target ends a run, and changes nothing before that."""
    seeds = 11, 12, 13
    until = "--eval-episodes 200 --eval-every 1e5 --target-return"
    memory = "MemoryChain-bsuite tasks:BlindCartPole"
    brief = "--eval-episodes 100 --total-timesteps"
    return [
        Experiment("anakin_ippo", "jaxmarl/smax_2s3z", f"{until} 1.9", seeds, "ippo"),
        Experiment("anakin_ippo", "jaxmarl/smax_2s3z", f"{until} 1.9 --centralized-critic", seeds, "mappo"),
        Experiment(
            "anakin_ippo", "jaxmarl/MPE_simple_spread_v3", f"{brief} 2e6 --eval-every 0", (14, 15, 16)
        ),
        Experiment("anakin_ippo", "jumanji/LevelBasedForaging-v0", f"{until} 0.97", seeds),
        Experiment("anakin_ippo", "jaxmarl/overcooked jaxmarl/hanabi", f"{brief} 1.2e6", seeds),
        Experiment("anakin_ippo", memory, f"{brief} 5e5 --num-seeds 3", (11,), "gru"),
        Experiment("anakin_ippo", memory, f"{brief} 5e5 --num-seeds 3 --cell none", (11,), "none"),
    ]


def self_play_suite() -> list[Experiment]:
    seeds, many = (11, 12, 13), "--eval-episodes 1000"
    return [
        Experiment("anakin_ippo", "pgx/tic_tac_toe pgx/kuhn_poker", f"{many} --eval-every 0", seeds),
        Experiment(
            "anakin_ippo", "pgx/connect_four", f"{many} --total-timesteps 1e7 --target-return 0.92", seeds
        ),
        Experiment("sebulba_ippo", "classic/tictactoe-v3", f"{many} --eval-every 0", seeds),
    ]


def memory_suite() -> list[Experiment]:
    recall = "--total-timesteps 2e5 --eval-episodes 100"
    return [
        Experiment("sebulba_ppo_rnn", "popgym:popgym-RepeatPreviousEasy-v0 tasks:blind_cartpole"),
        Experiment("sebulba_ppo_rnn", "tasks:Recall", recall),
        Experiment("sebulba_ppo_rnn", "Hopper-v5", "--total-timesteps 3e5"),
        Experiment("sebulba_ppo", "popgym:popgym-RepeatPreviousEasy-v0 tasks:blind_cartpole"),
        Experiment("sebulba_ppo", "tasks:Recall", recall),
    ]


def kinds_suite() -> list[Experiment]:
    """Columns of defaults that the other suites leave out, each on a task that a CPU can afford."""
    catch = "--total-timesteps 5e4 --eval-every 1e4 --eval-episodes 100"
    return [
        Experiment("sebulba_ippo", "tasks:pendulum_pair"),
        Experiment("sebulba_ippo", "tasks:catch_pair", catch),
        Experiment("anakin_ppo", "tasks:jax_catch", catch),
        Experiment("sebulba_ppo_rnn", "tasks:Catch", catch),
        Experiment("sebulba_ppo_rnn", "tasks:Catch", f"--preset fast {catch}", name="rnn_fast"),
    ]


def jax_suite() -> list[Experiment]:
    """One task of each suite that is an extra."""
    brief = "--total-timesteps 1e6 --num-envs 64 --num-steps 32 --eval-every 2e5 --eval-max-steps 1000"
    return [
        Experiment("anakin_ppo", "craftax/Craftax-Classic-Symbolic-v1 jumanji/Game2048-v1", brief, (1,)),
        Experiment("anakin_ppo", "playground/CartpoleBalance", brief, (1,)),
    ]


def gpu_suite() -> list[Experiment]:
    """Each script's --preset gpu with its own budget, until it has the score that its defaults reach."""
    tasks = [
        ("sebulba_ppo", "CartPole-v1", 500, 1e5),
        ("sebulba_ppo_rnn", "tasks:blind_cartpole", 500, 1e5),
        ("anakin_ppo", "CartPole-v1", 500, 1e5),
        ("sac", "Pendulum-v1", -175, 2e3),
        ("r2d2", "CartPole-v1", 475, 1e4),
        ("sebulba_ippo", "Foraging-8x8-2p-1f-v3", 0.99, 1e5),
    ]
    flags = "--preset gpu --eval-episodes 20 --target-return {} --eval-every {}"
    return [Experiment(script, env_id, flags.format(score, every)) for script, env_id, score, every in tasks]


ATARI_57 = """Alien Amidar Assault Asterix Asteroids Atlantis BankHeist BattleZone BeamRider Berzerk Bowling
    Boxing Breakout Centipede ChopperCommand CrazyClimber Defender DemonAttack DoubleDunk Enduro FishingDerby
    Freeway Frostbite Gopher Gravitar Hero IceHockey Jamesbond Kangaroo Krull KungFuMaster MontezumaRevenge
    MsPacman NameThisGame Phoenix Pitfall Pong PrivateEye Qbert Riverraid RoadRunner Robotank Seaquest Skiing
    Solaris SpaceInvaders StarGunner Surround Tennis TimePilot Tutankham UpNDown Venture VideoPinball
    WizardOfWor YarsRevenge Zaxxon"""
MUJOCO = """Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum Pusher
    Reacher Swimmer Walker2d"""


def full_suite() -> list[Experiment]:
    """For a GPU: every script's defaults."""
    atari, mujoco = (" ".join(f"{name}-v5" for name in names.split()) for names in (ATARI_57, MUJOCO))
    return [
        Experiment("sebulba_ppo", f"{mujoco} {atari}"),
        Experiment("sac", mujoco),
        Experiment("r2d2", atari),
    ]


SUITES = {
    "small": small_suite(),
    "zoo": defaults_suite(zoo.TASKS),
    "held-out": defaults_suite(held_out.TASKS),
    "cleanrl": cleanrl_suite(),
    "presets": presets_suite(),
    "warm": warm_suite(),
    "games": games_suite(),
    "pqn": pqn_suite(),
    "teams": teams_suite(),
    "self-play": self_play_suite(),
    "memory": memory_suite(),
    "kinds": kinds_suite(),
    "jax": jax_suite(),
    "gpu": gpu_suite(),
    "full": full_suite(),
}


def commands(suite: list[Experiment], folder: Path, match: str = "") -> Iterator[list[str]]:
    for script, env_ids, flags, seeds, name in suite:
        for env_id in env_ids.split():
            for seed in seeds:
                run_dir = folder / f"{re.sub('[:/]', '_', env_id)}__{name or script}__{seed}"
                own = ["--env-id", env_id, "--seed", str(seed), "--exp-name", name or script]
                path = ROOT / "algos" / f"{script}.py"
                own += [
                    x.replace("{folder}", str(folder)).replace("{seed}", str(seed))
                    for x in shlex.split(flags)
                ]
                if match in run_dir.name or match == script:
                    yield [str(path), *own, "--run-dir", str(run_dir), "--auto-resume"]


def run_all(runs: list[list[str]], jobs: int = 1) -> int:
    """The exit status. A run that fails does not hold up the others; one that is stopped ends the suite."""
    search_path = os.pathsep.join(filter(None, [str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path}
    if jobs > 1:  # each takes its share of XLA's threads
        threads = str(max(1, (os.cpu_count() or 1) // jobs))
        environment = {"PJRT_NPROC": threads} | environment
    stops: list[int] = []  # exit statuses that tell of a signal
    started: list[subprocess.Popen[str]] = []
    starting = threading.RLock()

    def run(command: list[str]) -> bool:
        with starting:
            if stops:
                return False
            print(f"python {shlex.join(command)}", flush=True)
            held: int | None = subprocess.PIPE if jobs > 1 else None  # so that outputs do not mix
            # In its own session, Ctrl-C reaches a run only through `stop`: a second signal would kill it.
            process = subprocess.Popen(
                [sys.executable, *command],
                env=environment,
                stdout=held,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            )
            started.append(process)
        print(process.communicate()[0] or "", flush=True)
        if process.returncode > 128:
            stops.append(process.returncode)
        return process.returncode == 0

    def stop(number: int, _: object) -> None:
        with starting:
            stops.append(128 + number)
            for process in started:
                process.terminate()  # it saves first

    names = [name for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    before = {number: signal.signal(number, stop) for number in (getattr(signal, name) for name in names)}
    try:
        with ThreadPoolExecutor(jobs) as pool:
            failed = [command[-2] for command, good in zip(runs, pool.map(run, runs)) if not good]
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if failed and not stops:
        print(f"error: {', '.join(failed)} failed; see above, then repeat this command.", file=sys.stderr)
    return stops[0] if stops else int(bool(failed))


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def main(
    suite: str, /, match: str = "", jobs: int = 1, runs: Path = Path("runs"), dry_run: bool = False
) -> None:
    """Runs a suite.

    Args:
        suite: one that docs/benchmarks.md lists
        match: only the runs of this script, or with this text in their <env>__<name>__<seed>
        jobs: runs at a time; on a CPU, one per core does the most
        runs: where the suite's folder goes
        dry_run: only print the commands
    """
    if suite not in SUITES:
        fail(f"there is no suite {suite!r}; give one of {', '.join(SUITES)}.")
    if jobs < 1:
        fail(f"--jobs is {jobs}; give 1 or more.")
    if not (chosen := list(commands(SUITES[suite], runs / suite, match))):
        fail(f"no run of the {suite} suite matches {match!r}; --dry-run without --match lists them.")
    if dry_run:
        print(*(f"python {shlex.join(command)}" for command in chosen), sep="\n")
    else:
        sys.exit(run_all(chosen, jobs))


if __name__ == "__main__":
    tyro.cli(main)
