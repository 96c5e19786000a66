"""What RL code often gets wrong, each written once and run over the scripts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from harness import QUICK, assert_same_state, call, latest, module_of, series

SMALL_SAC = "--hidden-sizes 32 32 --batch-size 64 --learning-starts 200 --learning-rate 3e-3 --q-lr 3e-3"
PENSION = "--env-id toy_envs:Pension-v0"
JAX_PENSION = """--env-id toy_jax_envs:Pension --env-kwargs '{"max_steps_in_episode": 4}'"""
SMALL_R2D2 = (
    "--recurrent-size 16 --cell gru --batch-size 8 --learning-starts 500 --target-network-frequency 10"
)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("sebulba_ppo", f"{PENSION} --total-timesteps 3e4"),
        ("sebulba_ppo", f"{PENSION} --total-timesteps 3e4 --policy-lag 1"),
        ("sebulba_ppo_rnn", f"{PENSION} --total-timesteps 3e4 --num-envs 4 --recurrent-size 8"),
        (
            "sebulba_ippo",
            "--env-id toy_teams:pensions --no-team-reward --total-timesteps 3e4 --num-envs 4 --num-steps 128",
        ),
        (
            "anakin_ppo",
            f"{JAX_PENSION} --total-timesteps 6e4",
        ),
        ("sac", f"{PENSION} {SMALL_SAC} --tau 0.1 --alpha 0.01 --total-timesteps 6000"),
        ("r2d2", f"{PENSION} {SMALL_R2D2} --total-timesteps 1e4"),
    ],
)
def test_a_time_limit_is_not_taken_for_the_end(script, flags):
    """Staying to the limit of 4 steps is worth more than cashing out only if that limit bootstraps."""
    folder = call(script, f"{flags} --gamma 0.9").run_dir
    assert series(folder, "eval/length")[-1][1] > 3.5
    if script == "sac":
        assert series(folder, "losses/actor_loss")[-1][1] == pytest.approx(-10, abs=0.3)
        assert series(folder, "losses/alpha")[-1][1] > 0.02  # as the entropy is below its target


DARTS = "--env-id toy_envs:Darts-v0"
FIXED_ALPHA = f"{DARTS} {SMALL_SAC} --total-timesteps 1000 --no-autotune --alpha 0.05"


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("sebulba_ppo", f"{DARTS} --learning-rate 3e-3 --total-timesteps 2e4"),
        (
            "sebulba_ppo_rnn",
            f"{DARTS} --learning-rate 3e-3 --total-timesteps 2e4 --num-steps 32 --recurrent-size 8",
        ),
        ("sebulba_ippo", "--env-id toy_teams:darts --learning-rate 3e-3 --total-timesteps 2e4 --num-envs 8"),
        ("anakin_ppo", "--env-id toy_jax_envs:Darts --total-timesteps 4e4"),
        ("sac", FIXED_ALPHA),
        ("sac", f"{FIXED_ALPHA} --preset strong"),
    ],
)
def test_actions_are_learned_within_odd_bounds(script, flags):
    """These envs fail at an action outside [2, 10] x [-3, -1]."""
    folder = call(script, flags).run_dir
    policy = module_of(script).load_policy(folder, deterministic=True)
    actions = policy(([0], [0])) if script == "sebulba_ippo" else [policy([0])]
    assert_allclose(actions, [[7, -2.5]] * len(actions), atol=0.3)
    assert_allclose([alpha for _, alpha in series(folder, "losses/alpha")], 0.05, rtol=1e-5)


ONE_CYCLE = "--total-timesteps 128 --eval-episodes 0"
PENDULUM = "--env-id Pendulum-v1 --hidden-sizes 8 --learning-starts 64 --policy-frequency 2"


@pytest.mark.parametrize(
    ("script", "flags", "tolerance"),
    [
        *((script, "", 1e-4) for script in ("sebulba_ppo", "sebulba_ippo", "anakin_ppo", "r2d2")),
        ("sebulba_ppo_rnn", "--num-envs 8 --num-steps 16", 1e-4),
        ("sac", f"{PENDULUM} --preset fast --layer-norm", 1e-4),
        ("sac", f"{PENDULUM} --preset strong", 5e-3),  # batch norm magnifies rounding
    ],
)
def test_layouts_agree_to_rounding(script, flags, tolerance):
    flags = f"{QUICK[script]} {ONE_CYCLE} {flags}"
    actors = "" if script == "anakin_ppo" else "--actor-device-ids 0 1 --num-actor-threads 2"
    call(script, f"{flags} --run-dir one")
    call(script, f"{flags} {actors} --learner-device-ids 0 1 2 3 --run-dir four")
    assert_same_state("one", "four", tolerance)
    assert all(np.all(x > 0) for name, x in latest("four").arrays.items() if name.endswith("/count"))


@pytest.mark.parametrize("script", [script for script in QUICK if "ppo" in script])
def test_target_kl_holds_the_policy_and_adam_back(script):
    flags = (
        f"{QUICK[script]} --learning-rate 0.003 --update-epochs 20 --total-timesteps 128 --eval-episodes 0"
    )
    call(script, f"{flags} --target-kl 1e-4 --run-dir run")
    [(_, kl)] = series("run", "losses/approx_kl")
    (count,) = (x for name, x in latest("run").arrays.items() if name.endswith("/count"))
    assert 1e-4 < kl < 5e-3 and 1 <= count < 20
