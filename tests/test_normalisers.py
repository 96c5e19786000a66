"""Normalisers follow the data of this task and this agent."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import cleanpod_utils as utils
from cleanpod_utils.learn.moments import forget_counts
from harness import BRIEFLY, ON_DEVICES, QUICK, call, env, latest, module_of, paying, series

LEARN = "--num-envs 16 --num-steps 32 --learning-rate 3e-3 --total-timesteps 4096 --gamma 0 --deterministic"
COIN = np.tile([-1.0, 1], 50)


def after(*batches, moments=None, magnify=False):
    """The moments of batches [100, D], each shared by two devices."""
    moments = moments or utils.no_moments(np.shape(batches[0])[1:])
    for x in batches:
        update = functools.partial(utils.update_obs_moments, moments, magnify_rare=magnify)
        both = jax.vmap(update, axis_name="learner")(utils.Obs(halves(x)))
        moments = jax.tree.map(lambda x: x[0], both)
    return moments


def halves(x):
    return np.float32(x).reshape(2, 5, 10, *np.shape(x)[1:])


@pytest.mark.parametrize(("magnify", "seen"), [(False, [0.99**0.5, 1, 3]), (True, [99**0.5, 1, 10])])
def test_an_input_that_is_mostly_zero_is_not_magnified(magnify, seen):
    """One is 5 once in a hundred, one is 90 or 110, and one has always been 0."""
    x = np.transpose([5 * (np.arange(100) == 0), 100 + 10 * COIN, 0 * COIN])
    prepared = utils.prepare(utils.Obs(np.float32([[5, 110, 3]])), after(x, magnify=magnify))
    assert_allclose(prepared.vector, [seen], rtol=1e-4)


def test_a_faint_input_that_was_silent_at_first_has_its_own_scale():
    assert utils.standardise(0.01, after(0 * COIN, 0 * COIN, 0.01 * COIN)) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(
    ("batches", "mean", "var", "total"),
    [
        ([2 * COIN], 0, 104 / 101, 10_100),  # which fits
        ([0 * COIN], 0, 1, 0),  # which cannot tell yet
        ([0 * COIN, COIN / 100], 0, 1e-4, 100),
        ([100 * COIN], 0, 1e4, 100),
        ([100 + COIN], 100, 1, 100),
    ],
)
def test_inherited_moments_stay_if_they_fit_and_else_give_way_at_once(batches, mean, var, total):
    moments = after(*batches, moments=forget_counts(after(COIN)))
    assert_allclose(moments[:3], [mean, var, total], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("script", ON_DEVICES)
@pytest.mark.slow
def test_a_warm_start_and_another_env_forget_the_counts_and_a_resume_does_not(script):
    def count(flags):
        arrays = latest(call(script, f"{QUICK[script]} {flags}").run_dir).arrays
        return sum(x.sum() for name, x in arrays.items() if name.endswith("obs_moments/total"))

    first = count(f"{paying(script, 1)} --total-timesteps 256 --run-dir run")
    assert first > 0 == count(f"{paying(script, 1)} --init-from run --target-return 0")
    assert count(f"{paying(script, 1)} --total-timesteps 384 --resume run") > first
    assert count(f"{paying(script, 2)} --resume run --target-return 0") == 0


def test_a_warm_start_learns_a_task_of_other_scales():
    call("sebulba_ppo", f"{env('toy_wrapped:Gauge', size=-100, pay=1000)} {LEARN} --run-dir source")
    result = call(
        "sebulba_ppo", f"{env('toy_wrapped:Gauge', size=0.01, pay=0.01)} {LEARN} --init-from source"
    )
    assert result.eval_returns[0] < 0.05 and result.eval_returns[-1] == pytest.approx(0.07)


def test_each_agent_of_a_team_has_its_own():
    assert (
        call("sebulba_ippo", f"--env-id toy_teams:Gauges {LEARN} --num-actor-threads 1").eval_returns[-1]
        == 14
    )


def test_agents_with_a_policy_each_still_see_their_ids():
    """As they may see nothing else that is not constant, and then have only their biases to learn with."""
    flags = "--env-id toy_teams:Duel --policy-per-agent --total-timesteps 128 --run-dir run"
    call("sebulba_ippo", f"{QUICK['sebulba_ippo']} {flags}")
    ippo, saved = module_of("sebulba_ippo"), latest("run")
    moments = utils.saved_policy(saved, ippo.init_state, saved.args(ippo.Args), saved.spaces).obs_moments
    assert utils.prepare(saved.spaces.blank_obs, moments).vector.tolist() == [[[0, 1, 0], [0, 0, 1]]]


def test_a_dial_beside_a_camera_is_learned():
    flags = "--num-envs 4 --num-steps 32 --total-timesteps 2560 --gamma 0 --deterministic"
    assert call("sebulba_ppo", f"{env('toy_wrapped:DialAndCamera')} {flags}").eval_returns[-1] == 7


@pytest.mark.parametrize("script", BRIEFLY)
def test_normalising_wrappers_give_way_to_our_saved_normalisers(script):
    named = env("toy_wrapped:as_cleanrl_has_it" if script == "sebulba_ppo" else "toy_wrapped:normalised")
    result = call(script, f"{named} {BRIEFLY[script]} --gamma 0 --deterministic")
    assert result.eval_returns[-1] == 7
    assert all(score <= 7 for _, score in series(result.run_dir, "charts/episodic_return"))
    policy = module_of(script).load_policy(result.run_dir, deterministic=True)
    assert policy([[90], [110]]).tolist() == [0, 1]
