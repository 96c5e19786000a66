"""One pass through a run's life on each script. `test_lifecycle.py` has the rest, on the shared code."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cleanpod_utils as utils
import harness
from cleanpod_utils.run import checkpoints
from harness import (
    IN_JAX,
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


def test_the_documented_policy_loop_scores_as_an_evaluation_without_the_simulator(script, start, monkeypatch):
    team = script == "sebulba_ippo"
    folder = "runs/foraging" if team else "runs/cartpole"
    if script in IN_JAX:  # whose CartPole starts in other states than Gymnasium's
        call(script, f"--env-id CartPole-v1 --target-return 400 --eval-every 2e4 --run-dir {folder}")
    else:
        own = "--env-id Foraging-5x5-2p-1f-v3" if team else "--env-backend gymnasium"
        (*_, evaluated) = start(f"{own} --deterministic --eval-episodes 1 --run-dir {folder}").eval_returns
    page = "sebulba_ippo.md" if team else "running.md"
    (example,) = [x for x in harness.examples(page, "python") if "load_policy" in x]
    example = example.replace("sebulba_ppo", script).replace("8x8", "5x5")
    example = example.replace(f'"{folder}"', f'"{folder}", deterministic=True')
    monkeypatch.setitem(sys.modules, "envpool", None)
    monkeypatch.setitem(sys.modules, "gymnax", None)
    exec(example.replace("seed=0", f"seed={utils.seed_for(1, 'eval', 0)}"), scope := {})
    assert scope["score"] > 200 if script in IN_JAX else scope["score"] == evaluated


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
