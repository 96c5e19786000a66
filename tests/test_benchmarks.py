"""The arithmetic of the benchmarks. Nothing here is timed."""

import os
import shlex
from pathlib import Path

import envpool
import gymnasium as gym
import jax
import numpy as np
import pytest
from cleanpod import sebulba_ppo

import cleanpod_utils as utils
import gpu
import jax_pendulum
import learning
import race
import speed
import zoo
import zoo_race
from harness import QUICK, call, parsed


def test_speed_leaves_out_the_warm_up_and_the_last_cycle():
    ends = list(zip(range(100, 900, 100), [50, 60, 62, 64, 66, 68, 70, 70.1]))
    assert speed.steady_speed(ends) == 50


def test_ratios_are_taken_within_each_round():
    peer = [speed.Measurement(rate, 1, 10) for rate in (100, 200, 400)]
    ours = [speed.Measurement(*run) for run in [(300, 9, 20), (200, 4, 30), (800, 2, 20)]]
    limit = [speed.Measurement(rate, 1, 10) for rate in (600, 800, 1000)]
    table = speed.report({"peer": peer, "limit": limit, "ours": ours})
    assert table.splitlines()[-1] == "| ours | 300 | 2.00 (1.00-3.00) | 0.50 (0.25-0.80) | 9.0 | 3.0 | 30 |"


def test_the_flops_of_a_limit_are_those_that_xla_counts():
    network, x = (
        sebulba_ppo.ActorCritic(3, True, False, (64, 64), True),
        utils.Obs(np.ones((1000, 400), np.float32)),
    )

    def loss(params, x):
        dist, value = network.apply(params, x)
        return (dist.logits**2).sum() + (value**2).sum()

    params = jax.eval_shape(network.init, jax.random.key(0), x)
    acting, epoch = (jax.jit(f).lower(params, x).cost_analysis()["flops"] for f in (loss, jax.grad(loss)))
    assert speed.mlp_ppo_flops(400, 3) == pytest.approx((acting + 4 * epoch) / 1000, rel=0.02)


def test_the_pendulum_in_jax_is_gymnasiums():
    ours, theirs = jax_pendulum.Pendulum(), gym.make("Pendulum-v1")
    theirs.reset(seed=0)
    step = jax.jit(ours.step)
    for steps, action in enumerate(np.random.default_rng(0).uniform(-2, 2, (200, 1)).astype(np.float32)):
        obs, _, reward, *ends, _ = step(None, (*theirs.unwrapped.state, steps), action)
        expected, paid, *their_ends, _ = theirs.step(action)
        np.testing.assert_allclose([*obs, reward], [*expected, paid], atol=1e-4)
        assert ends == their_ends


def test_a_race_is_scored_over_its_last_steps():
    returns = [(10_000, 100), (20_000, 1), (40_000, 2), (45_000, 6)]
    assert race.recent_score(returns) == 3 and race.recent_score(returns[:2]) == -np.inf


def test_a_run_that_ends_short_of_the_score_wins_no_race():
    theirs = [race.Finish(0, 60, 100)] * 3
    ours = [race.Finish(0, seconds, score) for seconds, score in [(10, 100), (5, 99), (30, 100)]]
    assert zoo_race.times_sooner(ours, theirs, 100) == 2


def test_a_score_is_scaled_from_random_play_to_the_zoos_and_an_unfinished_run_is_left_out(capsys):
    """At random, MountainCar always takes its 200 steps. The zoo's PPO takes 110."""
    for seed, (step, score) in enumerate([(10**6, -110), (10**6, -155), (10**6, -170), (500, -1)]):
        (folder := Path(f"MountainCar-v0__sebulba_ppo__{seed}")).mkdir()
        rows = f"step,seconds,tag,value\n0,0,eval/return,-200\n{step},1,eval/return,{score}\n"
        (folder / "metrics.csv").write_text(rows)
    zoo.main(Path())
    output = capsys.readouterr().out
    assert "| -110; -155; -170 | -200 | -110 | 0.50 |" in output and "median" not in output
    task = zoo.Task("sebulba_ppo", "MountainCar-v0", 10**6, -150, floor=-250)
    zoo.report(Path(), [task, task._replace(score=-60), task._replace(score=130)])
    assert "all: median 0.50, 1 of 3 solved" in capsys.readouterr().out


def test_a_gpu_is_limited_by_the_slower_of_envs_and_products_and_a_cpu_by_both():
    own = gpu.Sample(100, [0.9, 0.4], {})
    assert gpu.row("a", own, 200, 1000, overlap=True) == "| a | 100 | 50% | 50% | 10% | 90% | 40% |"
    assert gpu.row("a", own._replace(busy=[]), 200, 1000, False) == "| a | 100 | 60% | 50% | 10% | - | - |"


@pytest.mark.processes
def test_a_suite_resumes_skips_and_goes_on_after_a_failure(capfd):
    call("sebulba_ppo", f"{QUICK['sebulba_ppo']} --total-timesteps 512 --run-dir CartPole-v1__sebulba_ppo__1")
    suite = [learning.Experiment("sebulba_ppo", "CartPole-v1", QUICK["sebulba_ppo"], (-1, 1, 1))]
    assert learning.run_all(list(learning.commands(suite, Path()))) == 1
    output = capfd.readouterr().out
    assert "resuming at step 512" in output and output.count("nothing to do") == 1


def test_a_stopped_suite_stops_its_runs_and_starts_no_more(capfd):
    """Stand-ins for runs: the second signals the suite once the first is running beside it."""
    wait = "import os, signal, sys, time; signal.signal(15, lambda *_: sys.exit('saved'))"
    first = f"{wait}; open('began', 'x'); time.sleep(60)"
    second = f"{wait}\nwhile not os.path.exists('began'): time.sleep(0.01)"
    second += f"\nos.kill({os.getpid()}, 2); time.sleep(60)"
    runs = [["-c", code, "folder", "--auto-resume"] for code in (first, second, "open('third', 'x')")]
    assert learning.run_all(runs, jobs=2) == 130
    assert capfd.readouterr().out.splitlines().count("saved") == 2 and not Path("third").exists()


def test_a_suite_is_narrowed_by_script_or_name(capsys):
    learning.main("small", match="r2d2", dry_run=True)
    assert capsys.readouterr().out.count("r2d2.py") == 6
    learning.main("full", match="Pong-v5__r2d2", dry_run=True)
    assert len(capsys.readouterr().out.splitlines()) == 3
    with pytest.raises(SystemExit, match="2"):
        learning.main("small", match="Pong")


def test_the_full_suite_names_envs_that_exist():
    named = {env_id for experiment in learning.SUITES["full"] for env_id in experiment.env_ids.split()}
    assert len(named) == 57 + 11 and named <= set(envpool.list_all_envs())


def test_every_command_of_every_suite_parses():
    for suite in learning.SUITES.values():
        commands = list(learning.commands(suite, Path()))
        assert len({command[-2] for command in commands}) == len(commands)
        for path, *flags in {(c[0], *c[7:-3]): c for c in commands}.values():  # but for the env and the seed
            assert parsed(Path(path).stem, shlex.join(flags)).auto_resume
