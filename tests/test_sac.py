"""`sac.py`: its maths by hand, its replay against a list, and that it learns."""

import functools
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cleanpod import sac
from gymnasium.spaces import Box
from numpy.testing import assert_allclose, assert_array_equal

import cleanpod_utils as utils
import harness
from cleanpod_utils.learn import replay as rings
from cleanpod_utils.machine import limits
from cleanpod_utils.run import checkpoints
from harness import latest, series, shell
from streams import IMAGES, play

call = functools.partial(harness.call, "sac")
SMALL = "--hidden-sizes 32 32 --batch-size 64 --learning-starts 200 --learning-rate 3e-3 --q-lr 3e-3"
SHORT = "--hidden-sizes 8 --batch-size 8 --learning-starts 64 --total-timesteps 128 --eval-episodes 0"


def test_n_step_returns_by_hand():
    """The rows: no end; a termination at the second step; a cut at the first, before a termination."""
    terminated, cut = np.zeros((2, 3, 3), bool)
    terminated[1, 1] = terminated[2, 2] = cut[2, 0] = True
    reward, discount, steps = sac.n_step_return(np.tile([1.0, 2, 4], (3, 1)), terminated, cut, 0.5)
    assert (reward.tolist(), discount.tolist(), steps.tolist()) == ([3, 2, 1], [0.125, 0, 0.5], [3, 2, 1])


def test_the_discrete_value_is_an_exact_expectation():
    candidates = sac.Softmax(jnp.log(jnp.array([[0.25, 0.75]]))).candidates(None)
    q = sac.combined(sac.Args(min_q=True), jnp.array([[[4.0], [9]], [[5], [8]]]))
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    assert_allclose(sac.soft_value(q, candidates, 2.0), [0.25 * 4 + 0.75 * 8 + 2 * entropy], rtol=1e-6)


def test_the_squashed_density_by_hand():
    """u = 0.5 + 2 * -0.5, one half of a deviation from the mean."""
    dist = sac.SquashedGaussian(jnp.array([[0.5]]), jnp.log(jnp.array([[2.0]])))
    weight, log_prob, action = dist.candidates(jnp.array([[-0.5]]))
    density = math.exp(-0.125) / (2 * math.sqrt(2 * math.pi)) / (1 - math.tanh(0.5) ** 2)
    assert_allclose(
        [weight, log_prob, action], [[[1]], [[math.log(density)]], [[-math.tanh(0.5)]]], rtol=1e-6
    )
    assert dist.sample(jnp.array([[-0.5]])) == action


@pytest.mark.parametrize("mean", [-20.0, 20.0])
def test_a_saturated_tanh_stays_finite(mean):
    def log_prob(mean):
        return sac.SquashedGaussian(mean.reshape(1, 1), jnp.zeros((1, 1))).candidates(0.0).log_prob.sum()

    expected = 40 - math.log(4) - math.log(2 * math.pi) / 2, math.copysign(2, mean)
    assert_allclose(jax.value_and_grad(log_prob)(jnp.float32(mean)), expected, rtol=1e-6)


@pytest.mark.parametrize(("huber", "of_two"), [(False, 4), (True, 3)])
def test_the_critic_loss_by_hand(huber, of_two):
    """The targets are 1 + 0.5 * 4 and 2."""
    batch = sac.Batch(None, None, jnp.array([1.0, 2]), jnp.array([0.5, 0]), None, None)
    loss, _ = sac.critic_loss(jnp.array([[3.0, 4], [2, 2]]), jnp.array([4.0, 100]), batch, huber)
    assert loss == (0 + of_two) / 2 + (1 + 0) / 2


def test_the_temperature_sees_only_the_gap_in_entropy():
    def loss(log_alpha, log_prob):
        candidates = sac.Candidates(jnp.ones((1, 1)), log_prob.reshape(1, 1), None)
        return sac.policy_loss(jnp.ones((1, 1)), candidates, jnp.exp(log_alpha), -1.0)[0]

    assert_allclose(jax.grad(loss, (0, 1))(jnp.log(0.5), jnp.float32(-2)), [2 - -1, 0.5])


@pytest.mark.parametrize("image", [None, *IMAGES])
@pytest.mark.parametrize("seed", range(2))
def test_replay_equals_a_list(image, seed, monkeypatch):
    """Both rings wrap several times, and short episodes make the ring of planes run out first."""
    monkeypatch.setattr(rings, "planes_per_step", lambda _: 1.5 * IMAGES[image][1] if image else 0)
    env, rollouts, history = play(image, seed, envs=2, cycles=12, steps=7)
    replay = sac.Replay(sac.Args(num_envs=2, buffer_size=40, n_step=3, gamma=0.5), env)
    for cycle, rollout in enumerate(rollouts, 1):
        rollout["action"] = rollout["action"][..., None]
        replay.add(sac.Rollout(*(rollout[name] for name in sac.Rollout._fields)))
        batch, seen = replay.sample(np.random.default_rng(cycle), (400,)), set()
        for obs, action, reward, discount, next_obs, _ in zip(*jax.tree.leaves(batch)):
            t, env = divmod(int(action[0]), 2)
            total, weight = 0, 1
            for step in history[env][t : min(t + 3, 7 * cycle)]:
                total, weight = total + weight * step["reward"], 0 if step["terminated"] else weight / 2
                if step["terminated"] or step["truncated"]:
                    break
            assert np.array_equal(obs, history[env][t]["obs"]) and np.array_equal(next_obs, step["next_obs"])
            assert (reward, discount) == (total, weight)
            seen.add((7 * cycle - t, env))
        ages = range(1, min(5 if image else 20, 7 * cycle) + 1)
        assert seen >= {(age, env) for age in ages for env in (0, 1)} and max(seen)[0] <= 20


def test_a_million_atari_steps_take_7_5_gb_and_a_frame_each(monkeypatch):
    monkeypatch.setattr(limits, "memory_limit", lambda: 4e9)
    args, env = harness.settled("sac", "--env-id Breakout-v5 --num-envs 1")
    with pytest.raises(
        utils.UsageError, match=r"would take 7.5 GB.*lower --buffer-size to make it at least 2.3 times"
    ):
        sac.Replay(args, env)


def test_pendulum_is_learned(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    flags = "--preset fast --hidden-sizes 64 64 --learning-starts 1000 --eval-every 2000 --target-return -250"
    status, output = shell(
        "sac", f"--env-id Pendulum-v1 {flags} --total-timesteps 2e4 --seed 2 --run-dir run"
    )
    (_, before), *_, (_, after) = series("run", "eval/return")
    assert status == 0 and before < -800 and after >= -250 and output.startswith("replay: 1,000,000 steps in")


def test_the_normaliser_travels_with_the_policy():
    result = call(f"--env-id toy_envs:FarAway-v0 {SMALL} --norm-obs --gamma 0 --total-timesteps 640")
    assert result.eval_returns[-1] == 7 == call(f"--evaluate {result.run_dir}").eval_returns[0]


def test_the_warm_up_is_uniform_and_fractions_of_updates_add_up():
    flags = "--learning-starts 640 --total-timesteps 1280 --updates-per-step 0.1 --policy-frequency 4"
    call(f"--env-id Pendulum-v1 {SHORT} {flags} --hold-noise 1 --run-dir run --save-replay")
    state = latest("run").arrays  # steps 576 to 1280 are owed 32 - 14 groups of 4 updates
    assert (state["critic_opt_state/count"], state["policy_opt_state/count"]) == (72, 18)
    actions = np.load("run/replay.npz")["steps/action/0"][:160]
    assert_allclose(np.histogram(actions, 4, (-1, 1))[0], 160, atol=40)


def test_the_targets_follow_by_tau():
    flags = "--updates-per-step 0.015625 --policy-frequency 1 --checkpoint-every 64 --tau 0.25"
    call(f"--env-id Pendulum-v1 {SHORT} {flags} --run-dir run")
    new, old = (
        checkpoints.first_intact([file]).arrays for file in checkpoints.checkpoint_files(Path("run")).values()
    )
    name = "params/Dense_0/kernel"
    expected = 0.75 * old[f"targets/1/{name}"] + 0.25 * new[f"critics/{name}"]
    assert_allclose(new[f"targets/1/{name}"], expected, atol=1e-6)
    assert abs(new[f"targets/1/{name}"] - old[f"targets/1/{name}"]).max() > 1e-4


def test_cross_q_normalises_both_steps_together_and_has_no_use_for_targets():
    args = sac.Args(
        hidden_sizes=(5,),
        cross_q=True,
        min_q=True,
        backup_entropy=True,
        norm_obs=False,
        autotune=False,
        alpha=0.5,
    )
    spaces, rng = harness.spaces_of(Box(-9, 9, (3,)), Box(-1, 1, (2,))), np.random.default_rng(0)
    network = sac.build_network(args, spaces)
    state = harness.first_state("sac", args, spaces)
    state = state._replace(targets=jax.tree.map(lambda x: x * np.nan, state.targets))
    shapes = (4, 3), (4, 2), 4, 4, (4, 3), (4, 2, 2)
    batch = sac.Batch(*(rng.normal(size=shape).astype(np.float32) for shape in shapes))
    obs, next_obs = batch.obs, batch.next_obs
    batch = batch._replace(obs=utils.Obs(obs), next_obs=utils.Obs(next_obs))
    _, (_, batch_stats, metrics) = harness.on_one_learner(sac.q_gradient, args, network, state, batch)

    following = network.head.apply(state.policy.head, next_obs, None).candidates(batch.noise[:, 1])
    x, q = np.block([[obs, batch.action], [next_obs, np.array(following.action)]]), []
    for first, last in (("Dense_0", "Dense_1"), ("Dense_2", "Dense_3")):
        hidden = np.maximum(0, x @ state.critics["params"][first]["kernel"])
        hidden = (hidden - hidden.mean(0)) / np.sqrt(hidden.var(0) + 1e-3)
        q.append(10 * hidden @ state.critics["params"][last]["kernel"][:, 0])
    now, then = np.split(np.array(q), 2, axis=1)
    target = batch.reward + batch.discount * (then.min(0) - 0.5 * following.log_prob[0])
    assert_allclose(metrics["losses/qf_loss"], ((now - target) ** 2).mean(), rtol=1e-4)
    frozen = network.critics.apply(state.critics | batch_stats, obs, batch.action)  # as for the policy
    assert_allclose(frozen[:, 0], now, atol=1e-4)


def test_breakout_trains_on_the_frames_that_it_saw():
    flags = "--buffer-size 500 --batch-size 2 --updates-per-step 0.02 --num-envs 1 --num-steps 128"
    result = call(f"--env-id Breakout-v5 {SHORT} {flags} --save-replay")
    saved = np.load(result.run_dir / "replay.npz")
    assert series(result.run_dir, "losses/qf_loss") and 128 < saved["planes_written/0"][0] < 145
    assert sac.load_policy(result.run_dir)(np.zeros((4, 84, 84), np.uint8)) in range(4)


def test_a_resume_does_not_join_two_episodes():
    flags = f"--env-id toy_envs:Toy-v0 {SHORT} --save-replay --run-dir run"
    call(flags)
    call("--resume run --total-timesteps 192")
    saved = np.load("run/replay.npz")
    obs, next_obs = (saved[f"steps/{name}/vector/0"][:48, 0, 0] for name in ("obs", "next_obs"))
    assert obs[29:34].tolist() == [1, 2, 3, 0, 1]
    assert_array_equal(next_obs, obs + 1)
    assert saved["steps/truncated/0"][29:34, 0].tolist() == [False, False, True, False, False]


@pytest.mark.slow
def test_discrete_sac_swings_acrobot_up_with_a_bounded_temperature(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    status, _ = shell("sac", "--env-id Acrobot-v1 --target-return -150 --eval-every 2000 --run-dir run")
    step, score = series("run", "eval/return")[-1]
    assert status == 0 and score >= -150 and step < 30_000
    assert max(alpha for _, alpha in series("run", "losses/alpha")) < 2
