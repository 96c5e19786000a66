"""Each call of `main` in a sweep is its own, and leaves nothing behind."""

import dataclasses
import random
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from cleanpod import anakin_ppo, sebulba_ppo

import toy_jax_envs
import toy_plain_teams
from cleanpod_utils.machine import cpu
from harness import QUICK, call, parsed, shell


def test_each_trial_runs_its_own_jax_env(monkeypatch):
    args = parsed("anakin_ppo", f"{QUICK['anakin_ppo']} --target-return 0")
    config = types.SimpleNamespace()
    for pay in (1, 2):
        config.pay = pay
        trial = dataclasses.replace(args, env_id="toy_jax_envs:Wage", env_kwargs={"pay": config})
        assert anakin_ppo.main(trial).eval_returns == [7 * pay]
        monkeypatch.setattr(toy_jax_envs, "PAY", pay)
        trial = dataclasses.replace(args, env_id="toy_jax_envs:global_wage")
        assert anakin_ppo.main(trial).eval_returns == [7 * pay]


@pytest.mark.parametrize(
    ("script", "flags"), [*((script, "") for script in QUICK), ("sebulba_ippo", "--policy-per-agent")]
)
def test_a_trial_with_other_floats_and_another_seed_compiles_nothing(script, flags):
    def note(event, *_, **about):
        if event.endswith("backend_compile_duration"):
            compiled.append(about)

    compiled = []
    call(script, f"{QUICK[script]} {flags} --total-timesteps 256")
    jax.monitoring.register_event_duration_secs_listener(note)
    call(script, f"{QUICK[script]} {flags} --total-timesteps 256 --seed 2 --gamma 0.9")
    in_the_trial = compiled.copy()
    jax.jit(lambda: 1)()
    jax.monitoring.unregister_event_duration_listener(note)
    assert compiled and not in_the_trial


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="the limit is Linux's")
def test_old_programs_are_dropped_before_the_process_runs_out_of_memory_maps(monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(cpu.MOST_MAPS))
    for most in (10**6, 10):
        monkeypatch.setattr(cpu, "MOST_MAPS", most)
        call("sebulba_ppo", f"{QUICK['sebulba_ppo']} --target-return 0")
    assert cleared == [10]


@pytest.mark.parametrize("in_thread", [False, True])
def test_the_callers_random_numbers_go_on_as_if_there_had_been_no_trial(in_thread):
    args = parsed("sebulba_ppo", f"{QUICK['sebulba_ppo']} --env-id toy_envs:Toy-v0 --total-timesteps 128")
    random.seed(7)
    np.random.seed(7)
    with ThreadPoolExecutor() as pool:
        pool.submit(sebulba_ppo.main, args).result() if in_thread else sebulba_ppo.main(args)
    assert random.random() == random.Random(7).random()
    assert np.random.random() == np.random.RandomState(7).random()


def test_a_jax_env_is_not_blamed_for_the_draws_of_another_thread(monkeypatch):
    def reset_while_another_thread_draws(*inputs):
        with ThreadPoolExecutor() as pool:
            pool.submit(random.random).result()
        return reset(*inputs)

    reset = toy_plain_teams.Cue.reset
    monkeypatch.setattr(toy_plain_teams.Cue, "reset", reset_while_another_thread_draws)
    assert call("anakin_pqn", "--env-id toy_plain_teams:Cue --target-return -9").steps == 0


@pytest.mark.processes
def test_a_trial_leaves_jax_with_its_one_device():
    Path("search.py").write_text(
        "import jax\nfrom cleanpod import anakin_ppo as script\n"
        "script.main(script.Args(num_seeds=2, target_return=0))\nprint(jax.device_count())"
    )
    assert shell(Path("search.py"), "")[1].splitlines()[-1] == "1"
