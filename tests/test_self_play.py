"""Games that the agents play against each other, in both scripts for teams."""

import itertools
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import cleanpod_utils as utils
import kuhn
from cleanpod_utils.envs.zero_sum import is_zero_sum
from harness import QUICK, call, env, examples, latest, series, settled

SMALL = "--num-envs 8 --num-steps 32 --learning-rate 3e-3 --total-timesteps 4096 --eval-episodes 200"
TOYS = {"sebulba_ippo": "toy_teams", "anakin_ippo": "toy_plain_teams"}
SEATS = {"sebulba_ippo": "ab", "anakin_ippo": "01"}
both = pytest.mark.parametrize("script", TOYS)


def duel(script, flags):
    return call(script, f"--env-id {TOYS[script]}:Duel {flags}")


@pytest.mark.parametrize(
    ("returns", "wanted"),
    [
        ([[1, -1], [0, 0], [-2, 2]], True),
        ([[0.1, 0.2, -0.3]], True),
        ([[1, 0], [0, 1], [0.5, 0.5]] * 2, True),
        ([[0, 0]] * 9, False),
        ([[3, 4]] * 9, False),
        ([[1, 1], [2, 2]] * 3, False),
        ([[1, -1], [1, -0.9]] * 3, False),
    ],
)
def test_a_game_is_zero_sum_if_only_the_shares_vary(returns, wanted):
    assert is_zero_sum(np.array(returns)) is wanted


@pytest.mark.parametrize(
    ("script", "flags", "wanted"),
    [
        ("sebulba_ippo", "--env-id toy_teams:Thirds", (True, 0.15, "random")),
        ("sebulba_ippo", "--env-id toy_teams:Sacrifice", (False, 0.01, "self")),
        ("sebulba_ippo", "--env-id toy_teams:Duel --no-zero-sum", (False, 0.01, "self")),
        ("sebulba_ippo", "--env-id toy_teams:Duel --opponents a --ent-coef 0", (True, 0, "self")),
        ("anakin_ippo", env("toy_plain_teams:Duel", stake=5), (True, 0.15, "random")),
        ("anakin_ippo", "--env-id toy_plain_teams:Relay", (False, 0.01, "self")),
    ],
)
def test_random_play_decides_and_says_so(script, flags, wanted, capsys):
    args, _ = settled(script, flags)
    assert (args.zero_sum, args.ent_coef, args.eval_opponent_policy) == wanted
    assert ("has --zero-sum" in capsys.readouterr().out) == wanted[0]


@both
def test_the_score_is_against_random_play_in_each_seat_and_then_against_a_run(script):
    first, second = SEATS[script]
    before, after = duel(script, f"{SMALL} --run-dir run").eval_returns
    assert (
        abs(before) < 0.1 and 0.4 < after < 0.6 and utils.load_checkpoint("run", None, best=True).step == 4096
    )
    each = [series("run", f"eval/agent/{seat}/return")[-1][1] for seat in (first, second)]
    assert np.mean(each) == pytest.approx(after) and min(each) > 0.35
    a, b = (np.array(series("run", f"agent/{seat}/episodic_return"))[:, 1] for seat in (first, second))
    assert a.any() and (a == -b).all()
    assert duel(script, "--evaluate run --eval-opponent-policy self").eval_returns == [0]
    assert (
        abs(duel(script, f"--evaluate run --opponents {first} --opponent-policy run").eval_returns[0]) < 0.1
    )
    (score,) = duel(
        script, f"{SMALL} --eval-opponent-policy run --target-return -1 --run-dir new"
    ).eval_returns
    assert -0.6 < score < -0.4
    duel(script, "--resume new --eval-opponent-policy random")
    assert len(latest("new").meta["task_changes"]) == 1


def test_one_compiled_program_evaluates_every_seat(caplog):
    duel("anakin_ippo", f"{SMALL} --total-timesteps 256 --eval-episodes 0 --run-dir run")
    with jax.log_compiles():
        duel("anakin_ippo", "--evaluate run --eval-episodes 200 --eval-opponent-policy run")
    assert caplog.text.count("Compiling jit(play_games)") == 1


@both
def test_a_seat_that_never_learned_is_not_played(script):
    first, second = SEATS[script]
    brief = f"{SMALL} --target-return -1"
    duel(script, f"{brief} --opponents {second} --run-dir half")
    for flags in (
        f"--opponents {second} --opponent-policy half",
        "--eval-opponent-policy half",
        f"--evaluate half --opponents {first}",
    ):
        with pytest.raises(utils.UsageError, match=f"half never trained {second}"):
            duel(script, flags)
    duel(script, f"{brief} --init-from half --opponents {first} --opponent-policy half --run-dir whole")
    assert latest("whole").meta["args"]["untrained"] == []


@both
@pytest.mark.slow
def test_self_play_does_not_collapse(script):
    flags = "--total-timesteps 1.6e5 --eval-every 4e4 --eval-episodes 300"
    flags += " --num-actor-threads 1" if script == "sebulba_ippo" else ""
    assert min(call(script, f"--env-id {TOYS[script]}:Standoff {flags}").eval_returns[3:]) > 0.3


def test_in_a_turn_based_env_a_win_counts_the_same_from_either_seat_and_the_loser_is_paid_as_it_waits():
    _, found = settled("sebulba_ippo", "--env-id classic/tictactoe-v3")
    for moves in [0, 3, 1, 4, 2], [8, 0, 3, 1, 7, 2]:
        with found.for_training([0]) as envs:
            for t, move in enumerate(moves):
                assert envs.obs.mask[0, t % 2].sum() == 9 - t and envs.obs.mask[0, 1 - t % 2].sum() == 1
                step = envs.step(np.where(np.arange(2) == t % 2, move, 0).reshape(1, 2, 1))
        assert step.reward[0, t % 2] == 1 == -step.reward[0, 1 - t % 2] and step.terminated.all()
        assert [episode["charts/episodic_length"] for episode in envs.episodes.ended] == [len(moves)]


def test_a_person_can_play_the_result_with_the_manuals_loop(monkeypatch, capsys):
    flags = "--env-id classic/tictactoe-v3 --total-timesteps 256 --num-envs 8 --eval-episodes 1"
    call("sebulba_ippo", f"{flags} --run-dir runs/tictactoe")
    (loop,) = (x for x in examples("games.md", "python") if "agent_iter" in x)
    typed = itertools.cycle(["nine", *"9876543210"])
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    exec(loop.replace('"human"', "None"), scope := {})
    assert not scope["env"].agents and "your reward" in capsys.readouterr().out


def test_the_best_response_in_kuhn_poker_is_exact():
    """Against an even coin it wins 1/2 as the first player and 5/12 as the second."""
    assert_allclose(kuhn.best_responses(lambda seat, obs: 0.5), [1 / 2, 5 / 12])


@pytest.mark.slow
def test_kuhn_poker_comes_near_an_equilibrium():
    call("anakin_ippo", "--env-id pgx/kuhn_poker --total-timesteps 5e5 --run-dir run")
    assert kuhn.exploitability(Path("run")) < 0.1


def test_each_of_two_sides_is_scored_against_random_play_and_not_by_their_sum():
    flags = env("toy_data:Readers", shares={"adversary_0": 3, "adversary_1": 3, "agent_0": -1})
    result = call("sebulba_ippo", f"{QUICK['sebulba_ippo']} {flags} --eval-episodes 3 --target-return -9")
    assert result.eval_returns == [pytest.approx(2 * (3 + 3 - 1) / 3)]
    args, _ = settled("anakin_ippo", "--env-id jaxmarl/MPE_simple_tag_v3 --no-zero-sum")
    assert args.eval_opponent_policy == "random"


@pytest.mark.parametrize(
    ("script", "game"), [("sebulba_ippo", "toy_data:Draw"), ("anakin_ippo", "pgx/chess")]
)
def test_a_game_that_random_play_always_draws_is_zero_sum(script, game):
    assert settled(script, f"--env-id {game}")[0].zero_sum


@pytest.mark.timeout(30)
def test_a_game_whose_players_never_leave_is_refused():
    with pytest.raises(utils.UsageError, match="_was_dead_step"):
        settled("sebulba_ippo", env("toy_data:Draw", leave=False))
