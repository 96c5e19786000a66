import importlib.metadata
import os
import shutil
import tempfile

import pytest

# Before JAX is imported. Workers and subprocesses inherit these, and so compile each program once.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# Short runs are mostly compiling. The tests of learning drop these.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # later ones have dropped this flag
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
OWN_CACHE = "JAX_COMPILATION_CACHE_DIR" not in os.environ
if OWN_CACHE:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="cleanpod-tests-")


def pytest_addoption(parser):
    parser.addoption("--every-script", action="store_true", help="run each lifecycle test on all scripts")


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        mark = item.get_closest_marker("by_default_on")
        return not mark or config.getoption("every_script") or item.callspec.params["script"] in mark.args

    items[:] = filter(wanted, items)


def pytest_configure():
    import jax

    import utils

    utils.tune_process()
    jax.devices()  # which fixes their number


def pytest_unconfigure():
    if OWN_CACHE:
        shutil.rmtree(os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
