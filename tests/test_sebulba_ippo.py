"""`sebulba_ippo.py`: how it fits teams to arrays, that it learns, and that its workers behave."""

import contextlib
import functools
import os
import pickle
import signal
import time
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
from cleanpod import sebulba_ippo as ippo
from numpy.testing import assert_allclose

import cleanpod_utils as utils
import harness
import toy_teams
from cleanpod_utils.envs.host.workers import WorkerEnvs
from harness import series, shell

call = functools.partial(harness.call, "sebulba_ippo")
SMALL = "--num-envs 8 --num-steps 32 --learning-rate 3e-3"


def first_rollout(flags):
    args, network, state, (collected,) = harness.rollouts("sebulba_ippo", f"--num-envs 1 {flags}")
    return args, network, state, collected


def opened(flags):
    return harness.settled("sebulba_ippo", f"{flags} --no-worker-processes")[1].for_training([0])


@pytest.mark.parametrize("team", [True, False])
def test_a_rollout_of_a_team_that_one_agent_leaves(team):
    flags = f"--env-id toy_teams:Relay --centralized-critic --{'' if team else 'no-'}team-reward"
    _, network, state, (rollout, episodes) = first_rollout(f"--num-steps 5 {flags}")
    (obs, _, mask), _, _, _, next_value, reward, terminated, truncated, _ = jax.tree.map(
        lambda x: x[:, 0], rollout
    )
    assert obs[1].tolist() == [[1, 1, 0, -1, 7], [1, 0, 1, -1, 7]]  # its own, its id, the state
    assert mask[..., 0].T.tolist() == [[1, 1, 0, 0, 1], [1, 1, 1, 1, 1]]
    assert terminated.T.tolist() == [[0] * 5 if team else [0, 1, 1, 1, 0], [0] * 5]
    assert truncated.T.tolist() == [[0, 0, 0, team, 0], [0, 0, 0, 1, 0]]
    assert reward.T.tolist() == ([[3, 3, 2, 2, 3]] * 2 if team else [[1, 1, 0, 0, 1], [2] * 5])
    own = {"agent/0/episodic_return": 2 * 1, "agent/1/episodic_return": 4 * 2}
    assert episodes == [{"charts/episodic_return": 2 + 8, "charts/episodic_length": 4, **own}]
    final_value = network.apply(state.policy.params, utils.Obs(np.float32([[4, 0, 1, -4, 7]])))[1]
    assert_allclose(next_value[3, 1], final_value[0], atol=1e-5)


def test_agents_that_have_left_count_in_no_loss_and_no_statistic():
    args, network, state, (rollout, _) = first_rollout(
        "--env-id toy_teams:Relay --num-steps 8 --num-minibatches 8"
    )
    mesh = ippo.Mesh(jax.devices()[:1], ("learner",))
    junk = jax.tree.map(np.copy, rollout)
    for x in (junk.obs.vector, junk.action, junk.log_prob, junk.value, junk.reward, junk.return_so_far):
        x[~rollout.obs.mask.any(-1)] = 3
    seen = state.policy.obs_moments
    clean, dirty = (
        ippo.learn_on_mesh(mesh, utils.traced(args), network, state, x, seen, 0.0) for x in (rollout, junk)
    )
    jax.tree.map(functools.partial(assert_allclose, atol=1e-6), clean, dirty)
    moments = clean[0].policy.obs_moments  # each agent's own clock, and nothing of the ids
    assert_allclose(moments.mean, [[1 / 2, 0, 0], [6 / 4, 0, 0]], rtol=1e-5)
    assert (moments.total[:, 1:] == 0).all() and moments.total[1, 0] == 2 * moments.total[0, 0]


def test_without_a_state_the_critic_sees_all_agents_and_the_policy_only_its_own():
    _, network, state, (rollout, _) = first_rollout("--num-steps 1 --centralized-critic")
    obs = rollout.obs.vector[0, 0]
    assert (obs[:, 11:] == obs[:, :9].ravel()).all()
    (dist, value), (other_dist, other_value) = (
        network.apply(state.policy.params, utils.Obs(x)) for x in (obs, obs * (np.arange(29) < 11))
    )
    assert (dist.logits == other_dist.logits).all() and (value != other_value).all()


@pytest.mark.parametrize(("env_id", "limit"), [("Foraging-8x8-2p-1f-v3", 50), ("rware-tiny-2ag-v2", 500)])
def test_a_time_limit_is_told_from_a_termination(env_id, limit):
    with opened(f"--env-id {env_id}") as envs:
        steps = [envs.step(np.zeros((1, 2, 1))) for _ in range(limit)]
    assert not np.any([step.terminated for step in steps])
    assert [t for t, step in enumerate(steps, 1) if step.truncated.all()] == [limit]


def test_taking_the_last_food_at_the_limit_is_a_termination():
    with opened("") as envs:
        for _ in range(49):
            envs.step(np.zeros((1, 2, 1)))
        envs.envs[0].env.unwrapped.field[:] = 0
        step = envs.step(np.zeros((1, 2, 1)))
    assert step.terminated.all() and not step.truncated.any()


def test_agents_that_share_a_network_learn_to_differ():
    """Of the seeds 1 to 24, all but the first break the symmetry this soon."""
    flags = "--team-reward --gamma 0.5 --total-timesteps 5000 --seed 2"
    result = call(f"--env-id toy_teams:Differ-v0 {SMALL} {flags}")
    assert result.eval_returns[0] < 13 and result.eval_returns[-1] > 19 and series(result.run_dir, "env/t")
    assert set(ippo.load_policy(result.run_dir, deterministic=True)(([0], [0]))) == {0, 1}


@pytest.mark.parametrize("where", ["obs", "info"])
def test_masks_are_obeyed_and_learned_with(where):
    kwargs = f"""--env-kwargs '{{"mask_in": "{where}"}}'"""
    result = call(f"--env-id toy_teams:Doors {kwargs} {SMALL} --total-timesteps 6000 --eval-episodes 50")
    assert result.eval_returns[0] < 1.3 and result.eval_returns[-1] > 1.8
    policy, env = ippo.load_policy(result.run_dir, deterministic=True), toy_teams.Doors(where)
    assert all(env.step(policy(*env.reset(seed)))[1] == {"small": 1, "large": 1} for seed in range(20))
    for seed in range(5):  # agents that have names may come as a tuple too, in their order
        obs, info = env.reset(seed)
        assert policy(tuple(obs.values()), mask=tuple(env.open.values())) == tuple(policy(obs, info).values())
    for wrong in tuple(obs.values())[:1], dict(enumerate(obs.values())):
        with pytest.raises(utils.UsageError, match="small, large"):
            policy(wrong)


@pytest.mark.parametrize(
    ("limit", "flags", "gamma"),
    [(25, "", 0.96), (10, "--frame-stack 2", 0.9), (500, "", 0.99), (25, "--gamma 0.99", 0.99)],
)
def test_the_horizon_is_at_most_the_time_limit(limit, flags, gamma, monkeypatch):
    monkeypatch.setattr(toy_teams.Doors, "max_cycles", limit, raising=False)
    args, _ = harness.settled("sebulba_ippo", f"--env-id toy_teams:Doors --no-zero-sum {flags}")
    assert args.gamma == gamma


def test_worker_processes_end_with_their_run():
    call("--num-envs 4 --num-steps 32 --total-timesteps 128 --eval-episodes 0 --num-actor-threads 2")
    assert not [child for child in psutil.Process().children() if "serve" in " ".join(child.cmdline())]


def faulty(fault):
    kwargs = f"""--env-kwargs '{{"fault": "{fault}"}}' --no-zero-sum"""  # or random play would meet it first
    return (
        f"--env-id toy_teams:Differ-v0 {kwargs} {SMALL} --num-actor-threads 2 --eval-episodes 0 --run-dir run"
    )


def assert_all_end(workers):
    deadline = time.monotonic() + 10
    for pid in workers:
        while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def workers():
    return [int(path.name[7:]) for path in Path().glob("worker-*")]


@pytest.mark.processes
def test_an_env_that_raises_in_a_worker_ends_the_run_with_its_traceback():
    status, output = shell("sebulba_ippo", faulty("raise"))
    assert status == 1 and "simulator went away" in output and harness.latest("run").meta["step"] == 256
    assert_all_end(workers())


@pytest.mark.parametrize(("victim", "status"), [("worker", 1), ("run", -signal.SIGKILL)])
@pytest.mark.processes
def test_no_worker_outlives_a_kill_9_even_if_its_env_hangs(victim, status):
    with harness.launch("sebulba_ippo", faulty("hang")) as process:
        harness.wait_for(lambda: len(workers()) == 2, process)
        os.kill(workers()[0] if victim == "worker" else process.pid, signal.SIGKILL)
        assert process.wait(20) == status
        assert_all_end(workers())


def test_a_worker_whose_run_has_ended_leaves_quietly(capfd):
    _, env = harness.settled("sebulba_ippo", "--no-worker-processes")
    worker = WorkerEnvs(env, [0], contextlib.ExitStack())
    worker.process.stdout.close()
    with worker.process.stdin as requests:
        pickle.dump(np.zeros((1, 2, 1)), requests)
    assert worker.process.wait(60) == 1 and "Traceback" not in capfd.readouterr().err


def test_a_reward_for_an_agent_that_has_left_counts_for_the_team():
    *_, (rollout, episodes) = first_rollout("--env-id toy_teams:Legacy --num-steps 5 --team-reward")
    assert rollout.reward[3, 0, 1] == 2 + 10 and episodes[0]["charts/episodic_return"] == 2 + 8 + 10


def test_agents_learn_several_choices_from_images():
    flags = "--num-envs 4 --num-steps 32 --total-timesteps 1024 --learning-rate 1e-3 --clip-coef 0.2"
    result = call(f"--env-id toy_teams:Lookouts --team-reward {flags}")
    policy, env = ippo.load_policy(result.run_dir, deterministic=True), toy_teams.Lookouts()
    assert all(sum(env.step(policy(*env.reset(seed)))[1].values()) == 2 for seed in range(8))
