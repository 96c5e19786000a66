"""Run folders that releases wrote still open, whole.

`stored/format_N.tar.xz` is from the release of that format: a8d62b8 for 1, 23721b5 for 2, 74e20fa for 3 and
d099365 for 4.
Beside the folders, `runs.json` has what that release made of each: its flags, its last score, and the actions
of its policies in some episodes. To keep the archives small, most units of
each CNN were set to zero before training. `ppo_warm` began from `ppo`, and `ippo_opponents` from the policies
that it plays against.
"""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
from cleanpod_command import export

import cleanpod_utils as utils
from cleanpod_utils.run import checkpoints, replay_file
from harness import QUICK, assert_one_curve, call, contents, examples, latest, module_of, series, settled

STORED = Path(__file__).with_name("stored")
GONE = r"--(noise-colour \S+|hold-every \S+|no-norm-per-agent|magnify-rare)"  # flags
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


@pytest.mark.releases
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_acts_and_scores_as_in_its_release_and_learns_on(name, stored, capsys):
    run = RUNS[name]
    shutil.copytree(stored / name, "run")
    Path("ippo_own_policies").symlink_to(stored / "format_3/ippo_own_policies")
    before = contents("run")
    for which, options in POLICIES.items():
        policy, actions = module_of(run["script"]).load_policy("run", **options), []
        for episode in run["episodes"]:
            policy.reset()
            actions += [policy(**as_arrays(step)) for step in episode]
        np.testing.assert_allclose(as_numbers(actions), as_numbers(run["actions"][which]), atol=1e-4)
    played = call(run["script"], f"--evaluate run --env-id {run['env_id']}")
    assert played.eval_returns == [pytest.approx(run["score"], rel=1e-3)]
    warm = f"--env-id {run['env_id']} {re.sub(GONE, '', run['flags'])} --init-from run --target-return -1e9"
    assert call(run["script"], warm).eval_returns == played.eval_returns
    assert contents("run") == before

    call(run["script"], f"--resume run --env-id {run['env_id']} --total-timesteps 640")
    said = capsys.readouterr()
    assert ("replay restored" in said.out) == ("--save-replay" in run["flags"])
    assert (said.out + said.err).count("today's method") == 1
    *_, (_, old_norm), (step, norm) = series("run", "losses/policy_norm")
    assert step == 640 and np.isfinite(norm) and norm != old_norm
    assert Path("run/metrics.csv").read_bytes().startswith(before[Path("run/metrics.csv")])
    assert_one_curve("run")


@pytest.mark.parametrize("script", ["sac", "r2d2"])
def test_a_replay_whose_vectors_were_bytes_of_images_comes_back_whole(script, stored):
    """The env pays for naming a cue, half of which is in each of the newest frame's two parts."""
    run = RUNS[f"format_2/{script}_image_and_vector"]
    stride = "--sequence-stride 2" if script == "r2d2" else ""
    args, env = settled(script, f"--env-id {run['env_id']} {run['flags']} {stride}")
    replay, path = (
        module_of(script).Replay(args, env),
        stored / f"format_2/{script}_image_and_vector/replay.npz",
    )
    assert replay_file.load_replay(path, replay.arrays(), env.spaces)
    if script == "sac":
        obs, action, reward, _, next_obs, _ = replay.sample(np.random.default_rng(0), (2000,))
        action, old_reward = action[:, 0], np.load(path)["steps/0"]["reward"]
        assert (next_obs.image[:, 0] == obs.image[:, 1]).all() and (
            next_obs.vector[:, 0] == obs.vector[:, 1]
        ).all()
        assert (replay.steps.reward == old_reward).all()
    else:
        _, (rows, _, _) = replay.sample(np.random.default_rng(0), 1, 200)
        obs, action, reward = jax.tree.map(
            lambda x: x[rows.is_step], (rows.inputs.obs, rows.action, rows.reward)
        )
        assert (replay.weights == np.load(path)["weights/0"]).all()
    cue = 2 * (obs.image[:, 1, 0, 0] > 0) + (obs.vector[:, 1] > 0)
    assert (reward == (action == cue)).all() and len(set(cue)) == 4 and 0.1 < reward.mean() < 0.9


def test_the_documented_onnx_example_runs_without_jax_on_a_run_of_format_1(stored, capsys):
    export.main(stored / "format_1/ppo", Path("policy.onnx"), best=True)
    assert "another sebulba_ppo.py trained this run" in capsys.readouterr().err
    run = RUNS["format_1/ppo"]
    (example,) = examples("results.md", "python")
    observations = [step["obs"] for episode in run["episodes"] for step in episode]
    program = f"import sys; sys.modules['jax'] = None\n{example}\n"
    program += f"print(session.run(['action'], {{'obs': {observations}}})[0].tolist())"
    assert json.loads(subprocess.check_output([sys.executable, "-c", program])) == run["actions"]["best"]


def test_a_flag_that_came_later_cannot_change_a_stored_network(stored):
    shutil.copytree(stored / "format_1/r2d2", "run")
    with pytest.raises(utils.UsageError, match="--motion-gain would change.*trained with 0"):
        call("r2d2", "--resume run --motion-gain 2")
    call("r2d2", "--resume run --total-timesteps 513 --eval-episodes 0")
    assert latest("run").meta["args"].items() >= {("motion_gain", 0), ("adam_eps", 1e-3)}


def test_a_stored_best_is_kept_where_a_later_checkpoint_of_equal_score_is_gone():
    """The releases kept the first of equal scores."""
    Path("checkpoints").mkdir()
    meta = {"earlier_tasks": [], "evaluations": [(1, 5.0)]}
    checkpoints.save(Path(), {}, meta | {"step": 1})
    for step in range(3, 7):
        checkpoints.save(Path(), {}, meta | {"step": step, "evaluations": [(1, 5.0), (2, 5.0), (3, 4.0)]})
    assert list(checkpoints.checkpoint_files(Path())) == [6, 5, 4, 1]


@pytest.mark.releases
@pytest.mark.parametrize("script", QUICK)
def test_a_lone_copy_of_a_released_script_trains_resumes_and_plays(script, stored, monkeypatch, tmp_path):
    name = f"released_{script}"
    shutil.copy(next(stored.glob(f"format_4/*/{script}.py.txt")), f"{name}.py")
    monkeypatch.syspath_prepend(tmp_path)
    call(name, f"{QUICK[script]} --total-timesteps 256 --run-dir run")
    after = call(name, "--resume run --total-timesteps 384").eval_returns[-1:]
    assert call(name, "--evaluate run").eval_returns == after
    assert call(name, f"{QUICK[script]} --init-from run --target-return 0").eval_returns == after
    export.main(Path("run"), Path("policy.onnx"), script=Path(f"{name}.py"))
