"""Each suite's adapter against a plain loop over the suite's own API. The dev extra has Jumanji and Pgx."""

import jax
import numpy as np
import pytest
from cleanpod import anakin_ppo
from numpy.testing import assert_allclose

import cleanpod_utils as utils
from harness import QUICK, call, env, settled

KEY = jax.random.PRNGKey(0)


def adapted(env_id, actions, **options):
    """The first observation, and the steps up to the episode's end."""
    _, env = utils.find_jax_env(anakin_ppo.Args(env_id=env_id, env_kwargs=options), None)
    (obs, state), step, steps = jax.jit(env.reset)(KEY), jax.jit(env.step), []
    first = obs, state
    for action in actions:
        state, outcome, _ = step(KEY, state, action, first)
        steps.append(jax.device_get(outcome))
        if outcome.terminated or outcome.truncated:
            assert (outcome.obs.vector == obs.vector).all()
            return obs, steps
    raise AssertionError("the episode did not end")


@pytest.mark.parametrize(("moves", "is_limit"), [([0, 1, 2, 3] * 5, True), ([0] * 20, False)])
@pytest.mark.slow
def test_jumanji(moves, is_limit):
    """Snake circles until its time is up, or runs into a wall. It sees the clock, so both end the task."""
    own = pytest.importorskip("jumanji").make("Snake-v1", time_limit=14)
    _, steps = adapted("jumanji/Snake-v1", np.array(moves)[:, None], time_limit=14)
    (state, _), own_step = jax.jit(own.reset)(KEY), jax.jit(own.step)
    for move, step in zip(moves, steps):
        state, timestep = own_step(state, move)
        grid, count, mask = timestep.observation
        assert_allclose(step.final_obs.vector, np.hstack([grid.ravel(), count / 14]), 1e-6)
        assert timestep.last() or (step.final_obs.mask == mask).all()
        assert step.reward == timestep.reward and (step.terminated | step.truncated) == timestep.last()
    assert step.terminated and not step.truncated and (len(steps) == 14) == is_limit


def test_pgx():
    own = pytest.importorskip("pgx").make("2048")
    moves = [0, 1, 2, 3] * 200  # until one is illegal
    _, steps = adapted("pgx/2048", np.array(moves)[:, None])
    state, own_step = jax.jit(own.init)(KEY), jax.jit(own.step)
    for move, step in zip(moves, steps):
        state = own_step(state, move, KEY)
        assert (step.final_obs.vector == state.observation.ravel()).all()
        assert (step.final_obs.mask == state.legal_action_mask).all()
        assert (step.reward, step.terminated, step.truncated) == (state.rewards[0], state.terminated, False)
    assert sum(step.reward for step in steps) > 0


def test_playground():
    registry = pytest.importorskip("mujoco_playground").registry
    own = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    _, steps = adapted("playground/CartpoleBalance", np.full((9, 1), 0.5), episode_length=5)
    state, own_step = jax.jit(own.reset)(KEY), jax.jit(own.step)
    for step in steps:
        state = own_step(state, np.array([0.5]))
        assert_allclose([*step.final_obs.vector, step.reward], [*state.obs, state.reward], atol=1e-5)
    assert len(steps) == 5 and step.truncated and not step.terminated


@pytest.mark.parametrize("limit", [5, 10_000])
def test_craftax(limit):
    """A player who does nothing dies, unless time is up first."""
    name = "Craftax-Classic-Symbolic-v1"
    own = pytest.importorskip("craftax.craftax_env").make_craftax_env_from_name(name, auto_reset=False)
    _, steps = adapted(f"craftax/{name}", np.zeros((2000, 1), int), max_timesteps=limit)
    params = own.default_params.replace(max_timesteps=limit)
    _, state = own.reset(KEY, params)
    for step in steps:
        obs, state, reward, done, _ = own.step(KEY, state, 0, params)
        assert_allclose([*step.final_obs.vector, step.reward], [*obs, reward], atol=1e-5)
        assert (step.terminated | step.truncated) == done
    assert (step.truncated, step.terminated) == (limit == 5, limit != 5)


def test_a_wrapped_gymnax_env_learns_within_its_mask():
    named = "--env-id toy_jax_envs:wrapped_doors"
    flags = f"{QUICK['anakin_ppo']} {named} --gamma 0 --learning-rate 1e-2 --total-timesteps 4096"
    assert call("anakin_ppo", f"{flags} --eval-episodes 20 --run-dir run").eval_returns[-1] > 0.9
    policy = anakin_ppo.load_policy("run", deterministic=True)
    assert [policy([0], mask=mask) for mask in ([1, 1, 1], [1, 1, 0], [1, 0, 0])] == [2, 1, 0]


def test_an_unknown_task_gets_its_neighbours():
    pytest.importorskip("jumanji")
    with pytest.raises(utils.UsageError, match="Did you mean jumanji/Snake-v1"):
        call("anakin_ppo", "--env-id jumanji/snake")


def last_step(script, flags, steps):
    """The last of so many steps of two envs, under the first legal action."""
    _, found = settled(script, flags)

    def advance(envs, drawn):
        legal = envs.obs.mask
        action = np.zeros((2, 1), int) if legal is None else legal.argmax(-1)[..., None]
        envs, step, episodes = found.advance(drawn, envs, action)
        return envs, (step, episodes)

    key = jax.random.PRNGKey(0)
    _, played = jax.jit(lambda: jax.lax.scan(advance, found.start(key, 2), found.draw(key, steps, 2)))()
    return jax.tree.map(lambda x: x[-1], played)


@pytest.mark.parametrize(
    ("flags", "ends_the_task"),
    [
        (env("DiscountingChain-bsuite", max_steps_in_episode=2), True),
        (env("GaussianBandit-misc", max_steps_in_episode=2), True),
        (env("CartPole-v1", max_steps_in_episode=2), False),
        (env("jumanji/Snake-v1", time_limit=2), True),
    ],
)
def test_a_horizon_that_the_agent_can_see_ends_the_task(flags, ends_the_task):
    step, _ = last_step("anakin_pqn", flags, 2)
    assert (step.terminated | step.truncated).all() and (step.terminated == ends_the_task).all()


def test_jumanjis_count_of_steps_is_scaled_to_its_limit():
    step, _ = last_step("anakin_pqn", env("jumanji/Snake-v1", time_limit=4), 2)
    assert step.obs.vector.max() == 1 and (step.obs.vector[:, -1] == 0.5).all()


@pytest.mark.parametrize("script", ["anakin_ppo", "anakin_ippo"])
def test_a_wrappers_state_outlives_an_episode_and_the_final_mask_is_not_the_next_episodes(script):
    step, episodes = last_step(script, env("toy_jax_envs:tallied", max_steps_in_episode=2), 6)
    assert (episodes["env/tally"] == 3).all()
    assert step.final_obs.mask.all() and not step.obs.mask.all()
