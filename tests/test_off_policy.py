"""What `sac.py` and `r2d2.py` both promise of their replay."""

from pathlib import Path

import numpy as np
import pytest

import cleanpod_utils as utils
from harness import QUICK, call, latest, steps_of

pytestmark = pytest.mark.parametrize("script", ["sac", "r2d2"])

VECTORS = {"sac": "steps/obs/vector/0", "r2d2": "rows/inputs/obs/vector/0"}  # in replay.npz


def cycles_that_learned():
    return [step // 128 for step in steps_of("run", "losses/policy_norm")]


def test_replay_is_refilled_before_updates_go_on(script, capsys):
    call(script, f"{QUICK[script]} --learning-starts 384 --total-timesteps 512 --run-dir run")
    call(script, "--resume run --total-timesteps 1024")
    assert "refilling 384 steps" in capsys.readouterr().out and cycles_that_learned() == [3, 4, 7, 8]
    assert not Path("run/replay.npz").exists()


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
def test_a_fault_in_the_warm_up_ends_the_run_and_stays_out_of_replay(script, fault, error):
    flags = f"""--env-id toy_envs:Faulty-v0 --env-kwargs '{{"fault": "{fault}"}}' --learning-starts 1000"""
    with pytest.raises(error, match="after step 384|at step 512"):
        call(script, f"{QUICK[script]} {flags} --save-replay --run-dir run")
    assert latest("run").meta["step"] == 384 and np.isfinite(np.load("run/replay.npz")[VECTORS[script]]).all()
