"""Going on from a trained agent: --init-from, a resume on another task, and the hook."""

import json
import shutil
from pathlib import Path

import numpy as np
import optuna
import pytest
from cleanpod_command import curves

import cleanpod_utils as utils
from cleanpod_utils.run import checkpoints
from harness import QUICK, call, contents, examples, latest, module_of, parsed, rollouts, series, steps_of

UNTRAINED = "--target-return -1e9"  # so a run ends with its first evaluation
LESSONS = (
    "--env-id toy_wrapped:Lessons --num-envs 4 --num-steps 32 --gamma 0 --deterministic --eval-every 512"
)


def named(folder, *prefixes):
    """But for the normalisers' counts, which a warm start forgets."""
    arrays = {name: x for name, x in latest(folder).arrays.items() if not name.endswith("/total")}
    return {name: x for name, x in arrays.items() if name.removeprefix("learner/").startswith(prefixes)}


@pytest.mark.parametrize("script", QUICK)
@pytest.mark.slow
def test_a_new_run_begins_where_its_source_ended(script):
    source = call(script, f"{QUICK[script]} --run-dir source")
    before = contents("source")
    command = f"{QUICK[script]} --init-from source --run-dir new --auto-resume"
    assert call(script, f"{command} {UNTRAINED}").eval_returns == source.eval_returns[-1:]
    learned = "policy/", "return_moments", "critics", "target", "log_alpha"
    np.testing.assert_equal(named("new", *learned), named("source", *learned))
    assert not any(x.any() for x in named("new", "opt_state", "critic_opt", "policy_opt").values())
    assert contents("source") == before

    shutil.rmtree("source")
    assert call(script, f"{command} --target-return 1e9").steps == 1024
    assert json.loads(Path("new/args.json").read_text())["init_from"] == "source"
    rates = series("new", "charts/learning_rate")
    assert rates[0][1] > 4 * rates[-1][1] > 0


def test_the_network_is_the_sources_and_other_flags_are_not():
    shape = "--hidden-sizes 8 --relu --frame-stack 2 --no-norm-obs"
    call("sebulba_ppo", f"{QUICK['sebulba_ppo']} {shape} --gamma 0.5 {UNTRAINED} --run-dir source")
    call("sebulba_ppo", f"{QUICK['sebulba_ppo']} --init-from source {UNTRAINED} --run-dir new")
    flags = latest("new").meta["args"]
    names = "hidden_sizes", "relu", "frame_stack", "norm_obs", "gamma"
    assert [flags[name] for name in names] == [[8], True, 2, False, 0.99]

    before = contents("source")
    for script, flags, cause in [
        ("sebulba_ppo", "--hidden-sizes 9", "--hidden-sizes would change"),
        ("sebulba_ppo", "--env-id Acrobot-v1", "6.*but was.*4"),
        ("sebulba_ppo", "--run-dir source --auto-resume", "did not start from source"),
        ("sebulba_ppo", "--run-dir source/below", "leaves source as it is"),
        ("sebulba_ppo", "--resume new", "starts a new run"),
        ("sebulba_ppo", "--init-from nowhere", "nowhere"),
        ("sac", "--hidden-sizes 8", "policy/.* here, but .* in source"),
        ("sebulba_ippo", "", "a team and a single agent"),
    ]:
        with pytest.raises(utils.UsageError, match=cause):
            call(script, f"{QUICK[script]} --init-from source {flags}")
    assert contents("source") == before and not Path("runs").exists()


@pytest.mark.slow
def test_each_seed_goes_from_anakin_to_sebulba_and_back():
    call("anakin_ppo", f"{QUICK['anakin_ppo']} --num-seeds 2 --run-dir jax")
    call("sebulba_ppo", f"{QUICK['sebulba_ppo']} --init-from jax --seed 2 {UNTRAINED} --run-dir host")
    call("anakin_ppo", f"{QUICK['anakin_ppo']} --num-seeds 2 --init-from host {UNTRAINED} --run-dir back")
    for name, x in named("host", "policy/").items():
        np.testing.assert_array_equal(x, latest("jax").arrays[f"learner/{name}"][1])
        np.testing.assert_array_equal([x, x], latest("back").arrays[f"learner/{name}"])


def test_off_policy_scripts_fill_their_replay_with_the_loaded_policy():
    call("sac", f"{QUICK['sac']} {UNTRAINED} --run-dir source")
    sac = module_of("sac")
    args, _, state, _ = rollouts("sac", QUICK["sac"], 0)
    args, env = utils.find_env(args, None, {})
    state.policy.head["params"]["Dense_2"]["bias"] += np.float32([0, 100])  # always the second action
    for args.init_from, actions in [(None, {0, 1}), ("source", {1})]:
        with sac.start_actors(args, env, 0) as (actor,):
            rollout, _ = actor.submit(actor.collect, state.policy).result(60)
            assert set(rollout.action.flat) == actions
    assert rollouts("r2d2", f"{QUICK['r2d2']} --init-from source", 0)[0].epsilon_decay_steps == 0


def test_a_resume_on_another_task_counts_best_and_patience_from_there():
    first = call("sebulba_ppo", f"{LESSONS} --total-timesteps 1024 --run-dir run")
    old_best = checkpoints.best_first(latest("run").meta["evaluations"])[0]
    harder = f"""{LESSONS} --env-kwargs '{{"level": 1}}'"""
    more = "--total-timesteps 8192 --patience 12 --checkpoint-every 128"
    second = call("sebulba_ppo", f"--resume run {harder} {more}")
    assert first.eval_returns[-1] == 7 and second.eval_returns[:4] == [*first.eval_returns, 0]
    assert steps_of("run", "eval/return").count(1024) == 2
    assert call("sebulba_ppo", f"--evaluate run --best {LESSONS}").eval_returns == [3.5]
    assert old_best in checkpoints.checkpoint_files(Path("run"))
    assert call("sebulba_ppo", f"--resume run {harder}").eval_returns == second.eval_returns

    call("sebulba_ppo", f"{harder} --init-from run --best {UNTRAINED} --run-dir new")
    best = utils.load_checkpoint("run", None, best=True)
    np.testing.assert_equal(named("new", "policy/"), {k: best.arrays[k] for k in named("new", "policy/")})


@pytest.mark.parametrize("script", QUICK)
def test_the_hook_stops_a_run_and_its_exception_passes_through(script):
    seen = []

    def hook(step, scores):
        seen.append((step, scores["eval/return"]))
        return step >= 256

    main, flags = module_of(script).main, f"{QUICK[script]} --eval-every 256"
    assert main(parsed(script, f"{flags} --run-dir run"), on_evaluation=hook).steps == 256
    assert seen == series("run", "eval/return") and latest("run").step == 256
    assert not curves.read_run(Path("run"), "eval/return", []).setting.suffix
    assert main(parsed(script, f"{flags} --run-dir run --auto-resume")).steps == 256
    with pytest.raises(ZeroDivisionError):
        main(
            parsed(script, "--resume run" + " --env-id toy_teams:TwoPoles-v0" * (script == "sebulba_ippo")),
            lambda *_: 1 / 0,
        )
    assert latest("run").step == 512 and curves.read_run(Path("run"), "eval/return", []).setting.suffix


@pytest.mark.parametrize(
    ("script", "env_id"), [("sebulba_ppo", "toy_wrapped:Lessons"), ("anakin_ppo", "toy_jax_envs:Toy")]
)
def test_numbers_in_a_nested_info_are_logged(script, env_id):
    call(script, f"{QUICK[script]} --env-id {env_id} --total-timesteps 128 --run-dir run")
    assert series("run", "env/costs/holding") == [(128, 2)] == series("run", "eval/env/costs/holding")[1:]


def test_seeds_that_start_from_seeds_of_one_setting_are_plotted_as_one():
    for seed in (1, 2):
        flags = f"{QUICK['sebulba_ppo']} --seed {seed} {UNTRAINED}"
        call("sebulba_ppo", f"{flags} --run-dir runs/cold{seed}")
        call("sebulba_ppo", f"{flags} --run-dir runs/warm{seed} --init-from runs/cold{seed}")
    groups = curves.read_groups([Path("runs")], "eval/return")
    labels = {label: len(group.curves) for (_, label), group in groups.items()}
    assert labels == {"sebulba_ppo": 2, "sebulba_ppo --init-from runs/cold1": 2}


@pytest.mark.slow
def test_the_manuals_curriculum_and_search():
    curriculum, search = examples("curricula.md", "python")
    exec(curriculum, {})
    first, _, last = ([score for _, score in series(f"runs/stage{n}", "eval/return")] for n in range(3))
    assert first[0] < 50 < last[0] and last[-1] >= 300
    exec(search, names := {})
    states = {trial.state for trial in names["study"].trials}
    assert states == {optuna.trial.TrialState.COMPLETE, optuna.trial.TrialState.PRUNED}
    assert all(min(trial.intermediate_values) == 1 for trial in names["study"].trials)
    assert len({trial.params["num_steps"] for trial in names["study"].trials}) > 1
    assert names["study"].best_params["learning_rate"] > 1e-4
