"""`sebulba_ippo.py` beyond one team of clones: own rewards, own policies, opponents."""

import functools
import shlex

import jax
import numpy as np
import pytest
from cleanpod import sebulba_ippo as ippo
from numpy.testing import assert_allclose

import cleanpod_utils as utils
import harness
from harness import latest, series

SMALL = "--num-envs 8 --num-steps 32 --learning-rate 3e-3 --total-timesteps 4096 --eval-episodes 100"
NOTHING = {"a": [0], "b": [0]}


def train(game, flags=""):
    return harness.call("sebulba_ippo", f"--env-id toy_teams:{game} {SMALL} {flags}")


def score(flags):
    return harness.call("sebulba_ippo", flags).eval_returns[0]


def test_a_team_return_runs_on_through_the_steps_after_an_agent_has_left():
    """Agent 0 leaves with step 0. The episode ends with step 2, and the next meets a time limit at once."""
    value = np.float32([[1, 2], [99, 4], [99, 6], [7, 8]])[:, None]
    next_value = np.float32([[99, 4], [99, 6], [99, 99], [99, 10]])[:, None]
    reward = np.float32([[1, 0], [0, 2], [0, 8], [1, 1]])[:, None]
    terminated = np.array([[1, 0], [1, 0], [1, 1], [1, 0]], bool)[:, None]
    truncated = np.array([[0, 0], [0, 0], [0, 0], [0, 1]], bool)[:, None]
    team = ippo.as_one_team(ippo.Rollout(*[None] * 3, value, next_value, reward, terminated, truncated, None))
    returns = (ippo.gae(team, 0.5, 1.0) + team.value)[:, 0]
    assert_allclose(returns, [[1 + 2 / 2 + 8 / 4] * 2, [2 + 8 / 2] * 2, [8] * 2, [2 + 10 / 2] * 2])
    assert_allclose((ippo.gae(team, 0.5, 0.0) + team.value)[0, 0], [1 + 4 / 2] * 2)


def test_an_agent_learns_to_leave_for_the_good_of_its_team():
    assert train("Sacrifice", "--team-reward").eval_returns[-1] > 9.5


def test_a_short_action_counts_only_its_own_numbers():
    mask = np.array([[True, False]])
    dist = ippo.Gaussian(np.zeros((1, 2)), np.log([2.0, 5.0]), mask)
    assert_allclose(dist.log_prob(np.array([[2.0, 9.0]])), [-0.5 - np.log(2 * np.sqrt(2 * np.pi))], rtol=1e-6)
    assert_allclose(dist.entropy(), [0.5 * np.log(2 * np.pi * np.e * 4)], rtol=1e-6)


@pytest.mark.parametrize("flag", ["", "--policy-per-agent"])
def test_actions_of_different_sizes_are_learned(flag, capsys):
    train("Limbs", f"{flag} --update-epochs 4 --num-minibatches 4 --run-dir run")
    actions = ippo.load_policy("run", deterministic=True)(NOTHING)
    assert (actions["a"] > 0.5).tolist() == [True] and (actions["b"] < -0.5).tolist() == [True] * 3
    said = capsys.readouterr().out
    assert "1 number(s)" in said and "3 number(s)" in said


def test_with_a_policy_each_an_agent_learns_nothing_from_the_steps_of_another():
    flags = "--env-id toy_teams:Relay --num-envs 2 --num-steps 16 --update-epochs 2 --policy-per-agent"
    args, network, state, ((rollout, _),) = harness.rollouts("sebulba_ippo", flags)
    other = jax.tree.map(np.copy, rollout)
    for x in (other.obs.vector, other.reward, other.return_so_far):
        x[:, :, 1] *= 7
    mesh = ippo.Mesh(jax.devices()[:2], ("learner",))
    learn = functools.partial(ippo.learn_on_mesh, mesh, utils.traced(args), network, state)
    seen = jax.device_get(state.policy.obs_moments)
    first, second = (utils.named_leaves(learn(x, seen, 0.0)[0]) for x in (rollout, other))
    assert all((first[name][0] == second[name][0]).all() for name in first)
    assert (first["policy/obs_moments/mean"][1] != second["policy/obs_moments/mean"][1]).any()


def test_the_manuals_rounds_of_self_play_answer_each_other():
    """Each round learns the best response to the last, and leaves the other side as it was."""
    (rounds,) = (x for x in harness.examples("games.md", "bash") if "round2" in x)
    rounds = rounds.replace("$ENV", "toy_teams:Duel").replace("$HUNTERS", "a").replace("$PREY", "b")
    *commands, last = (shlex.join(shlex.split(x)[2:]) for x in rounds.replace("\\\n", "").splitlines())
    small = f"{SMALL} --no-zero-sum"
    sizes = f"{small} --total-timesteps 1 --learning-rate 1e-9", small, small  # round 0 plays by chance
    results = [harness.call("sebulba_ippo", f"{flags} {size}") for flags, size in zip(commands, sizes)]
    assert_allclose([result.eval_returns for result in results], [[0, 0], [0, 0.5], [-0.5, 0]], atol=0.2)
    before, after = (latest(result.run_dir).arrays for result in results[1:])
    for name in (name for name in before if name.startswith("policy/") and not name.endswith("/total")):
        assert_allclose(after[name][1], before[name][1], atol=1e-9, err_msg=name)
    assert score(f"{last} --eval-episodes 100") < -0.3  # the hunters of round 0 lose to the prey of round 1

    resume = f"--resume {results[2].run_dir} --env-id toy_teams:Duel --total-timesteps 4352"
    assert harness.call("sebulba_ippo", resume).eval_returns[-1] > -0.1
    harness.call("sebulba_ippo", f"{resume} --opponent-policy random")
    assert len(latest(results[2].run_dir).meta["evaluations"]) == 1  # another task


def test_random_opponents_play_legal_moves_whatever_the_layout_and_count_in_no_score():
    flags = "--opponents large --total-timesteps 512 --num-envs 16"
    train("Doors", f"{flags} --num-actor-threads 1 --run-dir one")
    train("Doors", f"{flags} --num-actor-threads 2 --no-worker-processes --run-dir two")
    harness.assert_same_state("one", "two", 1e-5)
    assert series("one", "eval/return") == series("one", "eval/agent/small/return")
    assert series("one", "agent/large/episodic_return") == series("two", "agent/large/episodic_return")
    assert 0.2 < series("one", "eval/agent/large/return")[0][1] < 0.6  # by chance 0.39


def test_opponents_that_cannot_play_are_refused():
    train("Duel", "--total-timesteps 1 --run-dir duel")
    for game, flags, message in [
        ("Duel", "--opponents c", "no agent 'c'; give --opponents some of: a b"),
        ("Duel", "--opponents a b", "names every agent"),
        ("Duel", "--opponent-policy duel", "name them"),
        ("Duel", "--opponents a --opponent-policy absent", "--opponent-policy absent: "),
        ("Duel", "--opponents a --opponent-policy duel --frame-stack 2", "trained with --frame-stack 1"),
        ("Limbs", "--opponents a --opponent-policy duel", "--opponent-policy duel: .*action"),
    ]:
        with pytest.raises(utils.UsageError, match=message):
            train(game, flags)
