"""A score is the env's own, and of one task."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from cleanpod import sebulba_ppo
from cleanpod_command import curves, scores

import cleanpod_utils as utils
import toy_wrapped
from harness import QUICK, call, env, examples, paying, series, settled


def finals(folder, tag):
    groups = curves.read_groups([Path(folder)], tag)
    return {name: scores.finals(group).tolist() for (_, name), group in groups.items()}


@pytest.mark.parametrize("script", QUICK)
@pytest.mark.slow
def test_a_resume_on_another_task_shares_no_score_and_no_replay_with_the_last(script, capsys):
    replay = "--save-replay" if script in ("sac", "r2d2") else ""
    call(script, f"{QUICK[script]} {paying(script, 100)} {replay} --run-dir runs/changed")
    shutil.copytree("runs/changed", "runs/kept")

    with pytest.raises((TypeError, FloatingPointError, RuntimeError)):
        call(script, f"--resume runs/changed {paying(script, None)}")
    assert json.loads(Path("runs/changed/args.json").read_text())["env_kwargs"] == {"pay": 100}
    assert utils.load_checkpoint("runs/changed", None, best=True).step == 1024

    for steps in (1152, 1280):  # a later resume must not find the old replay either
        flags = f"{paying(script, 1)} --total-timesteps {steps} {replay.replace('--', '--no-')}"
        assert call(script, f"--resume runs/changed {flags}").eval_returns[-1] == 7
    assert "replay restored" not in capsys.readouterr().out
    for tag in ("charts/episodic_return", "eval/return"):
        (run,) = curves.read_groups([Path("runs/changed")], tag).values()
        assert set(run.curves[1].points.value) == {7}
    assert sorted(finals("runs", "eval/return").values()) == [[7], [700]]


def test_a_run_that_began_on_another_task_is_no_seed_of_one_that_did_not():
    for seed, first in [(1, 1), (2, 100), (3, 100)]:
        flags = f"{QUICK['sebulba_ppo']} --seed {seed} --eval-episodes 0 --run-dir runs/{seed}"
        call("sebulba_ppo", f"{flags} {paying('sebulba_ppo', first)} --total-timesteps 128")
        call("sebulba_ppo", f"{flags} {paying('sebulba_ppo', 1)} --total-timesteps 256 --auto-resume")
        shutil.rmtree(f"runs/{seed}/checkpoints")
    assert finals("runs", "charts/episodic_return") == {
        "sebulba_ppo": [7],
        'sebulba_ppo (after toy_wrapped:Wage {"pay": 100})': [7, 7],
    }


def test_other_code_is_another_setting(monkeypatch):
    source = Path(sebulba_ppo.__file__).read_bytes()
    monkeypatch.setattr(sebulba_ppo, "__file__", "sebulba_ppo.py")
    edited = source + b"EDIT = 1\n"
    from_windows = source.replace(b"\n", b"\r\n").replace(b'"""PPO', b'# A comment.\n"""My PPO')
    for seed, versions in enumerate([[source] * 2, [from_windows] * 2, [edited] * 2, [source, edited]]):
        for cycles, version in enumerate(versions, 1):
            Path("sebulba_ppo.py").write_bytes(version)
            flags = f"--seed {seed} --total-timesteps {128 * cycles} --run-dir runs/{seed} --auto-resume"
            call("sebulba_ppo", f"{QUICK['sebulba_ppo']} {flags}")
    found = finals("runs", "eval/return")
    assert sorted(map(len, found.values())) == [1, 1, 2] and all("(code " in name for name in found)


@pytest.mark.parametrize("mode", ["Disabled", "SameStep"])
def test_under_a_vectors_recorder_each_episode_has_all_its_unclipped_rewards(mode):
    with settled("sebulba_ppo", env("toy_wrapped:recorded_envs", mode=mode))[1].for_training(
        [0, 1, 2]
    ) as envs:
        assert {envs.step(np.zeros((3, 1))).reward.max() for _ in range(300)} == {0.5}
    assert {(x["charts/episodic_return"], x["charts/episodic_length"]) for x in envs.episodes.ended} == {
        (1, 1),
        (100, 100),
    }


@pytest.mark.parametrize("name", ["normalised_wages", "clipped_wages"])
def test_a_teams_score_is_not_its_wrappers(name):
    result = call("sebulba_ippo", f"{QUICK['sebulba_ippo']} --env-id toy_teams:{name} --total-timesteps 128")
    assert result.eval_returns == [7, 7]
    assert series(result.run_dir, "charts/episodic_return") == [(128, 7)]
    assert series(result.run_dir, "agent/1/episodic_return") == [(128, 3.5)]


def test_a_policy_tells_that_it_must_not_see_a_wrappers_observations(capsys):
    flags = "--num-steps 32 --learning-rate 3e-3 --total-timesteps 4096 --gamma 0 --eval-episodes 0"
    call("sebulba_ppo", f"--env-id toy_wrapped:normalised {flags} --run-dir run")
    policy = sebulba_ppo.load_policy("run", deterministic=True)
    assert "utils.without_normalisers(env)" in capsys.readouterr().err
    game = utils.without_normalisers(toy_wrapped.normalised())
    obs, _ = game.reset(seed=0)
    for _ in range(7):
        obs, reward, *_ = game.step(policy(obs))
        assert reward == 1


@pytest.mark.parametrize("name", ["Dated", "wrapped_dated"])
@pytest.mark.parametrize(("action", "terminates"), [(0, False), (1, True)])
def test_a_gymnax_flag_that_includes_the_time_limit_is_told_apart(name, action, terminates):
    _, found = settled("anakin_ppo", env(f"toy_jax_envs:{name}", max_steps_in_episode=2))
    key = jax.random.PRNGKey(0)
    first = found.first_reset(key)
    state, _, _ = found.step(key, first[1], np.array([0]), first)
    _, step, _ = found.step(key, state, np.array([action]), first)
    assert step.truncated and step.terminated == terminates


def test_a_gymnax_env_that_ends_with_its_first_step_needs_no_limit():
    assert settled("anakin_ppo", "--env-id toy_jax_envs:OneThrow")[1].spaces.num_actions == 2


@pytest.mark.parametrize("env_id", ["Lives", *(f"lives_envs {mode}" for mode in ("NextStep", "SameStep"))])
def test_a_lost_life_is_not_an_episode(env_id):
    name, *mode = env_id.split()
    with settled("sebulba_ppo", env(f"toy_wrapped:{name}", **dict(zip(["mode"], mode))))[1].for_training(
        [0, 1]
    ) as envs:
        steps = [envs.step(np.zeros((2, 1))) for _ in range(12)]
    assert sum(step.terminated[0] for step in steps) == 6
    assert [episode["charts/episodic_return"] for episode in envs.episodes.ended] == [6] * 4


def test_the_documented_ale_env_trains_on_clipped_rewards_and_scores_the_games_own():
    (recipe,) = (x for x in examples("envs.md", "python") if "AtariVectorEnv" in x)
    Path("invaders.py").write_text(recipe.replace("breakout", "space_invaders"))
    with settled("sebulba_ppo", "--env-id invaders:make_envs")[1].for_training([0]) as envs:
        rewards = []
        while not envs.episodes.ended:
            rewards.append(envs.step(np.ones((1, 1))).reward[0])
    assert max(rewards) == 1 and envs.episodes.ended[0]["charts/episodic_return"] >= 5 * sum(rewards)
