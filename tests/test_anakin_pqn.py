"""`anakin_pqn.py`: its maths by hand, and that it learns."""

import jax
import numpy as np
import pytest
from cleanpod import anakin_pqn as pqn
from numpy.testing import assert_allclose

import cleanpod_utils as utils
from harness import QUICK, assert_same_state, call, latest, parsed, series, settled


def test_lambda_returns_are_the_weighted_mean_of_all_n_step_returns():
    rng = np.random.default_rng(0)
    reward, value = rng.normal(size=(2, 8, 6))
    terminated, truncated = rng.random((2, 8, 6)) < 0.15
    wanted = np.zeros((8, 6))
    for t, b in np.ndindex(8, 6):
        for n, k in enumerate(range(t, 8)):
            n_step = sum(0.9**i * reward[t + i, b] for i in range(n + 1))
            n_step += 0 if terminated[k, b] else 0.9 ** (n + 1) * value[k, b]
            is_last = terminated[k, b] or truncated[k, b] or k == 7
            wanted[t, b] += 0.6**n * (1 if is_last else 0.4) * n_step
            if is_last:
                break
    rollout = pqn.Rollout(None, None, None, reward, terminated, truncated)
    assert_allclose(pqn.lambda_returns(rollout, value, 0.9, 0.6), wanted, atol=1e-5)


def test_the_loss_by_hand():
    loss, logged = pqn.td_loss(
        np.array([[1.0, 2], [3, 4]]), pqn.Batch(None, np.array([1, 0]), np.array([5, 2]))
    )
    assert (loss, logged["losses/q_values"]) == ((9 + 1) / 4, 2.5)


def test_epsilon_greedy_is_even_among_legal_actions_and_greedy_without_noise():
    q, mask = np.tile([9.0, 1, 2, 0], (20_000, 1)), np.array([False, True, True, True])
    noise = np.random.default_rng(0).random((20_000, 5))
    assert_allclose(
        np.bincount(pqn.epsilon_greedy(q, mask, 0.3, noise)) / 20_000, [0, 0.1, 0.8, 0.1], atol=0.01
    )
    assert (pqn.epsilon_greedy(q, mask, 1.0, 0 * noise) == 2).all()


def test_a_target_takes_the_best_legal_value_and_the_scaled_reward():
    network = pqn.QNetwork(2, None, ())
    params = {"params": {"Dense_0": {"kernel": np.zeros((1, 2)), "bias": np.array([3.0, 50])}}}
    after = utils.Obs(np.zeros((1, 1, 1)), None, np.array([[[True, False]]]))
    rollout = pqn.Rollout(None, None, after, np.array([[10.0]]), *np.zeros((2, 1, 1), bool))
    args = pqn.Args(gamma=0.5, q_lambda=0.5, reward_scale=0.1)
    assert_allclose(pqn.targets(args, network, pqn.LearnerState(params, None, None), rollout), [[2.5]])


def test_cartpole_is_solved_with_the_defaults():
    before, *_, after = call("anakin_pqn", "--target-return 475").eval_returns
    assert before < 100 and after >= 475


def test_a_grid_is_convolved():
    args, env = settled("anakin_pqn", "--env-id Breakout-MinAtar")
    shapes = jax.tree.map(np.shape, utils.state_shapes(pqn.init_state, args, env.spaces).policy["params"])
    assert shapes["Conv_0"]["kernel"] == (3, 3, 4, 16) and shapes["Dense_0"]["kernel"] == (8 * 8 * 16, 128)


def test_a_resume_ends_bit_for_bit_each_seed_is_its_single_run_and_epsilon_falls():
    flags = f"{QUICK['anakin_pqn']} --exploration-fraction 0.5 --final-epsilon 0.05 --eval-every 512"
    call("anakin_pqn", f"{flags} --num-seeds 2 --run-dir whole")
    pqn.main(parsed("anakin_pqn", f"{flags} --num-seeds 2 --run-dir parts"), lambda step, _: step > 0)
    assert latest("parts").step == 512
    call("anakin_pqn", "--resume parts --chunk-cycles 3")
    assert_same_state("whole", "parts")
    call("anakin_pqn", f"{flags} --seed 2 --run-dir one")
    for name, x in latest("one").arrays.items():
        assert_allclose(latest("whole").arrays[name][1], x[0], atol=1e-4, err_msg=name)
    assert_allclose(
        [x for _, x in series("one", "charts/epsilon")], [1, 0.7625, 0.525, 0.2875, *[0.05] * 4], 1e-5
    )


@pytest.mark.parametrize(
    "flag", ["--preset gpu", "--learner-device-ids 0", "--num-processes 2", "--policy-lag 1"]
)
def test_a_flag_that_it_would_not_honour_is_none(flag):
    with pytest.raises(SystemExit, match="2"):
        parsed("anakin_pqn", flag)
