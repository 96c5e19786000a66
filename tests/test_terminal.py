"""What a person sees: the progress line, the notes on a run that does not learn, and --help."""

import re
import time

import pytest

import cleanpod_utils as utils
from cleanpod_utils.run.progress import Progress
from harness import IN_JAX, QUICK, call, env, parsed, paying, shell

SOME = ["sebulba_ppo", "r2d2", "anakin_ppo", "anakin_pqn"]


def dull(script, **options):
    name = "toy_plain_envs:Dull" if script in IN_JAX else "toy_envs:Dull"
    return call(script, f"{QUICK[script]} {env(name, **options)} --eval-episodes 0")


@pytest.mark.parametrize("script", SOME)
def test_a_dull_env_is_told_of_once_and_a_lively_one_not(script, capsys):
    dull(script)
    said = capsys.readouterr().out
    call(script, f"{QUICK[script]} {paying(script, 1)}")
    said += capsys.readouterr().out
    counts = [said.count(x) for x in ("the same return", "every observation", "no episode has ended")]
    assert counts == [1, script != "anakin_pqn", 1]  # which keeps no moments of its observations
    call(script, QUICK[script])
    said = capsys.readouterr().out
    assert "note:" not in said and re.search(r"return \S+  length \S+  (entropy|Q) \S+  \S+ steps/s", said)


@pytest.mark.parametrize("script", [*SOME, "sac", "anakin_ippo"])
def test_a_number_that_is_not_finite_is_traced_to_its_source(script):
    with pytest.raises(FloatingPointError, match="at step 384; .* as observation 3; fix that"):
        dull(script, poison=True)


def test_the_time_left_leaves_out_each_compilation_and_a_small_return_has_its_digits(monkeypatch):
    clock = [1000]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    progress, lines = Progress(utils.BaseArgs(total_timesteps=6400), 0), []
    for step, (seconds, tags) in enumerate([(500, ""), (20, ""), (500, "losses/entropy"), (20, "")], 1):
        clock[0] += seconds
        progress.speed(100 * step, dict.fromkeys(["charts/episodic_return", *tags.split()], 0.00123))
        lines.append(progress.line(100 * step))
    assert ["left" in line for line in lines] == [False, True, False, True]
    assert lines[-1] == "  6%| step 400  return 0.00123  entropy 0.00123  5 steps/s  20 min left"


@pytest.mark.parametrize("script", QUICK)
def test_the_help_is_in_groups_and_explains_its_kinds(script, capsys):
    with pytest.raises(SystemExit, match="0"):
        parsed(script, "--help")
    _, *parts = re.split(r"(?m)^\W*(\w+) options\W*$", capsys.readouterr().out)
    boxes = dict(zip(parts[::2], parts[1::2]))
    assert list(boxes) == ["method", "env", "run", "evaluation", "device"]
    assert "--gamma" in boxes["method"] and "--env-id" in boxes["env"] and "discrete:" in boxes["method"]


def test_the_commands_help_says_what_each_script_is_for():
    assert re.search(r"sac +Soft actor-critic, for", shell("cleanpod", "--help")[1])


def test_a_video_needs_no_sound_card(monkeypatch):
    monkeypatch.delenv("SDL_AUDIODRIVER")
    flags = "--env-backend gymnasium --capture-video --target-return 0 --eval-max-steps 2"
    status, output = shell("sebulba_ppo", f"{QUICK['sebulba_ppo']} {flags}")
    assert status == 0 and "ALSA" not in output


def test_a_short_resume_does_not_say_that_no_episode_has_ended(capsys):
    flags = "--env-id Pendulum-v1 --num-envs 4 --num-steps 16 --num-minibatches 1 --eval-episodes 0"
    folder = call("sebulba_ppo", f"{flags} --total-timesteps 1024").run_dir
    call("sebulba_ppo", f"--resume {folder} --total-timesteps 1280")
    assert "no episode has ended" not in capsys.readouterr().out
