"""What `sac.py` and `r2d2.py` both promise of replay, masks and exploration."""

from pathlib import Path

import jax
import numpy as np
import pytest
from cleanpod import r2d2, sac
from numpy.testing import assert_allclose

import cleanpod_utils as utils
from harness import BRIEFLY, QUICK, call, env, latest, module_of, settled, steps_of

both = pytest.mark.parametrize("script", ["sac", "r2d2"])

VECTORS = {"sac": "steps/obs/vector/0", "r2d2": "rows/inputs/obs/vector/0"}  # in replay.npz


def cycles_that_learned():
    return [step // 128 for step in steps_of("run", "losses/policy_norm")]


@both
def test_replay_is_refilled_before_updates_go_on(script, capsys):
    call(script, f"{QUICK[script]} --learning-starts 384 --total-timesteps 512 --run-dir run")
    call(script, "--resume run --total-timesteps 1024")
    assert "refilling 384 steps" in capsys.readouterr().out and cycles_that_learned() == [3, 4, 7, 8]
    assert not Path("run/replay.npz").exists()


@both
def test_a_saved_replay_comes_back_unless_it_is_damaged(script, capsys):
    call(script, f"{QUICK[script]} --learning-starts 384 --total-timesteps 512 --run-dir run --save-replay")
    before = dict(np.load("run/replay.npz"))
    with pytest.raises(utils.UsageError, match="change the shape of the replay"):
        call(script, "--resume run --total-timesteps 640 --buffer-size 5000")
    call(script, "--resume run --total-timesteps 640")
    after = dict(np.load("run/replay.npz"))
    assert "replay restored" in capsys.readouterr().out and after["added/0"] == 160
    assert np.array_equal(after[VECTORS[script]][:128], before[VECTORS[script]][:128])

    data = bytearray(Path("run/replay.npz").read_bytes())
    data[len(data) // 2] ^= 0xFF
    Path("run/replay.npz").write_bytes(data)
    call(script, "--resume run --total-timesteps 1024")
    assert "replay.npz is damaged" in capsys.readouterr().err and cycles_that_learned() == [3, 4, 5, 8]


@pytest.mark.parametrize(("fault", "error"), [("raise", RuntimeError), ("nan", FloatingPointError)])
@both
def test_a_fault_in_the_warm_up_ends_the_run_and_stays_out_of_replay(script, fault, error):
    flags = f"""--env-id toy_envs:Faulty-v0 --env-kwargs '{{"fault": "{fault}"}}' --learning-starts 1000"""
    with pytest.raises(error, match="after step 384|at step 512"):
        call(script, f"{QUICK[script]} {flags} --save-replay --run-dir run")
    assert latest("run").meta["step"] == 384 and np.isfinite(np.load("run/replay.npz")[VECTORS[script]]).all()


@both
def test_an_off_policy_script_keeps_to_the_mask_and_learns(script):
    """The env raises at an illegal action, also in the warm-up and in exploration."""
    result = call(script, f"{env('toy_wrapped:Locked')} {BRIEFLY[script]} --gamma 0 --deterministic")
    assert result.eval_returns[-1] == 7
    policy = module_of(script).load_policy(result.run_dir, deterministic=False)
    assert {policy([1, 0], reward=0, mask=[0, 1, 0]) for _ in range(20)} == {1}


def test_targets_leave_out_illegal_actions():
    mask = np.array([[[True, False]]] * 2)
    inputs = r2d2.no_inputs(utils.Obs(mask=mask), 1)
    no = np.zeros((2, 1), bool)
    rows = r2d2.Sequences(inputs, None, np.zeros((2, 1)), no, ~no, no)
    q = r2d2.rescale(np.tile([3.0, 50.0], (2, 1, 1)))
    assert_allclose(r2d2.unscale(r2d2.n_step_target(q, q, rows, 1.0, 1)), [[3]], rtol=1e-5)

    head = sac.PolicyNetwork(2, True, ())
    dist, _ = head.init_with_output(jax.random.key(0), np.ones((1, 1)), mask[0])
    assert sac.soft_value(np.array([[3.0], [50.0]]), dist.candidates(None), 1.0) == 3
    assert sac.target_entropy(sac.Args(target_entropy_scale=0.5), head, mask[0]) == 0


def test_a_mask_for_each_choice_forbids_the_combinations_that_have_it():
    _, found = settled("sac", """--env-id toy_spaces:Jobs --env-kwargs '{"mask": "info"}'""")
    assert found.spaces.legal([1, 0, 1, 0, 1]).tolist() == [[False, True, False, False, False, True]]


def test_held_noise_lasts_by_a_power_law_across_rollouts_and_zero_is_never_held():
    rngs = [np.random.default_rng(0)]
    holder = utils.HeldNoise(100, rngs, np.array([0]))
    drawn = np.arange(1.0, 20_001).reshape(-1, 4, 1, 1)  # rollouts of 4 steps
    _, lengths = np.unique([holder.hold(noise) for noise in drawn], return_counts=True)
    assert lengths.max() == 100
    np.testing.assert_allclose(np.bincount(lengths)[1:3] / len(lengths), [0.608, 0.152], atol=0.02)
    late = np.r_[np.zeros(500), 1].reshape(-1, 1, 1)
    assert np.array_equal(utils.HeldNoise(100, rngs, np.array([0])).hold(late), late)
    assert np.array_equal(utils.HeldNoise(100, rngs, np.array([1])).hold(drawn[:, 0]), drawn[:, 0])
