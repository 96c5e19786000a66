import gc
import os
import shutil
import tempfile

import pytest

# Before JAX is imported. Workers and subprocesses inherit these, and so compile each program once.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# Short runs are mostly compiling. The tests of learning drop these.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
)
os.environ["PJRT_NPROC"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each core has a worker already
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
OWN_CACHE = "JAX_COMPILATION_CACHE_DIR" not in os.environ
if OWN_CACHE:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="cleanpod-tests-")


def pytest_configure():
    import jax
    from cleanpod import sebulba_ppo, utils

    utils.start(sebulba_ppo.Args(), sebulba_ppo.__file__)
    jax.devices()  # which fixes their number
    jax.config.update("jax_traceback_in_locations_limit", 0)  # pytest's stacks are deep
    gc.set_threshold(50_000)  # as a script does


def pytest_unconfigure():
    if OWN_CACHE:
        shutil.rmtree(os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="module")
def without_old_programs():
    """Many tests compile, and call no `main` that would see to this."""
    from cleanpod_utils.machine import cpu

    cpu.drop_old_programs()
