"""A JAX env of the user's own, in the plain form."""

import functools
from pathlib import Path

import imageio_ffmpeg
import jax
import numpy as np
import pytest

import cleanpod_utils as utils
from harness import IN_JAX, QUICK, call, env, examples, module_of, series, settled


@pytest.fixture
def manuals_envs(monkeypatch, tmp_path):
    own, wrapped = (x for x in examples("envs.md", "python") if "def reset(self, key)" in x)
    Path("my_envs.py").write_text(own)
    Path("my_wrapper.py").write_text(wrapped)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("script", IN_JAX)
def test_the_manuals_env_is_learned(script, manuals_envs):
    folder = call(script, f"{env('my_envs:Reach', size=6)} --total-timesteps 5e4").run_dir
    (_, before), *_, (_, after) = series(folder, "charts/episodic_length")
    assert before > 6 and after < 4.5 and series(folder, "eval/return")[-1][1] == 1


def test_the_manuals_wrapper_plays_the_librarys_game(manuals_envs):
    (score,) = call(
        "anakin_pqn", "--env-id my_wrapper:Game2048 --target-return 0 --eval-epsilon 1"
    ).eval_returns
    assert 600 < score < 1800  # random play has about 1,100


def test_a_batch_steps_and_resets_as_a_loop_does():
    _, found = settled("anakin_pqn", env("toy_plain_envs:walk", pay=2))
    envs, times = found.start(jax.random.key(0), 4), np.zeros(4)
    drawn = jax.tree.map(lambda x: x[0], found.draw(jax.random.key(0), 1, 4))
    for action in np.int32(np.random.default_rng(0).random((20, 4)) < 0.25):
        envs, step, episodes = jax.jit(found.advance)(drawn, envs, action[:, None])
        times += 1
        ended = (action == 1) | (times == 3)
        assert (step.final_obs.vector[:, 0] == times).all() and (step.reward == 2).all()
        assert (step.terminated == action).all() and (step.truncated == (times == 3)).all()
        assert (episodes["charts/episodic_return"] == 2 * times * ended).all()
        assert (episodes["env/time"] == times * ended).all() and (episodes["episodes"] == ended).all()
        times[ended] = 0
        assert (envs.obs.vector[:, 0] == times).all()


@pytest.mark.parametrize("script", ["anakin_pqn", "anakin_ppo"])
def test_masked_choices_are_learned_and_filmed(script):
    flags = "--env-id toy_plain_envs:Doors --learning-rate 1e-2 --total-timesteps 8192 --capture-video"
    call(script, f"{QUICK[script]} {flags} --run-dir run")
    policy = module_of(script).load_policy("run", deterministic=True)
    assert policy({"light": 1, "dial": 0.5}, mask=[[1, 1, 0], [1, 1, 1]]).tolist() == [1, 2]
    _, frame = imageio_ffmpeg.read_frames("run/videos/step_000000008192.mp4")
    assert np.mean(list(frame)) == pytest.approx(204, abs=3)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("space", "the spaces of Faulty must be gymnasium.spaces"),
        ("reset", "Faulty.reset gave one value; return obs, state"),
        ("mask", "action mask has 3 flags"),
        ("self", "Faulty sets self.pay.*in the state"),
        ("dice", "Faulty draws from random or np.random.*key"),
        ("singular", "name it action_masks"),
        ("five", "Faulty.step gave 5 values.*terminated, truncated, info"),
        ("flag", "Faulty.step gave a float as terminated"),
    ],
)
def test_a_fault_is_named_by_its_member(fault, message):
    with pytest.raises(utils.UsageError, match=message):
        call("anakin_pqn", env("toy_plain_envs:Faulty", fault=fault))
    assert not Path("runs").exists()


def test_a_missing_method_and_an_unknown_option_are_named():
    refused = functools.partial(pytest.raises, utils.UsageError)
    with refused(match="Resetless has no reset"):
        call("anakin_pqn", "--env-id toy_plain_envs:Resetless")
    with refused(match="'wage'.*--env-kwargs"):
        call("anakin_pqn", env("toy_plain_envs:Walk", wage=2))


@pytest.mark.parametrize(
    ("env_id", "cure"), [("mine.py:Env", "leave out .py"), ("mine.Env", "Did you mean mine:Env")]
)
def test_a_slip_in_the_id_is_named(env_id, cure):
    Path("mine.py").touch()
    with pytest.raises(utils.UsageError, match=cure):
        call("anakin_pqn", f"--env-id {env_id}")
