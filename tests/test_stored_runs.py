"""Run folders that releases wrote still open, whole.

`stored/format_N.tar.xz` is from the release of that format: a8d62b8 for 1, and 23721b5 for 2. Beside the
folders, `runs.json` has what that release made of each: its flags, its last score, the actions of its
policies in some episodes, and the losses of one more cycle. To keep the archives small, most units of
each CNN were set to zero before training.
"""

import importlib
import json
import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

from harness import assert_one_curve, call, contents, series

STORED = Path(__file__).with_name("stored")
POLICIES = {
    "latest": {"deterministic": True},
    "best": {"deterministic": True, "best": True},
    "sampled": {"deterministic": False},
}


def index_of(archive):
    with tarfile.open(archive) as files:
        return json.load(files.extractfile("./runs.json"))


RUNS = {
    f"{archive.name.split('.')[0]}/{name}": run
    for archive in sorted(STORED.glob("*.tar.xz"))
    for name, run in index_of(archive).items()
}


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for archive in STORED.glob("*.tar.xz"):
        shutil.unpack_archive(archive, folder / archive.name.split(".")[0], filter="data")
    return folder


def as_arrays(tree):
    return {key: as_arrays(x) for key, x in tree.items()} if isinstance(tree, dict) else np.array(tree)


def as_numbers(actions):
    return np.hstack([np.ravel(x) for x in jax.tree.leaves(actions)])


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_acts_scores_and_learns_on_as_in_its_release(name, stored, capsys):
    run = RUNS[name]
    shutil.copytree(stored / name, "run")
    before = contents("run")
    for which, options in POLICIES.items():
        policy, actions = importlib.import_module(run["script"]).load_policy("run", **options), []
        for episode in run["episodes"]:
            policy.reset()
            actions += [policy(**as_arrays(step)) for step in episode]
        np.testing.assert_allclose(as_numbers(actions), as_numbers(run["actions"][which]), atol=1e-4)
    played = call(run["script"], f"--evaluate run --env-id {run['env_id']}")
    assert played.eval_returns == [pytest.approx(run["score"], rel=1e-3)]
    assert contents("run") == before

    call(run["script"], f"--resume run --env-id {run['env_id']} --total-timesteps 640")
    for tag, loss in run["next_losses"].items():
        if tag != "losses/policy_norm" or "format_1" not in name:  # where it counted the normaliser too
            assert dict(series("run", tag))[640] == pytest.approx(loss, rel=2e-3, abs=1e-5), tag
    assert ("replay restored" in capsys.readouterr().out) == ("--save-replay" in run["flags"])
    assert Path("run/metrics.csv").read_bytes().startswith(before[Path("run/metrics.csv")])
    assert_one_curve("run")
