"""What was given counts or is refused: in a new run, a resume, a warm start and an evaluation."""

import json
from pathlib import Path

import numpy as np
import pytest
from cleanpod import sebulba_ppo

import cleanpod_utils as utils
from harness import QUICK, call, contents, env, latest, module_of, parsed

UNTRAINED = "--target-return -1e9 --eval-max-steps 2 --eval-episodes 1"  # it ends with its first evaluation
ARMS = {
    "sebulba_ppo": "toy_wrapped:Arm",
    "sebulba_ppo_rnn": "toy_wrapped:Arm",
    "anakin_ppo": "toy_jax_envs:Arm",
    "anakin_ippo": "toy_jax_envs:Arm",
    "sebulba_ippo": "toy_teams:arms",
    "sac": "toy_wrapped:Arm",
}


@pytest.mark.parametrize("script", ARMS)
def test_a_first_value_and_the_bounds_of_actions(script):
    flag, array = ("--alpha", "log_alpha") if script == "sac" else ("--init-std", "log_std")
    arm, longer_arm = env(ARMS[script]), env(ARMS[script], reach=3)

    def first_value(flags):
        arrays = latest(call(script, f"{QUICK[script]} {arm} {UNTRAINED} {flags}").run_dir).arrays
        return next(np.exp(x).item() for name, x in arrays.items() if name.endswith(array))

    assert first_value(f"{flag} 0.3 --run-dir run") == pytest.approx(0.3)
    assert first_value("--init-from run") == pytest.approx(0.3)
    assert first_value(f"--init-from run {flag} 2") == pytest.approx(2)
    assert first_value(f"{flag} 0.3 --run-dir run --auto-resume") == pytest.approx(0.3)

    before = contents("run")
    for flags, message in [
        (f"--resume run {arm} {flag} 2", f"{flag} .*began with 0.3.*--init-from"),
        (f"--resume run {arm} --preset gpu", "--preset .*began with default"),
        (f"--resume run {longer_arm}", "wider.*RescaleAction"),
        (f"{QUICK[script]} --init-from run {longer_arm}", "wider.*RescaleAction"),
    ]:
        with pytest.raises(utils.UsageError, match=message):
            call(script, flags)
    assert contents("run") == before
    scores = [call(script, f"--evaluate run {own}").eval_returns for own in (arm, longer_arm)]
    assert scores[0] == scores[1]


def test_the_sticky_actions_of_an_id_and_the_frames_of_a_source(capsys):
    def options(flags):
        args, saved = utils.start(parsed("sebulba_ppo", flags), ppo.__file__)
        args, _ = utils.find_env(args, saved, ppo.ATARI)
        return args.env_kwargs["repeat_action_probability"], args.env_kwargs["img_height"]

    ppo = module_of("sebulba_ppo")
    call("sebulba_ppo", f"{env('Breakout-v5', img_height=52)} --num-envs 4 {UNTRAINED} --run-dir run")
    for mode in ("--evaluate run", "--resume run", "--init-from run"):
        assert options(mode) == (0, 52)
        assert options(f"{mode} --env-id ALE/Breakout-v5") == (0.25, 52)
        assert options(f"{mode} {env('ALE/Breakout-v5', repeat_action_probability=0.1)}") == (0.1, 52)
        assert capsys.readouterr().out.endswith('with {"repeat_action_probability": 0.1}\n')


def test_an_option_that_a_saved_one_of_evaluation_would_overrule_is_refused():
    held_out = """--eval-env-kwargs '{"pay": 2}'"""
    wage = env("toy_wrapped:Wage", pay=1)
    call("sebulba_ppo", f"{QUICK['sebulba_ppo']} {wage} {held_out} --target-return 0 --run-dir run")
    assert call("sebulba_ppo", f"--evaluate run {wage}").eval_returns == [14]
    with pytest.raises(utils.UsageError, match="'pay'.*--eval-env-kwargs"):
        call("sebulba_ppo", f"--evaluate run {env('toy_wrapped:Wage', pay=3)}")


@pytest.mark.parametrize("mode", ["--resume", "--evaluate"])
def test_anakins_agents_keep_their_seeds(mode):
    call(
        "anakin_ppo", f"{QUICK['anakin_ppo']} --num-seeds 2 --eval-episodes 2 --target-return 0 --run-dir run"
    )
    with pytest.raises(utils.UsageError, match="--seed .*began with 1"):
        call("anakin_ppo", f"{mode} run --seed 2")


@pytest.mark.parametrize("flag", ["--keep-normalisers", "--obs-layout format-1", "--sources {}"])
def test_a_value_that_is_only_stored_is_no_flag(flag):
    with pytest.raises(SystemExit, match="2"):
        parsed("sebulba_ppo", flag)


@pytest.mark.parametrize("script", QUICK)
def test_a_run_with_no_name_gets_its_scripts(script):
    call(script, f"{QUICK[script]} --target-return 0 --run-dir run")
    settings = Path("run/args.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"exp_name": None}))
    call(script, "--resume run --target-return 1e9 --total-timesteps 128")
    assert json.loads(settings.read_text())["exp_name"] == script


@pytest.mark.parametrize("script", ["sebulba_ppo", "sac"])
def test_a_saved_run_reads_its_env_as_it_was_trained_to(script):
    (score,) = call(script, f"{QUICK[script]} {env('toy_wrapped:Arm')} --run-dir run").eval_returns[-1:]
    for options in ({"keys": "ba"}, {"reach": 30}):
        assert call(script, f"--evaluate run {env('toy_wrapped:Arm', **options)}").eval_returns == [score]
    with pytest.raises(utils.UsageError, match="from -0.5 to 0.5, but were 1 number.* from -1 to 1"):
        call(script, f"--resume run {env('toy_wrapped:Arm', reach=0.5)}")
    before = latest("run").meta["spaces"]
    call(script, f"--resume run {env('toy_wrapped:Arm', keys='ba')} --total-timesteps 1100")
    assert latest("run").meta["spaces"] == before


def test_an_object_among_the_options_is_asked_for_again():
    flags = {"env_id": "toy_wrapped:Arm", "num_envs": 4, "num_steps": 32, "eval_episodes": 0}
    options = {"env_kwargs": {"table": np.ones(2), "reach": 2}}
    sebulba_ppo.main(sebulba_ppo.Args(**flags, **options, total_timesteps=128, run_dir="run"))
    with pytest.raises(
        utils.UsageError, match="'table' in this run's env_kwargs was an object.*give it again"
    ):
        sebulba_ppo.main(sebulba_ppo.Args(**flags, resume="run", total_timesteps=256))
    assert (
        sebulba_ppo.main(sebulba_ppo.Args(**flags, **options, resume="run", total_timesteps=256)).steps == 256
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "env_id", "steps"),
    [
        ("sebulba_ppo", "CartPole-v1", 512),
        ("sebulba_ppo_rnn", "Pendulum-v1", 2048),
        ("anakin_ppo", "Pendulum-v1", 2048),
        ("sac", "Pendulum-v1", 16),
    ],
)
def test_cleanrls_preset_has_its_rollout_and_resumes(script, env_id, steps):
    result = call(script, f"--env-id {env_id} --preset cleanrl --total-timesteps 1 --eval-episodes 0")
    assert result.steps == steps
    assert call(script, f"--resume {result.run_dir} --total-timesteps {steps + 1}").steps == 2 * steps
