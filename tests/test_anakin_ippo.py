"""`anakin_ippo.py`: its memory, agents that leave, and its run."""

import functools
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
from cleanpod import anakin_ippo as ippo
from cleanpod_command import export
from numpy.testing import assert_allclose

import cleanpod_utils as utils
import harness
from harness import QUICK, assert_same_state, latest, parsed, series

call = functools.partial(harness.call, "anakin_ippo")
RELAY = "--env-id toy_plain_teams:Relay --recurrent-size 4 --no-zero-sum"
SMALL = "--num-envs 16 --num-steps 16 --learning-rate 5e-3 --recurrent-size 16 --eval-episodes 100"


def two_rollouts(flags):
    """Of one env and 6 steps each, under random weights."""
    args, env = harness.settled("anakin_ippo", f"{RELAY} --num-envs 1 --num-steps 6 --gamma 0.5 {flags}")
    args, network = utils.traced(args), ippo.build_network(args, env.spaces)
    agent = utils.take(ippo.init_agents(args, env), 0)
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: x + rng.normal(0, 0.2, x.shape), agent.learner.policy.params)
    policy = agent.learner.policy._replace(params=params)
    collect = functools.partial(harness.on_one_learner, ippo.collect, args, env, network, policy)
    envs, first, episodes = collect(agent.actors, jax.random.key(0))
    _, second, _ = collect(envs, jax.random.key(1))
    first, second = utils.take((first, second), np.s_[:, 0])
    return args, network, agent.learner._replace(policy=policy), first, second, episodes


@pytest.mark.parametrize("flags", ["", "--cell lstm --centralized-critic"])
def test_a_sequence_is_its_steps_one_by_one_and_the_memory_is_cleared_at_a_first_step(flags):
    args, network, state, *rollouts, _ = two_rollouts(flags)
    apply = jax.jit(functools.partial(network.apply, state.policy.params))
    no = np.zeros(2, bool)
    for time in range(12):
        rollout, t = rollouts[time // 6], time % 6
        obs = utils.take(rollout.obs, t)
        assert obs.vector[0, 0] == time % 4 and (rollout.first[t] == (time % 4 == 0)).all()
        if time % 4 == 0:
            memory = ippo.blank_memory(network, 2)
        dist, value, memory = apply(obs, no, memory)
        assert_allclose(
            (rollout.value[t], rollout.log_prob[t]), (value, dist.log_prob(rollout.action[t])), 1e-4
        )
        later = obs.vector + np.isin(np.arange(obs.vector.shape[1]), [0, 3])  # the time, and the state's
        assert_allclose(rollout.next_value[t], apply(obs._replace(vector=later), no, memory)[1], 1e-4)
    for rollout in rollouts:
        dist, value, _ = apply(*utils.merge_axes((rollout.obs, rollout.first, rollout.memory)))
        assert_allclose(value, rollout.value.ravel(), 1e-4)
        assert_allclose(dist.log_prob(utils.merge_axes(rollout.action)), rollout.log_prob.ravel(), 1e-4)


def test_an_agent_that_has_left_counts_in_no_loss_and_scores_are_the_envs_own():
    args, network, state, rollout, _, episodes = two_rollouts("--num-minibatches 1")
    assert rollout.terminated.T.tolist() == [[0, 1, 1, 1, 0, 1], [0] * 6]
    assert rollout.truncated.T.tolist() == [[0] * 6, [0, 0, 0, 1, 0, 0]]
    scores = {tag: x.sum() for tag, x in episodes.items() if "return" in tag}
    assert scores == {
        "charts/episodic_return": 42,
        "agent/0/episodic_return": 2,
        "agent/1/episodic_return": 40,
    }

    def learn(rollout):
        batch = jax.tree.map(lambda x: x[None, :, None], rollout)  # one device, one env
        learn = functools.partial(ippo.learn_as_agents, args, network, state, actor_moments=None, progress=0)
        return jax.tree.leaves(jax.vmap(learn, axis_name="learner")(batch))

    gone = np.s_[2:4, 0]
    junk = {name: getattr(rollout, name).at[gone].set(99) for name in ("value", "reward", "return_so_far")}
    junk["obs"] = rollout.obs._replace(vector=rollout.obs.vector.at[gone].set(99))
    learn = jax.jit(learn)
    for plain, other in zip(learn(rollout), learn(rollout._replace(**junk))):
        assert_allclose(plain, other, atol=1e-6)


def test_under_the_teams_reward_its_return_runs_on():
    *_, rollout, _, _ = two_rollouts("--team-reward")
    returns = ippo.gae(rollout, 0.5, 1.0) + rollout.value
    wanted = 11 + 11 / 2 + 10 / 4 + 10 / 8 + rollout.next_value[3, 1] / 16
    assert_allclose(returns[0], [wanted] * 2, 1e-5)
    assert_allclose(rollout.return_so_far[:, 0], [11, 16.5, 18.25, 19.125, 11, 16.5])


@pytest.mark.parametrize("flags", ["", "--centralized-critic --policy-per-agent --cell none"])
def test_an_agent_learns_to_leave_for_the_good_of_its_team(flags):
    result = call(f"--env-id toy_plain_teams:Sacrifice {SMALL} {flags} --total-timesteps 8192")
    assert result.eval_returns[0] < 7 and result.eval_returns[-1] > 9.5


@pytest.mark.parametrize(("cell", "low", "high"), [("gru", 0.97, 1), ("none", 0.3, 0.7)])
def test_one_agent_recalls_a_cue_only_with_a_memory(cell, low, high):
    result = call(f"--env-id toy_plain_teams:Cue {SMALL} --cell {cell} --total-timesteps 3e4")
    assert low < result.eval_returns[-1] <= high
    if cell == "gru":
        policy = ippo.load_policy(result.run_dir, deterministic=True)
        actions = [policy(obs) for obs in np.r_[[[[-1], [1]]], np.zeros((5, 2, 1))]]
        assert actions[-1].tolist() == [0, 1]


@pytest.mark.slow
def test_a_resume_ends_bit_for_bit_and_each_seed_is_its_single_run():
    flags = f"{QUICK['anakin_ippo']} {RELAY} --num-steps 6 --total-timesteps 96 --eval-every 24 --opponents 0"
    call(f"{flags} --num-seeds 2 --run-dir whole")
    ippo.main(parsed("anakin_ippo", f"{flags} --num-seeds 2 --run-dir parts"), lambda step, _: step > 0)
    assert latest("parts").step == 24
    call(f"--resume parts {RELAY}")
    assert_same_state("whole", "parts")
    call(f"{flags} --seed 2 --run-dir one")
    for name, x in latest("one").arrays.items():
        assert_allclose(latest("whole").arrays[name][1], x[0], atol=1e-4, err_msg=name)
    assert series("whole", "seed2/eval/return")[-1] == (96, 40)
    assert call(f"--resume one {RELAY} --opponents 1 --total-timesteps 120").eval_returns[-1] == 2


@pytest.mark.slow
def test_a_saved_team_is_exported_for_any_batch_and_insists_on_its_masks():
    flags = "--env-id pgx/tic_tac_toe --cell gru --total-timesteps 128 --eval-episodes 0 --run-dir run"
    call(f"{QUICK['anakin_ippo']} {flags}")
    policy = ippo.load_policy("run")
    with pytest.raises(utils.UsageError, match="action mask is missing"):
        policy(np.zeros((1, 2, 3, 3, 2)))
    export.main(Path("run"), Path("policy.onnx"))
    session = onnxruntime.InferenceSession("policy.onnx")
    for batch in (1, 2, 5):
        kinds = {"tensor(bool)": bool, "tensor(float)": np.float32}
        inputs = {x.name: np.ones((batch, *x.shape[1:]), kinds[x.type]) for x in session.get_inputs()}
        assert session.run(None, inputs)[0].shape == (batch,)
