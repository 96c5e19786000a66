"""What evaluation tells and shows of single episodes."""

import csv
import re
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

import cleanpod_utils as utils
from cleanpod_utils.play import evaluation
from harness import IN_JAX, QUICK, call, series, settled

ENVS = dict.fromkeys(IN_JAX, "toy_jax_envs:Pension") | {"sebulba_ippo": "toy_teams:Differ-v0"}


def rows_of(path):
    with open(path, newline="") as file:
        return [{key: float(x) for key, x in row.items()} for row in csv.DictReader(file)]


@pytest.mark.parametrize("script", [name for name in QUICK if name != "sac"])
def test_each_episode_is_written_and_the_mode_plays_all_alike(script, capsys):
    env = f"--env-id {ENVS.get(script, 'toy_envs:Pension-v0')}"
    own = "--eval-epsilon 0.5" if script in ("r2d2", "anakin_pqn") else ""
    own += " --num-seeds 2" if script in IN_JAX else " --eval-envs 100"  # so that each env is new
    call(script, f"{QUICK[script]} {env} {own} --total-timesteps 128 --run-dir run")
    evaluate = f"--evaluate run {env} --eval-episodes 20 {'--eval-seed 2' if script in IN_JAX else ''}"
    (mean,) = call(script, f"{evaluate} --episodes-csv 'all, 1.csv'").eval_returns
    returns, printed = [row["return"] for row in rows_of("all, 1.csv")], capsys.readouterr().out
    assert len(returns) == 20 and np.mean(returns) == pytest.approx(mean) and len(set(returns)) > 1
    spread = re.search(r"deviation (\S+), min (\S+), median \S+, max (\S+)", printed).groups()
    assert np.float64(spread) == pytest.approx([np.std(returns, ddof=1), min(returns), max(returns)], 1e-4)
    assert printed.splitlines()[-1] == f"eval/return {mean}"

    call(script, f"{evaluate} --deterministic --episodes-csv mode.csv")
    assert len({row["return"] for row in rows_of("mode.csv")}) == 1
    key = (
        "time" if script in IN_JAX else "t" if script == "sebulba_ippo" else "age"
    )  # in `info`: the steps so far
    assert all(row[f"env/{key}"] == row["length"] for row in rows_of("all, 1.csv"))
    assert series("run", f"eval/env/{key}") == series("run", "eval/length")


@pytest.mark.parametrize("script", ["anakin_ppo", "sebulba_ippo", "sac"])
def test_the_video_is_an_episode_in_h264(script):
    """A JAX env, a team and a Gymnasium env. `test_sebulba_ppo.py` films envpool."""
    flags = "--capture-video --eval-episodes 1 --total-timesteps 128 --eval-max-steps 12 --run-dir run"
    call(script, f"{QUICK[script]} {flags} {'--env-backend gymnasium' if script == 'sac' else ''}")
    header, *frames = imageio_ffmpeg.read_frames("run/videos/step_000000000128.mp4")
    assert header["codec"] == "h264" and header["pix_fmt"].startswith("yuv420p")
    assert len(frames) == series("run", "eval/length")[-1][1] and frames[0] != frames[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--episodes-csv new.csv", "needs a run; add --evaluate"),
        ("--evaluate run --episodes-csv mine.csv", "mine.csv exists already"),
        ("--evaluate run --episodes-csv absent/new.csv", "there is no folder absent"),
    ],
)
def test_a_file_that_cannot_be_written_is_refused_before_any_episode(flags, message):
    call("sebulba_ppo", f"{QUICK['sebulba_ppo']} --total-timesteps 128 --run-dir run")
    Path("mine.csv").write_text("mine")
    with pytest.raises(utils.UsageError, match=message):
        call("sebulba_ppo", flags)
    assert Path("mine.csv").read_text() == "mine"


def test_a_lost_life_clears_the_memory_in_evaluation_as_in_training():
    def fire(memory, obs, reward, noise):
        cleared.append(memory[0] == 0)
        return memory + 1, np.ones((1, 1))

    cleared = []
    args, env = settled("sebulba_ppo", "--eval-episodes 1")
    evaluation.evaluate(args, env, utils.Player(fire, lambda rngs: 0, True, memory=np.zeros(1)), Path(), 0)
    assert sum(cleared) == 5 < len(cleared) / 10  # Breakout's lives


@pytest.mark.parametrize(
    ("script", "name"), [("sebulba_ppo", "Pages"), ("sebulba_ppo", "pages"), ("sebulba_ippo", "Readers")]
)
def test_an_env_that_walks_through_its_data_plays_each_case_once(script, name):
    flags = f"--env-id toy_data:{name} --eval-episodes 20"
    assert (
        call(script, f"{QUICK[script]} {flags} --total-timesteps 128 --run-dir run").eval_returns
        == [10.5] * 2
    )
    call(script, f"--evaluate run {flags} --episodes-csv episodes.csv")
    assert [row["return"] for row in rows_of("episodes.csv")] == list(range(1, 21))


def test_a_game_that_starts_anew_at_a_lost_life_is_scored_anew():
    flags = "--env-id toy_data:arcade --total-timesteps 128 --eval-max-steps 50 --run-dir run"
    assert call("sebulba_ppo", f"{QUICK['sebulba_ppo']} {flags}").eval_returns == [1, 1]
    assert series("run", "charts/episodic_return") == [(128, 1)]
