"""One pass through a run's life on each script. `test_lifecycle.py` has the rest, on the shared code."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import harness
from cleanpod_utils.run import checkpoints
from harness import (
    ON_DEVICES,
    QUICK,
    assert_one_curve,
    assert_same_state,
    call,
    latest,
    series,
    steps_of,
)

pytestmark = pytest.mark.parametrize("script", QUICK)


@pytest.fixture
def start(script):
    return lambda flags="": call(script, f"{QUICK[script]} --run-dir run {flags}")


def test_the_run_folder(script, start):
    result = start("--total-timesteps 1000 --eval-every 500 --checkpoint-every 128")
    assert result.steps == 1024 and steps_of("run", "eval/return") == [0, 512, 1024]
    assert result.eval_returns == pytest.approx([score for _, score in series("run", "eval/return")])
    assert Path("run/metrics.csv").read_text().startswith("step,seconds,tag,value\n")
    flags = json.loads(Path("run/args.json").read_text())
    assert flags["total_timesteps"] == 1000 and flags["learning_rate"] > 0 and flags["exp_name"] == script
    _, best = max(zip(result.eval_returns, [0, 512, 1024]))
    assert set(checkpoints.checkpoint_files(Path("run"))) == {768, 896, 1024, best}
    assert call(script, "--evaluate run --best").eval_returns == [max(result.eval_returns)]
    assert "_hparams_/session_start_info" in EventAccumulator("run").Reload().summary_metadata
    assert_one_curve("run")


def test_evaluation_changes_nothing_and_the_seed_everything(start):
    start("--eval-every 256")
    start("--eval-episodes 0 --run-dir quiet")
    start("--seed 2 --run-dir other")
    assert_same_state("run", "quiet")
    assert not series("quiet", "eval/return")
    with pytest.raises(AssertionError):
        assert_same_state("run", "other")


def test_an_evaluation_episode_is_cut_off(start, capsys):
    assert start("--eval-max-steps 3").eval_returns == [3, 3]
    assert "2 episodes cut off" in capsys.readouterr().out


def test_a_moved_run_goes_on_in_another_layout_with_its_schedule_and_optimiser(script, start, capsys):
    start("--learning-rate 0.001")
    shutil.move("run", "a run; $moved")
    assert call(script, "--resume 'a run; $moved'").steps == 1024
    assert "nothing to do" in capsys.readouterr().out
    before = latest("a run; $moved").arrays
    devices = "--learner-device-ids 0 1" if script in ON_DEVICES else ""
    call(script, f"--resume 'a run; $moved' --total-timesteps 2048 {devices}")
    after = latest("a run; $moved").arrays
    assert dict(series("a run; $moved", "charts/learning_rate"))[1152] == pytest.approx(0.0005)
    counters = [name for name in before if name.endswith(("/count", "/total"))]
    counters = [name for name in counters if "advantage_moments" not in name]  # which forget
    assert counters and all((after[name] == 2 * before[name]).all() for name in counters)
    assert_one_curve("a run; $moved")


def test_the_documented_policy_loop_runs_without_the_simulator(script, start, monkeypatch, capsys):
    team = script == "sebulba_ippo"
    start("--run-dir runs/foraging --env-id Foraging-8x8-2p-1f-v3" if team else "--run-dir runs/cartpole")
    (example,) = [
        x
        for x in harness.examples("sebulba_ippo.md" if team else "running.md", "python")
        if "load_policy" in x
    ]
    monkeypatch.setitem(sys.modules, "envpool", None)
    monkeypatch.setitem(sys.modules, "gymnax", None)
    exec(example.replace("sebulba_ppo", script), scope := {})
    assert scope["score"] in (0, 1) if team else 8 <= scope["score"] <= 500


def test_evaluation_in_batches_of_envs_gives_the_same_score(script, start):
    whole = start("--eval-episodes 5").eval_returns[-1]
    assert call(script, "--evaluate run --eval-envs 2").eval_returns == [whole]


def test_the_policy_norm_is_that_of_the_parameters_alone(start):
    start()
    parts = [
        x
        for name, x in latest("run").arrays.items()
        if re.match(r"(learner/)?(policy|critics)/.*params/", name)
    ]
    norm = np.linalg.norm(np.concatenate([x.ravel() for x in parts]))
    assert series("run", "losses/policy_norm")[-1][1] == pytest.approx(norm, rel=1e-5)
