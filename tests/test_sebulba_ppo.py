"""`sebulba_ppo.py` as a whole: it learns, repeats itself, and refuses or reports what is wrong."""

import functools
import time
from pathlib import Path

import numpy as np
import pytest
from cleanpod import sebulba_ppo as ppo
from numpy.testing import assert_allclose

import cleanpod_utils as utils
import harness
import toy_envs
from harness import assert_same_state, series, shell, steps_of

call = functools.partial(harness.call, "sebulba_ppo")
SHORT = "--num-envs 4 --num-steps 32 --total-timesteps 1024 --eval-episodes 2"


def test_cartpole_is_solved_with_the_defaults(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    status, output = shell("sebulba_ppo", "--env-id CartPole-v1 --target-return 475 --eval-every 2e4")
    (folder,) = Path("runs").glob("CartPole-v1__sebulba_ppo__1__*")
    (_, before), *_, (step, after) = series(folder, "eval/return")
    assert status == 0 and before < 50 and after >= 475 and step < 300_000
    assert "CpuDevice" in output and output.splitlines()[-1].startswith(("finished at", "stopped early"))
    assert series(folder, "charts/episodic_return") and series(folder, "time/actor_wait")


def test_the_normaliser_travels_with_the_policy():
    result = call("--env-id toy_envs:FarAway-v0 --gamma 0 --total-timesteps 1e4")
    assert result.eval_returns[-1] > 6.5
    assert call(f"--evaluate {result.run_dir}").eval_returns == result.eval_returns[-1:]
    policy = ppo.load_policy(result.run_dir, deterministic=True)
    assert [policy([999.5]), policy([1000.5])] == [0, 1]


def test_a_rollout_holds_real_transitions_and_the_value_of_final_observations():
    flags = "--env-id toy_envs:Toy-v0 --num-steps 5 --gamma 0.5"
    _, network, (policy, *_), ((first, _), (second, _)) = harness.rollouts("sebulba_ppo", flags, 2)
    assert second.obs.vector[:, 0, 0].tolist() == [5, 6, 0, 1, 2]
    assert second.return_so_far[:, 0].tolist() == [2 - 2**-5, 2 - 2**-6, 1, 1.5, 1.75]
    values = network.apply(policy.params, utils.Obs(np.float32([[6], [7], [1], [2], [3]])))[1]
    assert_allclose(second.next_value[:, 0], values, atol=1e-5)
    dist = network.apply(policy.params, utils.Obs(second.obs.vector[:, 0]))[0]
    assert_allclose(second.log_prob[:, 0], dist.log_prob(second.action[:, 0]), atol=1e-5)
    assert (first.action != second.action).any() and (first.action[:, 0] != first.action[:, 1]).any()


@pytest.mark.parametrize(("lag", "moved"), [(0, False), (1, True)])
def test_the_ratio_is_to_the_policy_that_acted(lag, moved):
    """With one update a cycle, the ratio differs from 1 only if the rollout is of an older policy."""
    result = call(f"--env-id CartPole-v1 {SHORT} --update-epochs 1 --num-minibatches 1 --policy-lag {lag}")
    first, *later = (kl for _, kl in series(result.run_dir, "losses/approx_kl"))
    assert abs(first) < 1e-7 and (max(later) > 1e-6) == moved


def test_a_slow_thread_changes_nothing():
    flags = f"--env-id toy_envs:Uneven-v0 {SHORT} --num-actor-threads 2 --policy-lag 1"
    call(f"{flags} --run-dir quick")
    Path("slow").touch()
    call(f"{flags} --run-dir dawdling")
    assert_same_state("quick", "dawdling")


def test_a_cpu_makes_the_devices_that_are_named():
    status, output = shell(
        "sebulba_ppo", f"--env-id CartPole-v1 {SHORT} --total-timesteps 128 --learner-device-ids 0 1"
    )
    assert status == 0 and "learner: [CpuDevice(id=0), CpuDevice(id=1)]" in output


def test_evaluation_does_not_favour_short_episodes():
    result = call(f"--env-id toy_envs:ShortOrLong-v0 {SHORT} --eval-episodes 200")
    assert result.eval_returns[0] == pytest.approx(50.5, abs=10)


def test_breakout_trains_and_is_filmed():
    flags = "--num-envs 2 --num-steps 8 --total-timesteps 32 --eval-episodes 1 --capture-video"
    result = call(f"--env-id Breakout-v5 {flags} --eval-max-steps 12")
    assert result.steps == 32 and len(list(result.run_dir.glob("videos/*.mp4"))) == 2


def test_a_policy_that_never_fires_ends_its_game():
    with harness.settled("sebulba_ppo")[1].for_training([0]) as envs:
        for _ in range(2000):
            envs.step(np.zeros((1, 1)))
            if envs.episodes.ended:
                break
    assert envs.episodes.ended


@pytest.mark.parametrize("obs", ["discrete", "scalar", "dict", "chw"])
def test_ordinary_spaces_train(obs):
    flags = f"""--env-kwargs '{{"obs": "{obs}"}}' --num-envs 2 --num-steps 8 --total-timesteps 32"""
    result = call(f"--env-id toy_envs:Shaped-v0 {flags} --eval-episodes 2")
    assert result.eval_returns == [7, 7]
    assert ppo.load_policy(result.run_dir)(toy_envs.OBSERVATIONS[obs].sample()) in (5, 6, 7)


def test_a_factory_is_called_only_when_named_again():
    result = call(f"--env-id toy_envs:make_env {SHORT} --run-dir run")
    assert result.eval_returns == [14, 14] and series("run", "env/age")
    for mode in ("--resume", "--evaluate"):
        with pytest.raises(utils.UsageError, match="give it again with --env-id"):
            call(f"{mode} run")
    assert call("--resume run --env-id toy_envs:make_env --total-timesteps 1100").steps == 1152


@pytest.mark.parametrize(
    ("fault", "message"), [("raise", "simulator went away"), ("nan", "not finite at step 512")]
)
def test_a_fault_ends_the_run_at_once_and_keeps_the_last_good_state(fault, message):
    flags = f"""--env-id toy_envs:Faulty-v0 --env-kwargs '{{"fault": "{fault}"}}'"""
    status, output = shell("sebulba_ppo", f"{flags} --num-envs 4 --num-steps 32 --run-dir run")
    assert status == 1 and message in output.splitlines()[-1]
    assert time.time() - Path("fault").stat().st_mtime < 10
    checkpoint = harness.latest("run")
    assert checkpoint.meta["step"] == steps_of("run")[-1] == 384
    assert all(np.isfinite(array).all() for array in checkpoint.arrays.values())


def test_each_pixel_is_standardised_by_its_own_moments():
    flags = "--preset fast --num-envs 2 --num-steps 8 --total-timesteps 16 --eval-episodes 0"
    arrays = harness.latest(call(flags).run_dir).arrays
    moments = utils.Moments(*(arrays[f"policy/obs_moments/{name}"] for name in utils.Moments._fields))
    assert (
        moments.mean.shape == (4, 84, 84)
        and (moments.total == 16).all()
        and 0 < (moments.var > 0).mean() < 0.1
    )
    moments = utils.Moments(np.full((1, 1, 3), 10.0), np.array([[[4, 100, 0]]]), *np.ones((2, 1, 1, 3)))
    seen = utils.prepare(utils.Obs(image=np.full((1, 1, 1, 3), 20, np.uint8)), moments).image / 255
    assert_allclose(seen, np.reshape([5, 1, 10], (1, 1, 3, 1)), 1e-5)


def test_a_rare_large_loss_is_avoided():
    folder = call("--env-id toy_envs:Gamble --total-timesteps 5e4 --eval-episodes 0").run_dir
    assert harness.module_of("sebulba_ppo").load_policy(folder)(np.zeros((1000, 1))).mean() < 0.1


def test_the_goal_of_the_continuous_mountain_car_is_found():
    flags = "--total-timesteps 2e5 --target-return 80 --eval-every 2e4 --eval-episodes 2 --deterministic"
    assert call(f"--env-id MountainCarContinuous-v0 {flags}").eval_returns[-1] > 80
