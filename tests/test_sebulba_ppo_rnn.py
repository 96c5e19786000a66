"""What a memory adds to PPO: sequences, resets, time limits and a saved policy's state."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from cleanpod import sebulba_ppo_rnn as rnn
from numpy.testing import assert_allclose

import cleanpod_utils as utils
import harness
import toy_envs
import toy_spaces
from harness import SHORT, series

call = functools.partial(harness.call, "sebulba_ppo_rnn")


@pytest.mark.parametrize(("cell", "shared"), [("lstm", False), ("gru", True)])
def test_each_episode_is_played_from_a_clear_memory_that_also_values_its_final_observation(cell, shared):
    """Episodes of 7 steps in rollouts of 5, against each episode alone, one step at a time."""
    flags = f"--env-id toy_envs:Toy-v0 --num-envs 2 --num-steps 5 --cell {cell} --feed-reward --no-norm-obs"
    flags += " --shared-torso" if shared else ""
    args, network, (policy, *_), collected = harness.rollouts("sebulba_ppo_rnn", flags, 3)
    rollouts = [rollout for rollout, _ in collected]
    whole, apply = jax.tree.map(lambda *x: np.concatenate(x), *rollouts), jax.jit(network.apply)
    blank = rnn.no_past(args, SimpleNamespace(action_width=1), 2)
    for start in (0, 7):
        (past, memory), values = blank, []
        for t in range(8):
            _, value, memory = apply(policy.params, obs := utils.Obs(np.full((2, 1), t, "f")), past, memory)
            past = rnn.Past(whole.action[start + t], np.ones(2, "f"), np.zeros(2, bool))
            values.append(value)
        assert_allclose(whole.value[start : start + 7], values[:7], atol=1e-5)
        assert_allclose(whole.next_value[start : start + 7], values[1:], atol=1e-5)
    assert np.abs(values[7] - apply(policy.params, obs, *blank)[1]).min() > 1e-4

    # The learner's replay, from the stored memory and across the reset in the second rollout.
    steps = jax.tree.map(rnn.flatten, rollouts[1])
    dist, value, _ = network.apply(policy.params, steps.obs, steps.past, steps.memory)
    assert_allclose(value, steps.value, atol=1e-5)
    assert_allclose(dist.log_prob(steps.action), steps.log_prob, atol=1e-6)


@pytest.mark.parametrize("lag", [0, 1])
def test_the_ratio_is_1_until_the_policy_moves(lag, monkeypatch):
    """The whole learner, on each rollout, with the very policy that collected it."""
    sent, errors, learn, collect = [], [], rnn.learn_on_mesh, rnn.Actor.collect

    def replay(mesh, args, network, state, rollout, *rest):
        metrics = learn(mesh, args, network, state._replace(policy=sent[len(errors)]), rollout, *rest)[1]
        errors.append((metrics["losses/approx_kl"], rollout.terminated[:-1].any()))
        return learn(mesh, args, network, state, rollout, *rest)

    monkeypatch.setattr(rnn.Actor, "collect", lambda actor, own: sent.append(own) or collect(actor, own))
    monkeypatch.setattr(rnn, "learn_on_mesh", replay)
    flags = "--update-epochs 1 --num-minibatches 1 --learning-rate 0.03 --feed-reward --eval-episodes 0"
    result = call(f"{SHORT} {flags} --policy-lag {lag}")
    assert len(errors) == 8 and all(abs(kl) < 1e-7 and has_reset for kl, has_reset in errors)
    assert (max(kl for _, kl in series(result.run_dir, "losses/approx_kl")) > 1e-4) == bool(lag)


def test_it_learns_to_recall_and_a_saved_policy_remembers_until_it_is_reset():
    result = call("--env-id toy_envs:Recall-v0 --total-timesteps 2e5 --eval-every 5000 --target-return 1")
    assert result.eval_returns[-1] == 1 and result.steps < 60_000
    policy, env, memories = rnn.load_policy(result.run_dir, deterministic=True), toy_envs.Recall(), {}
    for seed in range(8):
        (obs, _), ended = env.reset(seed=seed), False
        policy.reset()
        while not ended:
            obs, reward, ended, *_ = env.step(policy(obs))
        memory = policy.kept.memory[1]
        assert reward == 1 and (memories.setdefault(env.cue, memory) == memory).all()
    assert len(memories) == 2


@pytest.mark.parametrize(
    ("env", "options"), [("Jobs", {"mask": "observation"}), ("Aim", {"action": "floats"}), ("Camera", {})]
)
def test_other_spaces_train_and_play(env, options):
    """These envs assert that an action is legal."""
    flags = {"num_envs": 2, "num_steps": 8, "num_minibatches": 1, "total_timesteps": 16, "eval_episodes": 0}
    result = rnn.main(rnn.Args(env_id=f"toy_spaces:{env}", env_kwargs=options, **flags))
    policy, env = rnn.load_policy(result.run_dir), getattr(toy_spaces, env)(**options)
    obs, _ = env.reset(seed=0)
    for _ in range(3):
        assert env.action_space.contains(action := policy(obs))
        obs, *_ = env.step(action)
