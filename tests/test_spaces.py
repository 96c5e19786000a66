"""Composite actions, masks, mixed observations and stacked frames, from the env to a saved policy."""

import itertools
import json

import gymnasium as gym
import jax
import numpy as np
import pytest
from cleanpod import sebulba_ppo as ppo
from gymnasium.spaces import Box
from numpy.testing import assert_allclose

import cleanpod_utils as utils
import toy_spaces
from cleanpod_utils.envs.spaces.actions import by_row
from harness import QUICK, SMALL_SAC, call, module_of, series, settled, spaces_of

LEARN = {
    "sebulba_ppo": "--num-envs 4 --num-steps 32 --learning-rate 3e-3 --total-timesteps 6144",
    "sac": f"{QUICK['sac']} --updates-per-step 0.25 --batch-size 32 --learning-rate 3e-3 --q-lr 3e-3 "
    "--total-timesteps 3072",
}


def flags_for(env, **options):
    return f"--env-id toy_spaces:{env} --env-kwargs '{json.dumps(options)}'"


def learned(script, env, flags="", **options):
    """The return of the saved policy, in the env itself, after a run, a resume and an evaluation."""
    named = flags_for(env, **options)
    steps = call(script, f"{LEARN[script]} {named} --gamma 0 --eval-episodes 2 {flags} --run-dir run").steps
    last = call(script, f"--resume run {named} --total-timesteps {steps + 1}").eval_returns[-1]
    assert call(script, f"--evaluate run {named}").eval_returns == [last]
    policy = module_of(script).load_policy("run", deterministic=True)
    env, score = getattr(toy_spaces, env)(**options), 0
    for seed in range(4):
        obs, _ = env.reset(seed=seed)
        policy.reset()
        for _ in range(env.limit):
            apart = options.get("mask") in ("method", "info")
            obs, reward, *_ = env.step(policy(obs, mask=env.free()) if apart else policy(obs))
            score += reward / 4
    return score


@pytest.mark.parametrize("name", ["multi", "binary", "integers", "nested"])
@pytest.mark.parametrize("factored", [True, False])
def test_the_networks_choices_are_the_spaces_actions_one_for_one(factored, name):
    space = toy_spaces.ACTIONS[name]
    spaces = spaces_of(Box(0, 1), space, factored=factored)
    choices = np.array(list(itertools.product(*map(range, spaces.sizes or [spaces.num_actions]))))
    actions = by_row(spaces.env_actions(choices), len(choices))
    assert all(map(space.contains, actions))
    assert len(actions) == len(set(map(repr, actions))) == {"binary": 8, "integers": 9}.get(name, 24)


def test_float_parts_span_their_own_bounds():
    (action,) = by_row(
        spaces_of(Box(0, 1), toy_spaces.ACTIONS["floats"]).env_actions(np.array([[-1, 0.5, 9]])), 1
    )
    assert action["arm"].tolist() == [2, 3.5] and action["grip"] == (-1,)
    assert toy_spaces.ACTIONS["floats"].contains(action)


def test_independent_choices_add_their_log_probabilities_and_entropies():
    dist = ppo.Categorical(np.log([[[1, 3, 1e-30], [1, 1, 2]]]))
    assert_allclose(dist.log_prob(np.array([[1, 0]])), np.log(3 / 4 * 1 / 4), 1e-6)
    assert_allclose(dist.entropy(), -sum(p * np.log(p) for p in (1 / 4, 3 / 4, 1 / 4, 1 / 4, 1 / 2)), 1e-6)
    assert dist.sample(np.array([[5, 0, 5, 0, 0, 0]])).tolist() == [[0, 2]]


def test_sac_learns_nested_actions_as_one_choice():
    assert learned("sac", "Aim", action="nested") == 0


@pytest.mark.parametrize("where", ["method", "info", "observation"])
def test_a_masked_action_is_never_taken_and_the_rest_are_learned(where):
    assert learned("sebulba_ppo", "Jobs", mask=where) == 7
    assert series("run", "losses/entropy")[0][1] == pytest.approx(np.log(2 * 2), abs=0.1)
    if where != "observation":
        with pytest.raises(utils.UsageError, match="mask="):
            ppo.load_policy("run")(np.float32([0, 1]))


def test_an_image_beside_a_vector_is_learned_without_the_text(capsys):
    assert (
        learned("sebulba_ppo", "Camera", "--learning-rate 1e-3 --clip-coef 0.2 --total-timesteps 2560") == 7
    )
    output = capsys.readouterr().out
    assert "['task'] is text, and is left out" in output and "a 20 x 20 image of 1 channel" in output


def test_an_observation_has_each_frames_image_and_vector_and_the_newest_mask():
    env = toy_spaces.Camera()
    spaces = spaces_of(env.observation_space, env.action_space, "info", np.ones(4), frames=2)
    first = spaces.observe({"camera": np.full((20, 20, 1), 2), "joints": [0.3]}, [1, 1, 0, 0])
    second = spaces.observe({"camera": np.full((20, 20, 1), 10), "joints": [-0.7]}, [1, 0, 0, 1])
    vector, image, mask = utils.prepare(spaces.follow(first, second), None)
    assert image.shape == (1, 20, 20, 2) and (image == np.array([51, 255])).all()
    assert (vector == np.float32([[0.3, -0.7]])).all() and mask.tolist() == [[True, False, False, True]]


def test_stacked_frames_start_anew_with_each_episode():
    with settled("sebulba_ppo", "--env-id toy_envs:Toy-v0 --frame-stack 3")[1].for_training([0]) as envs:
        assert envs.obs.vector.tolist() == [[0, 0, 0]]
        steps = [envs.step(np.zeros((1, 1))) for _ in range(8)]
    assert [s.obs.vector[0].tolist() for s in steps[5:]] == [[4, 5, 6], [0, 0, 0], [0, 0, 1]]
    assert steps[6].final_obs.vector.tolist() == [[5, 6, 7]]


def test_stacked_frames_are_a_memory():
    assert learned("sebulba_ppo", "Echo", "--frame-stack 2") == 7


@pytest.mark.parametrize(
    ("space", "layout", "seen"),
    [
        (Box(0, 255, (32, 16, 16), np.uint8), "auto", (32, 16, 16)),
        (Box(0, 255, (32, 16, 16), np.uint8), "hwc", (16, 32, 16)),
        (Box(0, 255, (32, 16, 16), np.uint8), "format-1", (16, 32, 16)),
        (Box(0, 10, (64, 64, 1)), "auto", (1, 64, 64)),
        (Box(0, 10, (64, 64, 1)), "vector", (4096,)),
        (Box(0, 10, (64, 64, 1)), "format-1", (4096,)),
        (Box(0, 10, (7, 7, 3)), "hwc", (3, 7, 7)),
    ],
)
def test_how_a_grid_is_read(space, layout, seen):
    (blank,) = jax.tree.leaves(spaces_of(space, gym.spaces.Discrete(2), layout=layout).blank_obs)
    assert blank[0].shape == seen


DARTS = "--env-id toy_envs:Darts-v0"
FIXED_ALPHA = f"{DARTS} {SMALL_SAC} --total-timesteps 1000 --no-autotune --alpha 0.05"


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("sebulba_ppo", f"{DARTS} --learning-rate 3e-3 --total-timesteps 2e4"),
        (
            "sebulba_ppo_rnn",
            f"{DARTS} --learning-rate 3e-3 --total-timesteps 2e4 --num-steps 32 --recurrent-size 8",
        ),
        ("sebulba_ippo", "--env-id toy_teams:darts --learning-rate 3e-3 --total-timesteps 2e4 --num-envs 8"),
        ("anakin_ppo", "--env-id toy_jax_envs:Darts --total-timesteps 4e4 --learning-rate 3e-3"),
        ("anakin_ippo", "--env-id toy_jax_envs:Darts --total-timesteps 6e4 --cell none"),
        ("sac", FIXED_ALPHA),
        ("sac", f"{FIXED_ALPHA} --preset strong"),
    ],
)
@pytest.mark.slow
def test_actions_are_learned_within_odd_bounds(script, flags):
    """These envs fail at an action outside [2, 10] x [-3, -1]."""
    folder = call(script, flags).run_dir
    policy = module_of(script).load_policy(folder, deterministic=True)
    actions = policy(([0], [0])) if script == "sebulba_ippo" else [policy([0])]
    assert_allclose(actions, [[7, -2.5]] * len(actions), atol=0.3)
    assert_allclose([alpha for _, alpha in series(folder, "losses/alpha")], 0.05, rtol=1e-5)
