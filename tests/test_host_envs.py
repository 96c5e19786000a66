"""Envs as users bring them: pasted ids, vector envs, workers, recorders and old habits."""

from pathlib import Path

import envpool
import numpy as np
import pytest
from cleanpod.sebulba_ppo import ATARI, Args

import cleanpod_utils as utils
import toy_spaces
from cleanpod_utils.envs.host import pool
from harness import SHORT, assert_same_state, call, examples, series, shell


def opened(seeds=(1, 2), **flags):
    _, env = utils.find_env(Args(**flags), None, ATARI)
    return env.for_training(seeds)


@pytest.mark.parametrize(
    ("pasted", "task", "sticky"),
    [
        ("BreakoutNoFrameskip-v4", "Breakout-v5", 0),
        ("ALE/Breakout-v5", "Breakout-v5", 0.25),
        ("dm_control/ball_in_cup-catch-v0", "BallInCupCatch-v1", None),
    ],
)
def test_a_pasted_id_is_envpools_task_with_the_settings_that_it_implies(pasted, task, sticky, capsys):
    args, _ = utils.find_env(Args(env_id=pasted), None, ATARI)
    assert (args.env_id, args.env_kwargs.get("repeat_action_probability")) == (task, sticky)
    assert f"{pasted} is envpool's {task}" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize(
    "env", [{"name": "Toy"}, {"name": "Jobs", "mask": "info"}, {"name": "Jobs", "mask": "method"}]
)
def test_a_vector_env_gives_the_steps_of_its_single_envs(mode, env):
    def play(env_id, options):
        with opened(env_id=env_id, env_kwargs=options) as envs:
            rng = np.random.default_rng(0)
            steps = [envs.step(envs.spaces.random_actions(envs.obs, rng)) for _ in range(16)]
            return steps, envs.episodes.ended

    options = {key: x for key, x in env.items() if key != "name"}
    single = play(f"toy_spaces:{env['name']}", options)
    np.testing.assert_equal(play("toy_spaces:make_envs", env | {"mode": mode}), single)


@pytest.mark.processes
def test_vector_envs_and_workers_give_the_checkpoint_of_plain_envs():
    flags = f"{SHORT} --num-actor-threads 2"
    plain = call("sebulba_ppo", f"{flags} --env-id toy_spaces:Cue --run-dir plain")
    vector = call("sebulba_ppo", f"{flags} --env-id toy_spaces:make_envs --run-dir vector")
    call("sebulba_ppo", f"{flags} --env-id toy_spaces:Traced --worker-processes --run-dir workers")
    assert_same_state("plain", "vector")
    assert_same_state("plain", "workers")
    assert plain.eval_returns == vector.eval_returns and len(list(Path().glob("worker-*"))) == 3


def test_the_documented_vector_env_plays_atari():
    Path("ale_games.py").write_text(*(x for x in examples("envs.md", "python") if "AtariVectorEnv" in x))
    with opened(env_id="ale_games:make_envs", env_kwargs={"max_num_frames_per_episode": 200}) as envs:
        assert envs.obs.image.shape == (2, 4, 84, 84)
        ends = [s for s in (envs.step(np.ones((2, 1))) for _ in range(60)) if s.truncated[0]]
    assert (
        len(ends) == 1
        and (ends[0].obs.image[0] != ends[0].final_obs.image[0]).any()
        and len(envs.episodes.ended) == 2
    )


def test_a_recorded_score_counts_and_not_the_clipped_one():
    result = call("sebulba_ppo", f"{SHORT} --env-id toy_spaces:clipped")
    assert result.eval_returns == [7, 7] and series(result.run_dir, "charts/episodic_return")[-1][1] == 7


def test_an_env_that_uses_the_global_generators_repeats_whatever_evaluation_draws():
    call("sebulba_ppo", f"{SHORT} --env-id toy_spaces:Dice --run-dir one")
    call("sebulba_ppo", f"{SHORT} --env-id toy_spaces:Dice --run-dir two --eval-every 256")
    assert_same_state("one", "two")


def test_evaluation_has_its_own_options_and_a_bound_on_its_envs(monkeypatch):
    monkeypatch.setattr(toy_spaces.Level, "most_open", 0)
    flags = """--eval-episodes 9 --eval-envs 2 --eval-env-kwargs '{"level": 3}'"""
    result = call("sebulba_ppo", f"{SHORT} --env-id toy_spaces:Level {flags}")
    assert result.eval_returns == [21, 21] and series(result.run_dir, "charts/episodic_return")[-1][1] == 7
    assert toy_spaces.Level.most_open == 4 + 2


def test_a_nan_that_comes_with_a_termination_is_not_stored():
    with opened(env_id="toy_spaces:Rough", env_kwargs={"fault": "nan"}) as envs:
        steps = [envs.step(np.zeros((2, 1))) for _ in range(7)]
    assert steps[-1].terminated.all() and np.isfinite(steps[-1].final_obs.vector).all()


def test_one_game_of_vizdoom_starts_alone_before_several_do_at_once(monkeypatch):
    """Two first forks at once can hang in OpenBLAS, which no test could provoke for certain."""
    made = []
    monkeypatch.setattr(envpool, "make", lambda *_, num_envs, **__: made.append(num_envs))
    for env_id in ("D1Basic-v1", "Pong-v5"):
        pool.make_pool(env_id, {}, [1, 2, 3])
    assert made == [1, 3, 3]


@pytest.mark.processes
def test_an_id_of_ale_runs_in_gymnasium_too():
    flags = "--env-id ALE/Breakout-v5 --env-backend gymnasium --num-envs 1 --num-steps 4 --num-minibatches 1"
    status, output = shell("sebulba_ppo", f"{flags} --eval-episodes 1 --eval-max-steps 1 --target-return 0")
    assert status == 0 and "210 x 160 image" in output, output
