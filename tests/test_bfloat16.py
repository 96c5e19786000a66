"""--bfloat16: a CNN may train in half precision, and its run plays and goes on anywhere."""

from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cleanpod_command import export

import cleanpod_utils as utils
from cleanpod_utils.machine import cpu, onednn
from harness import QUICK, call, latest, module_of, series, shell

SCREEN = "--env-id toy_spaces:Screen"
IMAGES = {
    "sebulba_ppo": SCREEN,
    "sebulba_ppo_rnn": SCREEN,
    "sac": SCREEN,
    "r2d2": f"{SCREEN} --recurrent-size 8 --sequence-length 4",
    "sebulba_ippo": "--env-id toy_teams:Lookouts --policy-per-agent",
    "anakin_ppo": "--env-id tasks:jax_catch --num-seeds 2",
    "anakin_ippo": "--env-id tasks:jax_catch",
    "anakin_pqn": "--env-id Breakout-MinAtar",
}


@pytest.mark.slow
@pytest.mark.parametrize("script", IMAGES)
def test_half_precision_rounds_the_losses_and_leaves_the_state_and_the_play_alone(script, capsys):
    flags = f"{QUICK[script]} {IMAGES[script]} --total-timesteps 128 --eval-max-steps 20"
    half = call(script, f"{flags} --bfloat16 --run-dir half")
    assert "the CNN trains in bfloat16" in capsys.readouterr().out
    full = call(script, f"{flags} --no-bfloat16 --run-dir full")
    assert "the CNN trains in float32" in capsys.readouterr().out
    tag = next(f"losses/{x}_loss" for x in ("value", "qf", "td") if series("half", f"losses/{x}_loss"))
    [(_, rounded)], [(_, exact)] = series("half", tag), series("full", tag)
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.2)
    assert half.eval_returns[0] == full.eval_returns[0]
    assert [x.dtype for x in latest("half").arrays.values()] == [
        x.dtype for x in latest("full").arrays.values()
    ]


@pytest.mark.processes
def test_a_run_goes_on_where_there_is_no_bfloat16_and_no_launch_warns():
    flags = f"{QUICK['sebulba_ppo']} {SCREEN} --total-timesteps 128 --bfloat16 --run-dir run"
    status, output = shell("sebulba_ppo", flags)
    assert status == 0 and "warning" not in output.lower(), output
    older_cpu = {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    for steps, flag, precision in (256, "", "float32"), (384, "--bfloat16", "bfloat16"):
        flags = f"--resume run {SCREEN} --total-timesteps {steps} {flag}"
        status, output = shell("sebulba_ppo", flags, env=older_cpu)
        assert status == 0 and f"trains in {precision}" in output, output
    score = series("run", "eval/return")[-1][1]
    assert call("sebulba_ppo", f"--evaluate run {SCREEN}").eval_returns == [pytest.approx(score)]
    policy = module_of("sebulba_ppo").load_policy("run")
    step, inputs = export.as_function(policy)
    assert "bf16" not in str(jax.make_jaxpr(step)(inputs))
    export.main(Path("run"), Path("policy.onnx"))


def test_it_is_refused_without_a_cnn():
    with pytest.raises(utils.UsageError, match="--bfloat16 is for a CNN"):
        call("sebulba_ppo", "--env-id CartPole-v1 --bfloat16")


@pytest.mark.parametrize(
    ("platform", "capability", "is_fast"),
    [
        ("gpu", "7.5", False),
        ("gpu", "8.0", True),
        ("gpu", "12.0", True),
        ("gpu", "gfx90a", False),
        ("tpu", "", True),
    ],
)
def test_it_is_the_default_from_ampere_on_and_on_a_tpu(platform, capability, is_fast, monkeypatch):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert cpu.has_fast_bfloat16() == is_fast


@pytest.mark.parametrize("count", [1, 64, 131])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 1e-2)])
def test_a_layers_gradient_equals_the_plain_sum_over_any_batch(count, dtype, tolerance):
    rng = np.random.default_rng(0)
    x, errors = np.float32(rng.random((count, 7, 9, 3))), np.float32(rng.random((count, 3, 5, 4)))
    layer = nn.Conv(4, (3, 2), 2, [(0, 0), (1, 0)], dtype=dtype)
    params = layer.init(jax.random.key(0), x)
    gradient = jax.jit(jax.grad(lambda params, x: (layer.apply(params, x) * errors).sum()))
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (1, 2))[:, ::2, ::2]
    got = gradient(params, x)["params"]
    np.testing.assert_allclose(got["kernel"], np.einsum("byxcij,byxo->ijco", windows, errors), tolerance)
    np.testing.assert_allclose(got["bias"], errors.sum((0, 1, 2), np.float64), tolerance)
    assert ("onednn$convolution" in gradient.lower(params, x).compile().as_text()) == onednn.is_available()
