"""Each library of teams in JAX, against a plain loop over its own API."""

from pathlib import Path

import jax
import jaxmarl
import jumanji
import numpy as np
import pgx
import pytest
from numpy.testing import assert_allclose

import cleanpod_utils as utils
import harness
from harness import env, settled

KEY = jax.random.PRNGKey(3)


def episode(env_id, **options):
    """The team's spaces, and for each random step: the observation, the actions, the step and `info`."""
    _, env = harness.settled(
        "anakin_ippo", f"{harness.env(env_id, **options)} --centralized-critic --no-zero-sum"
    )
    (obs, state), rng, steps = jax.jit(env.first_reset)(KEY), np.random.default_rng(0), []
    first, step = (obs, state), jax.jit(env.step)
    while True:
        actions = (obs.mask + rng.random(obs.mask.shape)).argmax(-1)
        state, outcome, info = step(KEY, state, actions[:, None], first)
        steps.append((obs, actions, *jax.device_get((outcome, info))))
        obs = outcome.obs
        if (outcome.terminated | outcome.truncated).all():
            assert (obs.vector == first[0].vector).all()
            return env.spaces, steps


@pytest.mark.parametrize(
    ("name", "options", "is_limit", "is_shared"),
    [
        ("MPE_simple_speaker_listener_v4", {}, True, False),
        ("overcooked_v2", {"max_steps": 9}, True, True),
        ("coin_game", {"num_outer_steps": 2}, True, False),
        ("hanabi", {}, False, True),
    ],
)
@pytest.mark.slow
def test_jaxmarl(name, options, is_limit, is_shared):
    spaces, steps = episode(f"jaxmarl/{name}", **options)
    own = jaxmarl.make(name, **options)
    (_, state), own_step = jax.jit(own.reset)(KEY), jax.jit(own.step_env)
    for obs, actions, step, _ in steps:
        if name == "hanabi":
            assert (obs.mask == np.array([own.get_legal_moves(state)[x] for x in own.agents])).all()
        seen, state, rewards, dones, _ = own_step(KEY, state, dict(zip(own.agents, np.int32(actions))))
        for n, agent in enumerate(own.agents):
            assert_allclose(step.final_obs.vector[n, : seen[agent].size], seen[agent].ravel(), atol=1e-5)
            assert step.reward[n] == pytest.approx(float(rewards[agent]) / (2 if is_shared else 1), abs=1e-5)
        assert (step.terminated | step.truncated).all() == dones["__all__"]
    assert step.truncated.tolist() == [is_limit] * 2 and step.terminated.tolist() == [not is_limit] * 2
    assert spaces.cooperative == is_shared and spaces.agents == own.agents


@pytest.mark.parametrize(("flags", "gamma"), [("", 0.9), ("--gamma 0.99", 0.99)])
def test_the_horizon_on_mpe_is_an_episode(flags, gamma):
    ten_steps = harness.env("jaxmarl/MPE_simple_spread_v3", max_steps=9)
    args, _ = harness.settled("anakin_ippo", f"{ten_steps} --no-zero-sum {flags}")
    assert args.gamma == gamma


@pytest.mark.parametrize("limit", [6, 100])
@pytest.mark.slow
def test_smax(limit):
    _, steps = episode("jaxmarl/smax_3m", max_steps=limit)
    scenario = jaxmarl.environments.smax.map_name_to_scenario("3m")
    own = jaxmarl.make("HeuristicEnemySMAX", scenario=scenario, max_steps=limit, see_enemy_actions=True)
    _, state = own.reset(KEY)
    for obs, actions, step, _ in steps:
        alive = state.state.unit_alive[:3, None]
        assert (obs.mask == alive * np.array([own.get_avail_actions(state)[x] for x in own.agents])).all()
        actions = np.int32(np.where(alive[:, 0], actions, 4))  # as the dead may only stop
        seen, state, rewards, dones, _ = own.step_env(KEY, state, dict(zip(own.agents, actions)))
        wanted = [np.r_[seen[x], np.eye(3)[n], seen["world_state"]] for n, x in enumerate(own.agents)]
        assert_allclose(step.final_obs.vector, wanted, atol=1e-5)
        assert step.reward.sum() == pytest.approx(float(rewards["ally_0"]), abs=1e-6)
        assert step.terminated.tolist() == [dones[x] for x in own.agents]
    assert dones["__all__"] and steps[-1][3]["env/won"] == 0 and step.truncated.any() == (limit == 6)
    assert limit == 6 or steps[-2][2].terminated.any()  # one died before the others


@pytest.mark.parametrize("name", ["LevelBasedForaging-v0", "RobotWarehouse-v0"])
@pytest.mark.slow
def test_jumanji(name):
    _, steps = episode(f"jumanji/{name}", time_limit=4)
    own = jumanji.make(name, time_limit=4)
    (state, timestep), own_step = jax.jit(own.reset)(KEY), jax.jit(own.step)
    for obs, actions, step, _ in steps:
        assert (obs.mask == timestep.observation.action_mask).all()
        state, timestep = own_step(state, actions)
        view = timestep.observation.agents_view
        assert_allclose(step.final_obs.vector[:, : view.shape[1]], view)
        assert step.reward.sum() == pytest.approx(float(timestep.reward.sum()))
    assert len(steps) == 4 and step.terminated.all() and not step.truncated.any()  # both show the clock


def test_pgx_has_a_seat_for_each_agent_and_one_that_waits_is_paid_too():
    _, steps = episode("pgx/tic_tac_toe")
    own = pgx.make("tic_tac_toe")
    state = own.init(KEY)
    ids = np.array([state.current_player, 1 - state.current_player])
    for t, (obs, actions, step, _) in enumerate(steps):
        assert (obs.vector[t % 2, :18] == state.observation.ravel()).all()
        assert (obs.mask[t % 2] == state.legal_action_mask).all() and obs.mask[1 - t % 2].sum() == 1
        state = jax.jit(own.step)(state, actions[t % 2])
        assert (step.reward == state.rewards[ids]).all() and (step.terminated == state.terminated).all()
    assert step.reward[t % 2] == 1 == -step.reward[1 - t % 2]


def test_the_prey_that_facmac_scripts_neither_learns_nor_counts():
    args, _ = settled("anakin_ippo", "--env-id jaxmarl/MPE_simple_facmac_3a_v1")
    assert (args.opponents, args.eval_opponent_policy) == (("agent_0",), "self")


@pytest.mark.slow
def test_a_layout_of_overcooked_is_chosen_by_its_name():
    _, found = settled("anakin_ippo", env("jaxmarl/overcooked", layout="coord_ring"))
    assert found.spaces.each[0].parts[0]["shape"] == [5, 5, 26]


def test_a_jaxmarl_env_of_the_users_runs_if_its_ends_are_known_and_else_is_told_why(monkeypatch, tmp_path):
    Path("mine.py").write_text(
        "import jaxmarl\n"
        "def spread(): return jaxmarl.make('MPE_simple_spread_v3', num_agents=2)\n"
        "def unknown(): return jaxmarl.environments.MultiAgentEnv(2)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert settled("anakin_ippo", "--env-id mine:spread")[1].spaces.agents == ["agent_0", "agent_1"]
    with pytest.raises(utils.UsageError, match="does not tell a time limit from a termination"):
        settled("anakin_ippo", "--env-id mine:unknown")
    with pytest.raises(utils.UsageError, match="anakin_ippo.py"):
        settled("anakin_ppo", "--env-id mine:spread")
