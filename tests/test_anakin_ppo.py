"""`anakin_ppo.py` as a whole. Its maths is that of `sebulba_ppo.py`, as `test_twins.py` shows."""

import functools
import os
import re
import signal

import gymnax
import jax
import numpy as np
import pytest
from cleanpod import anakin_ppo as ppo
from numpy.testing import assert_allclose

import cleanpod_utils as utils
import harness
import toy_jax_envs
from harness import assert_same_state, latest, series

call = functools.partial(harness.call, "anakin_ppo")
SHORT = "--num-steps 32 --total-timesteps 1024 --eval-episodes 2"


def test_cartpole_is_solved_with_the_defaults():
    before, *_, after = call("--target-return 475").eval_returns
    assert before < 50 and after >= 475


@pytest.mark.parametrize(("cls", "pay"), [("Toy", 1), ("Doubled", 2)])
def test_a_rollout_holds_real_transitions_and_the_value_of_final_observations(cls, pay):
    limit = """--env-kwargs '{"max_steps_in_episode": 3}'"""
    flags = f"--env-id toy_jax_envs:{cls} {limit} --num-envs 1 --num-steps 7 --gamma 0.5"
    args, env = harness.settled("anakin_ppo", flags)
    agent = utils.take(ppo.init_agents(utils.traced(args), env), 0)
    network, policy = ppo.build_network(args, env.spaces), agent.learner.policy
    after, rollout, episodes = harness.on_one_learner(
        ppo.collect, args, env, network, policy, agent.actors, jax.random.key(0)
    )
    rollout = utils.merge_axes(rollout)
    assert rollout.obs.vector[:, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert rollout.truncated.tolist() == [0, 0, 1, 0, 0, 1, 0] and not rollout.terminated.any()
    assert (rollout.return_so_far / pay).tolist() == [1, 1.5, 1.75, 1, 1.5, 1.75, 1]
    assert_allclose(
        rollout.next_value, network.apply(policy.params, utils.Obs(rollout.obs.vector + 1))[1], atol=1e-5
    )
    dist, value = network.apply(policy.params, rollout.obs)
    assert_allclose((rollout.value, rollout.log_prob), (value, dist.log_prob(rollout.action)), atol=1e-5)
    assert (episodes["episodes"].sum(), episodes["charts/episodic_return"].sum()) == (2, 6 * pay)
    assert after.env_state.luck != agent.actors.env_state.luck


def test_each_seed_is_the_single_run_with_that_seed():
    many = call(f"{SHORT} --total-timesteps 256 --num-seeds 3 --run-dir many")
    one = call(f"{SHORT} --total-timesteps 256 --seed 2 --run-dir one")
    for name, array in latest("one").arrays.items():
        assert_allclose(latest("many").arrays[name][1], array[0], atol=1e-4, err_msg=name)
    each = [series("many", f"seed{seed}/eval/return")[-1][1] for seed in (1, 2, 3)]
    assert len(set(each)) > 1 and each[1] == one.eval_returns[-1]
    assert many.eval_returns[-1] == pytest.approx(np.mean(each))
    assert series("many", "eval/return_std")[-1][1] == pytest.approx(np.std(each))
    assert series("many", "seed3/charts/episodic_return")
    assert call("--evaluate many --eval-seed 3").eval_returns == each[2:]
    obs = np.random.default_rng(0).normal(size=(50, 4))
    first, second = (ppo.load_policy("many", deterministic=True, seed=seed)(obs) for seed in (None, 2))
    assert (second == ppo.load_policy("one", deterministic=True)(obs)).all() and (first != second).any()
    with pytest.raises(utils.UsageError, match="no seed 4; give one from 1 to 3"):
        ppo.load_policy("many", seed=4)


def test_a_seed_that_diverges_is_reported_and_the_others_go_on(capsys):
    flags = f"""--env-id toy_jax_envs:Cursed --env-kwargs '{{"share": 0.005}}' {SHORT} --num-seeds 8"""
    assert call(f"{flags} --run-dir run").eval_returns[-1] == 7
    arrays = latest("run").arrays
    reported = [int(seed) for seed in re.findall(r"seed (\d) diverged", capsys.readouterr().out)]
    assert 0 < len(reported) < 8 and sorted(reported) == list(1 + np.flatnonzero(arrays["diverged"]))
    assert all(np.isfinite(array).all() for array in arrays.values())
    with pytest.raises(FloatingPointError, match=r"nan at step \d+"):
        call("--resume run --env-id toy_jax_envs:Cursed --total-timesteps 1e5")


def test_many_seeds_start_on_two_cores():
    """Initialised in one vmap, the seeds' QR factorisations deadlocked a small pool of threads."""
    status, output = harness.shell("anakin_ppo", f"{SHORT} --num-seeds 16 --eval-episodes 0")
    assert status == 0 and "finished at step" in output


@pytest.mark.processes
def test_a_stopped_and_resumed_run_ends_bit_for_bit():
    flags = "--num-steps 32 --total-timesteps 3e4 --eval-episodes 2"
    call(f"{flags} --run-dir whole")
    with harness.launch(
        "anakin_ppo", f"{flags} --chunk-cycles 1 --run-dir parts", env=harness.SAME_DEVICES
    ) as process:
        harness.wait_for(lambda: harness.steps_of("parts"), process)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert latest("parts").meta["step"] < 3e4
    call("--resume parts --chunk-cycles 7")
    assert_same_state("whole", "parts")


def test_the_documented_search_compiles_once(monkeypatch):
    manual = (harness.ROOT / "docs/anakin_ppo.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.S)[1].replace("100_000", "1_000")
    traces, loss = [], ppo.ppo_loss
    monkeypatch.setattr(ppo, "ppo_loss", lambda *inputs: traces.append(1) or loss(*inputs))
    exec(example, scope := {})
    assert len(traces) == 1 and len(os.listdir("runs")) == len(scope["scores"]) == 20
    assert len(set(scope["scores"].values())) > 10


def test_a_registered_env_keeps_the_arguments_of_its_factory():
    gymnax.register("NeverCursed-v0", functools.partial(toy_jax_envs.Cursed, share=0))
    flags = f"--env-id NeverCursed-v0 {SHORT} --total-timesteps 128"
    assert call(f"""{flags} --env-kwargs '{{"max_steps_in_episode": 3}}'""").eval_returns == [3, 3]
    with pytest.raises(FloatingPointError):
        call(f"""{flags} --env-kwargs '{{"share": 1}}'""")


@pytest.mark.parametrize("env_id", ["toy_jax_envs:MixedCue", "toy_jax_envs:PictureCue"])
def test_a_cue_in_a_dict_or_in_an_image_is_learned(env_id):
    sizes = "--num-envs 16 --num-steps 16 --total-timesteps 4096 --gamma 0"
    quickly = "--learning-rate 1e-3 --no-anneal-lr --clip-coef 0.2"  # Atari's defaults need far more steps
    flags = f"--env-id {env_id} {sizes} {quickly} --deterministic --eval-episodes 50"
    before, after = call(flags).eval_returns
    assert before < 5 and after > 6


def test_a_grid_is_learned():
    before, after = call("--env-id Breakout-MinAtar --total-timesteps 1e5 --eval-episodes 50").eval_returns
    assert before < 1 and after > 2
