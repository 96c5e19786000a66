"""What a user does with a copy of a script."""

import dataclasses
import os
import pty
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import pytest
import tyro
from cleanpod import sebulba_ppo
from numpy.testing import assert_allclose

import cleanpod_utils as utils
import harness
from harness import IN_JAX, QUICK, ROOT, call, latest, module_of, series

ONE_CYCLE = "--num-envs 4 --num-steps 32 --total-timesteps 128 --eval-episodes 2"


def documented_fork(heading, name, monkeypatch, script="sebulba_ppo"):
    """A script with the edits that stand under a heading of the manual."""
    page = (ROOT / "docs/forking.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    source = Path(module_of(script).__file__).read_text()
    for block in page.split("```diff\n")[1:]:
        lines = block.split("```")[0].splitlines(keepends=True)
        before, after = ("".join(x[1:] or x for x in lines if x[0] != sign) for sign in "+-")
        assert source.count(before) == 1, before
        source = source.replace(before, after)
    Path(f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(os.getcwd())
    return name


def test_the_documented_fork_adds_a_flag_a_loss_term_and_a_metric(monkeypatch):
    flags = f"--env-id CartPole-v1 {ONE_CYCLE}"
    call(
        documented_fork("A flag, a loss and a metric", "with_kl", monkeypatch),
        f"{flags} --kl-coef 10 --run-dir mine",
    )
    call("sebulba_ppo", f"{flags} --run-dir plain")
    [(_, penalty)], [(_, kl)] = series("mine", "losses/kl_penalty"), series("mine", "losses/approx_kl")
    assert (
        penalty == pytest.approx(10 * kl, rel=1e-4) and kl < 0.8 * series("plain", "losses/approx_kl")[0][1]
    )


def test_the_documented_resnet_gets_whole_images(monkeypatch):
    flags = """--env-id toy_envs:Shaped-v0 --env-kwargs '{"obs": "hwc"}' --num-envs 2 --num-steps 4"""
    script = documented_fork("Another network", "with_resnet", monkeypatch)
    call(script, f"{flags} --total-timesteps 8 --update-epochs 1 --eval-episodes 0 --run-dir run")
    shapes = {name.split("Encoder_0/")[-1]: x.shape for name, x in latest("run").arrays.items()}
    assert shapes["ResNet_0/Conv_0/kernel"] == (3, 3, 3, 16)
    assert shapes["ResNet_0/Dense_0/kernel"] == (5 * 7 * 32, 256)  # 40 x 50 pixels, halved three times


def test_the_documented_bonus_falls_as_states_grow_familiar_and_survives_a_resume(monkeypatch):
    script = documented_fork("A second network, with its own state", "with_rnd", monkeypatch)
    call(
        script,
        "--env-id toy_envs:Toy-v0 --num-steps 32 --total-timesteps 4096 --eval-episodes 0 --run-dir run",
    )
    call(script, "--resume run --total-timesteps 4224")
    (_, first), *_, (_, last), (_, resumed) = series("run", "losses/novelty")
    assert max(last, resumed) < first / 2


def test_the_documented_v_trace_equals_the_papers_sum_and_learns_under_a_lag(monkeypatch):
    script = documented_fork("Another algorithm: V-trace", "impala", monkeypatch)
    rng = np.random.default_rng(0)
    reward, value, next_value, log_ratio = rng.normal(size=(4, 9, 5))
    terminated, truncated = rng.random((2, 9, 5)) < 0.15
    rho = np.minimum(1, np.exp(log_ratio))
    next_value *= ~terminated
    target = value.copy()
    for t, b in np.ndindex(9, 5):
        for k in range(t, 9):
            delta = rho[k, b] * (reward[k, b] + 0.9 * next_value[k, b] - value[k, b])
            target[t, b] += 0.9 ** (k - t) * np.prod(0.8 * rho[t:k, b]) * delta
            if terminated[k, b] or truncated[k, b]:
                break
    onward = np.vstack([target[1:] - value[1:], np.zeros(5)]) * ~(terminated | truncated)
    rollout = module_of(script).Rollout(
        None, None, None, value, next_value, reward, terminated, truncated, None
    )
    got = module_of(script).v_trace(rollout, log_ratio, 0.9, 0.8)
    assert_allclose(got, (rho * (reward + 0.9 * (next_value + onward) - value), target), atol=1e-5)

    (command,) = (x for x in harness.examples("forking.md", "bash") if "impala.py" in x)
    flags = command.replace("\\\n", " ").split("impala.py")[1]
    before, *_, after = call(script, f"{flags} --eval-every 1e4 --target-return 300").eval_returns
    assert before < 50 and after >= 300


USERS_ENV = """import gymnasium as gym
from utils import GAME
def make(): return gym.make(GAME)
def make_in_jax(): import gymnax; return gymnax.make(GAME)[0]
def make_team(): import toy_teams; return toy_teams.TwoPoles()"""


@pytest.mark.parametrize("script", QUICK)
@pytest.mark.slow
def test_a_lone_copy_trains_beside_a_utils_of_the_users_and_with_any_new_flag(script):
    Path("project").mkdir()
    Path("project/utils.py").write_text("GAME = 'CartPole-v1'")
    Path("project/my_env.py").write_text(USERS_ENV)
    added = "".join(
        f"    {name}: int = 1\n" for name in ("buffer_size", "burn_in", "num_seeds", "cell", "cross_q")
    )
    source = (ROOT / f"algos/{script}.py").read_text()
    Path("project/mine.py").write_text(
        source.replace("    env_id: str", f"{added}    env_id: str") if script == "sebulba_ppo" else source
    )
    make = "make_in_jax" if script in IN_JAX else "make_team" if script == "sebulba_ippo" else "make"
    screen, terminal = pty.openpty()
    status, _ = harness.shell(
        Path("mine.py"),
        f"{QUICK[script]} --env-id my_env:{make}",
        stdout=terminal,
        cwd="project",
        env=harness.SAME_DEVICES,
    )
    shown = os.read(screen, 10_000).decode()
    os.close(screen), os.close(terminal)
    assert status == 0 and "100%|" in shown and "steps/s" in shown, shown
    (folder,) = Path("project/runs").glob("*__mine__1__*")
    assert series(folder, "losses/policy_norm")[-1][0] == latest(folder).step == 1024


@dataclasses.dataclass
class Shape:
    width: int = 1
    depth: int = 1


@dataclasses.dataclass
class Mine(sebulba_ppo.Args):
    shape: Shape = dataclasses.field(default_factory=Shape)
    bonus: Annotated[int, tyro.conf.arg(aliases=["-b"])] = 1
    lag: Annotated[int, (0, 4)] = 0
    eval_every: Annotated[int, tyro.conf.arg(aliases=["-e"])] = utils.AUTO


def test_nested_flags_and_aliases_reach_the_run_and_its_resume():
    def run(flags):
        result = sebulba_ppo.main(utils.parse_flags(Mine, flags.split(), sebulba_ppo.DEFAULTS, {}))
        args = latest(result.run_dir).args(Mine)
        return args.shape, args.bonus, args.eval_every

    assert run(
        f"--env-id CartPole-v1 {ONE_CYCLE} --shape.width 2 --shape.depth 3 -b 4 -e 0 --run-dir run"
    ) == (Shape(2, 3), 4, 0)
    assert run("--resume run --total-timesteps 256 --shape.width 1 -b 1") == (Shape(1, 3), 1, 0)
    with pytest.raises(utils.UsageError, match="--lag is 5.*at most 4"):
        run("--lag 5")


def test_in_compiled_code_a_flag_has_its_value_or_raises():
    args = utils.fill_defaults(sebulba_ppo.Args(seed=7, run_dir="here"), "pixels", sebulba_ppo.DEFAULTS, {})
    raised = set()

    @jax.jit
    def read(inside):
        traced = {}
        for name, value in vars(args).items():
            try:
                if isinstance(seen := getattr(inside, name), jax.Array):
                    traced[name] = seen
                else:
                    assert seen == value, name
            except AttributeError:
                raised.add(name)
        return traced

    traced = read(utils.traced(args))
    assert traced == pytest.approx({name: getattr(args, name) for name in traced}) and traced["seed"] == 7
    assert {"run_dir", "patience"} <= raised and not {"policy_lag", "env_id"} & raised


@pytest.fixture
def from_nothing(monkeypatch, tmp_path):
    """Writes the manual's script without the lines that have any of these words, and gives its module."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, *words):
        (source,) = harness.examples("forking.md", "python")
        lines = [line for line in source.splitlines() if not any(word in line for word in words)]
        Path(f"{name}.py").write_text("\n".join(lines))
        return name

    return write


def test_the_manuals_script_from_nothing_learns_and_has_every_mode(from_nothing):
    script = from_nothing("hill")
    before, *_, after = call(script, "--total-timesteps 2e4 --run-dir run").eval_returns
    assert before < 50 and after > 100 and call(script, "--evaluate run").eval_returns == [after]
    assert call(script, "--init-from run --target-return 0").eval_returns == [after]
    status, output = harness.shell(Path("hill.py"), "--resume run --total-timesteps 2.2e4")
    assert status == 0 and "finished at step 22," in output


def test_a_mode_that_a_script_does_not_handle_is_refused(from_nothing):
    script = from_nothing("careless", "saved and args.evaluate", "evaluate_saved", "warm_start", "evaluat")
    with pytest.raises(utils.UsageError, match="careless.py does not evaluate.*--eval-episodes 0"):
        call(script, "--run-dir run")
    before = harness.contents(".")
    for flag in ("--evaluate", "--init-from"):
        with pytest.raises(utils.UsageError, match=f"careless.py does not handle {flag}"):
            call(script, f"{flag} run")
    assert harness.contents(".") == before
    assert call(script, "--resume run --eval-episodes 0 --total-timesteps 5000").steps >= 5000


def test_a_row_for_an_ordinary_flag_counts_unless_the_flag_was_given_or_saved(monkeypatch):
    monkeypatch.setitem(sebulba_ppo.DEFAULTS, "gamma", (0.5,) * 4)
    flags = f"--env-id CartPole-v1 {ONE_CYCLE} --target-return 0"

    def saved(result, name="gamma"):
        return latest(result.run_dir).meta["args"][name]

    assert saved(call("sebulba_ppo", flags)) == 0.5
    assert saved(sebulba_ppo.main(sebulba_ppo.Args("CartPole-v1", gamma=0.99, target_return=0))) == 0.99
    assert saved(call("sebulba_ppo", f"{flags} --gamma 0.99 --run-dir run")) == 0.99
    monkeypatch.setitem(sebulba_ppo.DEFAULTS, "relu", (True,) * 4)
    assert not saved(call("sebulba_ppo", f"{flags} --init-from run"), "relu")
    assert not saved(call("sebulba_ppo", "--resume run --target-return 1e9"), "relu")
    monkeypatch.setitem(sebulba_ppo.DEFAULTS, "gama", (0.5,) * 4)
    with pytest.raises(utils.UsageError, match="'gama', which is no flag"):
        call("sebulba_ppo", flags)


def test_args_from_another_file_keep_the_networks_flags():
    sebulba_ppo.main(Mine(env_id="CartPole-v1", target_return=0, run_dir="run"))
    with pytest.raises(utils.UsageError, match="--relu would change"):
        sebulba_ppo.main(Mine(resume="run", relu=True))


def test_the_documented_double_q_learning_learns_and_says_what_a_warm_start_lacks(monkeypatch, capsys):
    script = documented_fork("Double Q-learning", "double_q", monkeypatch, "anakin_pqn")
    call("anakin_pqn", f"{QUICK['anakin_pqn']} --run-dir plain")
    assert call(script, "--init-from plain --target-return 300 --eval-every 2e4").eval_returns[-1] >= 300
    assert "plain has no target_params" in capsys.readouterr().err
    with pytest.raises(utils.UsageError, match="'secnod', which is no field"):
        utils.warm_start(Mine(), None, {"policy": 1}, "policy", "secnod")
