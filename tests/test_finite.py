"""No number that is not finite is saved, counted as best, or resumed from."""

import json
from pathlib import Path

import numpy as np
import pytest

from cleanpod_utils.run import checkpoints
from harness import QUICK, call, latest, steps_of

PPO = f"{QUICK['sebulba_ppo']} --run-dir run"


def rewrite(path, change):
    np.savez(path, **change(dict(np.load(path))))


def test_a_huge_reward_ends_the_run_naming_the_step_and_the_cause():
    flags = """--env-id toy_envs:Spike-v0 --env-kwargs '{"reward": 1e25}'"""
    with pytest.raises(
        FloatingPointError, match="return_moments/var is not finite at step 512.*huge number as a reward"
    ):
        call("sebulba_ppo", f"{PPO} {flags}")
    assert latest("run").meta["step"] == steps_of("run")[-1] == 384


def test_a_huge_reward_in_anakin_counts_as_divergence():
    with pytest.raises(FloatingPointError, match="at step (?!128)"):
        call("anakin_ppo", f"{QUICK['anakin_ppo']} --env-id toy_jax_envs:Lavish --eval-episodes 0")


def test_an_evaluation_that_is_nan_ends_the_run():
    flags = """--env-id toy_envs:Spike-v0 --env-kwargs '{"reward": NaN, "age": 1}'"""
    with pytest.raises(FloatingPointError, match="eval/return is nan at step 0"):
        call("sebulba_ppo", f"{PPO} {flags}")
    assert not steps_of("run", "eval/return")


def test_a_saved_evaluation_that_is_nan_is_never_the_best():
    def spoil(arrays):
        meta = json.loads(arrays["meta"].item())
        return arrays | {"meta": json.dumps(meta | {"evaluations": [[0, np.nan], [1024, 9]]}).encode()}

    call("sebulba_ppo", PPO)
    rewrite(checkpoints.checkpoint_files(Path("run"))[1024], spoil)
    assert call("sebulba_ppo", "--evaluate run --best").steps == 1024
    assert call("sebulba_ppo", "--resume run --total-timesteps 1100 --patience 1").steps == 1152


def test_a_resume_falls_back_past_a_state_that_is_not_finite_whose_policy_still_plays(capsys):
    call("sebulba_ppo", f"{PPO} --checkpoint-every 256")
    rewrite(
        checkpoints.checkpoint_files(Path("run"))[1024],
        lambda x: x | {"return_moments/var": np.float32("inf")},
    )
    assert call("sebulba_ppo", "--evaluate run").steps == 1024
    call("sebulba_ppo", "--resume run")
    output = capsys.readouterr()
    assert "return_moments/var is not finite" in output.err and "resuming at step 768" in output.out


def test_a_saved_replay_that_is_not_finite_is_refilled(capsys):
    def spoil(pieces):
        pieces["steps/reward/0"][3] = np.nan
        return pieces

    call("sac", f"{QUICK['sac']} --save-replay --run-dir run")
    rewrite("run/replay.npz", spoil)
    assert call("sac", "--resume run --total-timesteps 1280").steps == 1280
    assert "its steps/reward is not finite" in capsys.readouterr().err
