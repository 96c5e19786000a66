"""`r2d2.py`: its maths by hand, its replay against a list, and that it learns."""

import functools
import itertools
import json
import math
import re

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cleanpod import r2d2
from numpy.testing import assert_allclose

import cleanpod_utils as utils
import harness
import toy_envs
from cleanpod_utils.learn import replay as rings
from cleanpod_utils.machine import limits
from harness import latest, series, shell
from streams import IMAGES, play

call = functools.partial(harness.call, "r2d2")
SHORT = "--num-envs 4 --num-steps 32 --learning-starts 128 --total-timesteps 128 --eval-episodes 0"


def h(x):
    return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + x / 1000


def test_rescaling_by_hand_and_its_inverse():
    assert_allclose(r2d2.rescale(jnp.array([-8.0, 0, 3, 99])), [-2.008, 0, 1.003, 9.099], rtol=1e-6)
    x = jnp.array([-1e6, -3, -1e-5, 0, 1e-5, 0.5, 1e6])
    assert_allclose(r2d2.unscale(r2d2.rescale(x)), x, rtol=1e-5)


def test_targets_by_hand():
    """Two steps, a time limit, its final observation, a termination, and a new episode.

    The online network prefers action 1, which the target network values at 8 * (row + 1), and not best.
    """
    is_step, terminated = np.array([[1, 1, 1, 0, 1, 1, 1, 1], [0, 0, 0, 0, 1, 0, 0, 0]], bool)[..., None]
    reward = np.array([1, 2, 3, np.nan, 5, 6, 7, 8])[:, None]
    q = np.tile([0.0, 1], (8, 1, 1))
    target_q = np.array([[[h(999), h(8 * (row + 1))]] for row in range(8)])
    is_random = np.zeros_like(is_step)
    rows = r2d2.Sequences(r2d2.no_inputs(utils.Obs(), 1), None, reward, terminated, is_step, is_random)
    target = r2d2.n_step_target(q, target_q, rows, 0.5, 2)
    expected = [1 + 1 + 24 / 4, 2 + 1.5 + 32 / 4, 3 + 32 / 2, 32, 5, 6 + 3.5 + 64 / 4]
    assert_allclose(target[:, 0], [h(x) for x in expected], rtol=1e-5)


def test_a_target_ends_before_a_random_action_but_may_begin_with_one():
    no, is_random = np.zeros((5, 1), bool), np.array([[0], [0], [1], [0], [0]], bool)
    rows = r2d2.Sequences(r2d2.no_inputs(utils.Obs(), 1), None, np.ones((5, 1)), no, ~no, is_random)
    q = np.full((5, 1, 2), h(100))
    assert_allclose(r2d2.n_step_target(q, q, rows, 1.0, 2)[:, 0], [h(102), h(101), h(102)], rtol=1e-5)


def best_score(env_id, steps, target, seed=1):
    flags = f"--total-timesteps {steps} --target-return {target} --eval-every 5000 --eval-episodes 200"
    shell("r2d2", f"--env-id {env_id} {flags} --deterministic --seed {seed} --run-dir seed{seed}")
    return max(value for _, value in series(f"seed{seed}", "eval/return"))


@pytest.mark.slow
def test_the_defaults_open_a_lock_that_held_actions_cannot(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    assert best_score("toy_envs:Combination", 2e4, 1) == 1


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_defaults_cross_the_frozen_lake(monkeypatch):
    """On two seeds of three, within the default budget. At 60k steps, a CPU's rounding decides that."""
    monkeypatch.delenv("XLA_FLAGS")
    crossing = (seed for seed in (1, 2, 3) if best_score("FrozenLake-v1", 2e5, 0.6, seed) >= 0.6)
    assert len(list(itertools.islice(crossing, 2))) == 2


@pytest.mark.slow
def test_the_defaults_reach_the_goal_of_an_empty_grid():
    flags = "--env-id MiniGrid-Empty-Random-5x5-v0 --total-timesteps 2e4 --eval-every 0 --deterministic"
    assert call(flags).eval_returns[-1] > 0.8


def test_loss_and_priorities_by_hand_whatever_the_padding():
    q, is_step = jnp.array([[1.0, 2], [-3, 77]]), jnp.array([[True, True], [True, False]])
    loss, (priority, _) = r2d2.r2d2_loss(q, jnp.zeros((2, 2)), is_step, jnp.array([1, 0.5]))
    assert_allclose([loss, *priority], [(5 + 0.5 * 2) / 2, 0.9 * 3 + 0.1 * 2, 2], rtol=1e-6)


def test_importance_weights_are_scaled_over_all_devices():
    weigh = jax.vmap(lambda p: r2d2.importance_weights(p, 0.5), axis_name="learner")
    assert_allclose(weigh(jnp.array([[0.04, 0.16], [0.01, 0.25]])), [[0.5, 0.25], [1, 0.2]], rtol=1e-6)


def test_the_ladder_is_over_all_envs_and_decays():
    args = r2d2.Args(num_envs=8, epsilon=0.4, epsilon_decay_steps=100)
    assert_allclose(r2d2.epsilons(args, range(6, 8), 100), [0.4**7, 0.4**8])
    assert_allclose([r2d2.epsilons(args, range(1), step)[0] for step in (0, 50, 999)], [1, 0.7, 0.4])


def test_the_lstm_is_flaxs():
    rng = np.random.default_rng(0)
    kernel, memory, drive = (np.float32(rng.normal(size=shape)) for shape in [(12, 3), (6, 2), (12, 2)])
    params = {}
    for gate, own, picks in zip("ifgo", np.split(kernel, 4), np.split(np.eye(12, dtype="f"), 4)):
        params[f"i{gate}"] = {"kernel": picks.T}
        params[f"h{gate}"] = {"kernel": own.T, "bias": np.full(3, gate == "f", "f")}
    (cell, output), _ = nn.LSTMCell(3).apply({"params": params}, (memory[3:].T, memory[:3].T), drive.T)
    assert_allclose(
        r2d2.lstm_step(memory.T, drive.T, memory.T[:, : len(kernel.T)] @ kernel.T),
        np.hstack([output, cell]),
        atol=1e-5,
    )


def swap(tree):
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def random_batch(args, network):
    rng, shape = np.random.default_rng(0), (args.burn_in + 4 + args.n_step, 2)
    floats, actions = np.float32(rng.normal(size=(3, *shape))), rng.integers(2, size=(2, *shape))
    inputs = r2d2.Inputs(utils.Obs(floats[0, ..., None]), actions[0], floats[1], np.zeros(shape, bool))
    no = np.zeros(shape, bool)
    rows = r2d2.Sequences(inputs, actions[1], floats[2], no, ~no, no)
    return r2d2.Batch(swap(rows), network.blank_memory(2) + 0.5, np.float32([0.1, 0.2]))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_the_memory_is_cleared_at_an_episodes_first_step_and_only_there(cell):
    args, network = r2d2.Args(burn_in=0, n_step=1), r2d2.Network(2, (4,), cell, 4, 0)
    rows, memory, _ = random_batch(args, network)
    inputs = swap(rows.inputs)
    inputs.first[2] = True
    params, apply = network.init(jax.random.key(0), inputs, memory), jax.jit(network.apply)
    q = apply(params, inputs, memory)[0]
    inputs = jax.tree.map(np.copy, inputs)
    inputs.obs.vector[:2] += 1
    inputs.last_action[2], inputs.last_reward[2] = 1 - inputs.last_action[2], 50
    assert_allclose(apply(params, inputs, -memory)[0][2:], q[2:])
    inputs.last_reward[3] += 1
    assert (apply(params, inputs, memory)[0][4] != q[4]).all()


def test_the_motion_gain_magnifies_only_what_differs_within_a_stack():
    plain, keen = (r2d2.Network(2, (), "gru", 4, motion_gain=gain) for gain in (0.0, 3.0))
    obs, memory = np.full((1, 1, 2, 36, 36), 50, np.uint8), plain.blank_memory(1)
    obs[..., 9, 9], magnified = (100, 20), np.float32(obs)
    magnified[..., 9, 9] = 100 + 3 * 40, 20 - 3 * 40
    inputs = r2d2.Inputs(utils.Obs(image=obs), np.zeros((1, 1), int), np.zeros((1, 1)), np.ones((1, 1), bool))
    params = jax.jit(plain.init)(jax.random.key(0), inputs, memory)
    after = jax.jit(keen.apply)(params, inputs, memory)[1]
    assert_allclose(
        after,
        jax.jit(plain.apply)(params, inputs._replace(obs=utils.Obs(image=magnified)), memory)[1],
        atol=1e-6,
    )
    assert np.abs(after - jax.jit(plain.apply)(params, inputs, memory)[1]).max() > 1e-3


def test_the_burn_in_only_warms_the_memory_up():
    """The same gradient comes from the trained rows alone, if they start from the warmed memory."""
    args = r2d2.Args(burn_in=3, n_step=2, gamma=0.9, hidden_sizes=(4,), recurrent_size=4)
    spaces = harness.spaces_of(gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2))
    network, state = r2d2.build_network(args, spaces), harness.first_state("r2d2", args, spaces)
    batch = random_batch(args, network)
    batch.sequences.reward[:, :3] = np.nan
    burn_in, rest = (jax.tree.map(lambda x, s=s: x[s], batch.sequences) for s in (np.s_[:, :3], np.s_[:, 3:]))
    warmed = network.apply(state.policy.params, swap(burn_in.inputs), batch.memory)[1]

    def gradient(args, batch):
        f = jax.vmap(lambda _: r2d2.gradient(args, network, state, batch), axis_name="learner")
        return jax.flatten_util.ravel_pytree(jax.jit(f)(np.zeros(1)))[0]

    without = gradient(r2d2.Args(burn_in=0, n_step=2, gamma=0.9), r2d2.Batch(rest, warmed, batch.probability))
    assert_allclose(gradient(args, batch), without, atol=1e-5, equal_nan=False)


def filled_replay(image, seed, **flags):
    """Yields the replay after each cycle, with each env's rows so far as a list."""
    env, rollouts, history = play(image, seed, envs=2, cycles=14, steps=7)
    sizes = {"burn_in": 6, "sequence_length": 4, "sequence_stride": 3, "n_step": 2, "buffer_size": 60}
    replay = r2d2.Replay(r2d2.Args(num_envs=2, cell="gru", recurrent_size=1, **sizes | flags), env)
    for cycle, rollout in enumerate(rollouts, 1):
        inputs = r2d2.Inputs(
            rollout.pop("obs"), rollout["action"] - 2, -rollout["reward"], rollout.pop("first")
        )
        replay.add(
            r2d2.Rollout(
                inputs, memory=rollout["action"][..., None], is_random=rollout["terminated"], **rollout
            )
        )
        lists = [[None] * 6, [None] * 6]
        for rows, steps in zip(lists, history):
            for step in steps[: 7 * cycle]:
                rows.append(step | {"is_step": True, "last_action": step["action"] - 2})
                if step["truncated"] and not step["terminated"]:
                    final = {"obs": step["next_obs"], "last_action": step["action"], "first": False}
                    rows.append(final | {"last_reward": step["reward"], "is_step": False})
        yield replay, lists


@pytest.mark.parametrize("image", [None, *IMAGES])
@pytest.mark.parametrize("seed", range(2))
def test_replay_equals_a_list(image, seed, monkeypatch):
    """Both rings wrap several times, and most episodes are shorter than the burn-in."""
    monkeypatch.setattr(rings, "planes_per_step", lambda _: 1.25 * IMAGES[image][1] if image else 0)
    trained = set()
    for replay, lists in filled_replay(image, seed):
        keys, batch = replay.sample(np.random.default_rng(0), 1, 200)
        columns = batch.sequences.inputs._asdict() | batch.sequences._asdict()
        (columns["obs"],) = jax.tree.leaves(columns["obs"])
        starts = set()
        for n in np.unique(keys[0], return_index=True)[1]:
            offset = 6 + columns["is_step"][0, n, 6:].argmax()
            action = columns["action"][0, n, offset]
            rows = lists[action % 2]
            start = [row and row.get("action") for row in rows].index(action) - offset
            assert start % 3 == 0 and len(rows) - 30 <= start <= len(rows) - 12
            first = rows[start] or {"action": 0}
            assert not first.get("is_step", True) or batch.memory[0, n] == first["action"]
            for t, row in enumerate(rows[start : start + 12]):
                expected = row or {"is_step": False}
                assert all(
                    np.array_equal(columns[k][0, n, t], expected[k]) for k in expected.keys() & columns
                )
            trained |= {row.get("action") for row in rows[start + 6 : start + 10]}
            starts.add(start)
        assert image or len(starts) >= min(6, (len(lists[0]) - 9) // 3)
    assert trained >= set(range(2 * 90))  # all but the newest, an env's very first steps included


def test_sequences_are_drawn_by_priority_and_new_ones_have_the_highest():
    cycles = filled_replay(None, 0, priority_exponent=0.5, stored_state=False)
    replay, _ = next(cycles)
    first, second = np.flatnonzero(replay.weights)
    replay.prioritise(np.array([first, second]), np.array([1.0, 9]))
    keys, batch = replay.sample(np.random.default_rng(0), 1, 4000)
    assert (keys == second).mean() == pytest.approx(0.75, abs=0.03)
    assert_allclose(batch.probability, np.where(keys == second, 0.75, 0.25), rtol=1e-5)
    next(cycles)
    assert_allclose(np.unique(replay.weights), [0, 1, 3], rtol=1e-5)
    assert np.isclose(replay.weights, 3).sum() > 3
    assert replay.memories.any() and not replay.sample(np.random.default_rng(0), 1, 50)[1].memory.any()


def test_a_rollout_holds_what_the_network_was_fed_and_a_resume_does_not_join_episodes():
    call(f"--env-id toy_envs:Toy-v0 {SHORT} --save-replay --run-dir run")
    call("--resume run --total-timesteps 256")
    saved = np.load("run/replay.npz")
    rows = {name.split("/")[-2]: saved[name][8:80, 0] for name in saved if name.startswith("rows/")}
    obs = rows["vector"][:, 0]
    assert obs[:10].tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 0, 1] and obs[34:38].tolist() == [2, 3, 0, 1]
    assert (rows["first"] == (obs == 0)).all() and (rows["is_step"][:-1] == (obs[1:] > 0)).all()
    going = ~rows["first"][1:]
    assert (rows["last_action"][1:] == rows["action"][:-1])[going].all() and rows["last_reward"][1:][
        going
    ].all()
    assert saved["memories/0"][1:8].any(-1).all()


def test_a_million_atari_steps_take_under_8_gb_and_less_with_smaller_frames(monkeypatch):
    monkeypatch.setattr(limits, "memory_limit", lambda: 2e9)
    for kwargs, size in [({}, 7.7), ({"img_height": 42, "img_width": 42}, 2.1)]:
        args, env = harness.settled("r2d2", f"--env-kwargs '{json.dumps(kwargs)}' --sequence-stride 20")
        with pytest.raises(utils.UsageError, match=rf"would take {size} GB.*lower --buffer-size"):
            r2d2.Replay(args, env)


def test_cartpole_is_learned_with_the_defaults(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    status, _ = shell("r2d2", "--env-id CartPole-v1 --target-return 200 --eval-every 2000 --run-dir run")
    (_, before), *_, (_, after) = series("run", "eval/return")
    assert status == 0 and before < 100 and after >= 200
    policy, env = r2d2.load_policy("run"), gym.make("CartPole-v1")
    steps = 0
    for seed in range(5):
        (obs, _), ended = env.reset(seed=seed), False
        policy.reset()
        while not ended:
            obs, _, terminated, truncated, _ = env.step(policy(obs, reward=1))
            steps, ended = steps + 1, terminated or truncated
    assert steps > 5 * 100


@pytest.mark.slow
def test_a_cue_is_recalled_after_10_steps(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    flags = "--eval-episodes 50 --target-return 0.9 --eval-every 2000 --total-timesteps 5e4 --run-dir run"
    assert shell("r2d2", f"--env-id toy_envs:Recall-v0 {flags}")[0] == 0
    policy, env = r2d2.load_policy("run", deterministic=True), toy_envs.Recall()
    for seed in range(10):
        (obs, _), reward, terminated = env.reset(seed=seed), 0, False
        policy.reset()
        while not terminated:
            obs, reward, terminated, *_ = env.step(policy(obs, reward))
        assert reward == 1


def test_the_target_is_copied_on_time():
    flags = f"--env-id CartPole-v1 {SHORT} --target-network-frequency 3"
    call(f"{flags} --run-dir one")
    for total, copied in [(256, False), (384, True)]:  # after 8 and 12 updates
        call(f"--resume one --total-timesteps {total}")
        kernels = [
            x for name, x in latest("one").arrays.items() if re.search("params/params/recurrent", name)
        ]
        assert np.array_equal(*kernels) == copied


def test_breakout_trains_as_drqn_with_the_fast_preset():
    flags = "--preset fast --buffer-size 500 --batch-size 2 --sequence-length 2 --n-step 1 --recurrent-size 8"
    result = call(f"{SHORT} {flags} --updates-per-step 0.01 --no-stored-state --burn-in 0")
    policy = r2d2.load_policy(result.run_dir)
    assert series(result.run_dir, "losses/td_loss") and latest(result.run_dir).meta["args"]["motion_gain"] > 0
    assert policy(np.zeros((4, 52, 52), np.uint8)) in range(4)


def test_a_batch_that_is_all_padding_has_a_finite_loss():
    nothing = np.zeros((1, 1), bool)
    loss, (priority, metrics) = r2d2.r2d2_loss(np.ones((1, 1)), np.zeros((1, 1)), nothing, np.ones(1))
    assert loss == priority == metrics["losses/q_values"] == 0
