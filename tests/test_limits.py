"""The memory that a run may count on, and the size of the compilation cache."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import cleanpod_utils as utils
import toy_envs
from cleanpod_utils.machine import limits
from harness import IN_JAX, QUICK, call, module_of


@pytest.mark.parametrize(
    ("line", "mount", "file"),
    [
        ("0::/slurm/job_7/step_0", "", "memory.max"),
        ("4:memory:/slurm/job_7/step_0", "memory", "memory.limit_in_bytes"),
    ],
)
def test_slurms_limit_is_found_in_a_group_above_the_process(line, mount, file):
    Path("proc/self").mkdir(parents=True)
    Path("proc/self/cgroup").write_text(f"7:cpu,cpuacct:/other\n{line}\n")
    (step := Path("sys/fs/cgroup", mount, "slurm/job_7/step_0")).mkdir(parents=True)
    (step / file).write_text("max\n")
    (step.parent / file).write_text("4000000000\n")
    assert limits.cgroup_limits(Path()) == [4_000_000_000]


def test_an_evaluation_of_many_episodes_holds_only_so_many_envs_at_a_time(monkeypatch):
    live, most = set(), []
    monkeypatch.setattr(toy_envs.Toy, "__init__", lambda env: (live.add(env), most.append(len(live)))[0])
    monkeypatch.setattr(toy_envs.Toy, "close", lambda env: live.remove(env))
    flags = "--env-id toy_envs:Toy-v0 --total-timesteps 128 --eval-episodes 250 --eval-envs 100"
    assert call("sebulba_ppo", f"{QUICK['sebulba_ppo']} {flags}").eval_returns == [7, 7]
    assert max(most) == 100 + 4 and not live


CACHING = """import jax, pathlib
from cleanpod_utils.machine import cpu
cpu.CACHE_BYTES = 20_000
cpu.cache_programs()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for n in range(20):
    jax.jit(lambda x: x + n)(1.0)
entries = list(pathlib.Path("cleanpod/compiled").glob("*-cache"))
assert 1 < len(entries) < 20 and sum(entry.stat().st_size for entry in entries) <= 20_000"""


def test_the_cache_is_bounded_outlives_an_interrupted_write_and_runs_can_share_it():
    Path("cleanpod/compiled").mkdir(parents=True)
    Path("cleanpod/compiled/half-cache").write_text("with no file of its time beside it")
    env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"} | {
        "XDG_CACHE_HOME": os.getcwd()
    }
    runs = [
        subprocess.Popen([sys.executable, "-c", CACHING], env=env, stderr=subprocess.PIPE) for _ in range(2)
    ]
    assert [(run.communicate()[1], run.returncode) for run in runs] == [(b"", 0)] * 2


@pytest.mark.parametrize("script", IN_JAX)
def test_anakins_sizes_are_held_against_the_accelerators_memory(script, monkeypatch):
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: {"bytes_limit": 1000})
    with pytest.raises(utils.UsageError, match="0.0 GB .*lower --num-seeds"):
        call(script, QUICK[script])


def test_an_allocation_that_fails_ends_with_the_flags_to_lower(capsys, monkeypatch):
    def main(args):
        jax.numpy.zeros((2**20, 2**25)).block_until_ready()

    monkeypatch.setattr(sys, "argv", ["script"])
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr("cleanpod_utils.machine.stops.owns_process", False)
    with pytest.raises(SystemExit, match="1"):
        utils.cli(main, module_of("anakin_pqn").Args, {})
    error = capsys.readouterr().err
    assert "lower --num-envs, --num-steps, --num-seeds" in error and "Traceback" not in error
