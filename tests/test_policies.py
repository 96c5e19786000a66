"""A saved policy on one observation, on a batch, and as ONNX: all three give the same actions."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import jax
import numpy as np
import onnxruntime
import pytest
from cleanpod import sebulba_ppo
from cleanpod_command import export

import cleanpod_utils as utils
import toy_envs
import toy_plain_teams
import toy_spaces
import toy_teams
from harness import QUICK, ROOT, call, module_of

STEPS, ENVS = 6, 3


def untrained(script, flags, monkeypatch):
    """A run whose weights and normalisers are random, so that each of them shows in the actions."""
    module, rng = module_of(script), np.random.default_rng(0)

    def disturb(path, x):
        is_kernel = "kernel" in jax.tree_util.keystr(path)
        noise = rng.normal(0, 1, x.shape) * x.shape[-2] ** -0.5 if is_kernel else rng.uniform(0, 0.1, x.shape)
        return np.float32(x + noise) if x.dtype == np.float32 else x

    def train(*inputs):
        run = inputs[-1]
        run.advance(jax.tree.map_with_path(disturb, run.state), run.record._replace(step=1), {"any": 0})

    monkeypatch.setattr(module, "train", train)
    call(script, f"{QUICK[script]} {flags} --run-dir run")
    return module


def toy(name, **options):
    module = next(x for x in (toy_spaces, toy_envs, toy_teams) if hasattr(x, name))
    flags = f"--env-id {module.__name__}:{name} --env-kwargs '{json.dumps(options)}'"
    return flags, getattr(module, name)(**options)


def draw(space):
    if isinstance(space, gym.spaces.Dict):
        return {key: draw(part) for key, part in space.items() if not isinstance(part, gym.spaces.Text)}
    if space.dtype == np.uint8:  # pictures of pure noise would all look alike
        return space.sample() >> space.np_random.integers(8, dtype=np.uint8)
    return tuple(map(draw, space)) if isinstance(space, gym.spaces.Tuple) else space.sample()


def random_inputs(env, extra, rng):
    """One env's arguments for a policy."""
    if hasattr(env, "possible_agents"):
        spaces = gym.spaces.Dict({agent: env.observation_space(agent) for agent in env.possible_agents})
    else:
        spaces = env.observation_space
    spaces.seed(int(rng.integers(1000)))
    inputs = {
        "obs": draw(spaces),
        "reward": np.float32(rng.normal()),
        "mask": rng.permutation([1, 1, 1, 1, 0]),
    }
    if hasattr(env, "sizes"):
        inputs["mask"] = {agent: rng.permutation(size) < 2 for agent, size in env.sizes.items()}
    return {name: inputs[name] for name in ("obs", *extra.split())}


def stack(rows):
    return jax.tree.map(lambda *x: np.stack(x), *rows, is_leaf=lambda x: isinstance(x, np.ndarray))


POLE = "", gym.make("CartPole-v1")
GRID = SimpleNamespace(observation_space=gym.spaces.Box(-9, 9, (10, 10, 4)))
CASES = {  # script, flags and env, further arguments, and the inputs of the file
    "ppo": ("sebulba_ppo", toy("Aim", action="nested"), "--frame-stack 2", "", "obs memory"),
    "masked": ("sebulba_ppo", toy("Jobs", mask="observation"), "", "", "action_mask cue"),
    "joint": ("sac", toy("Jobs", mask="observation"), "", "", "action_mask cue"),
    "joint mask": ("r2d2", toy("Jobs", mask="info"), "", "mask reward", "obs mask reward memory"),
    "camera": ("sac", toy("Camera"), "", "", "camera joints"),
    "sac": ("sac", toy("Darts"), "--norm-obs", "", "obs"),
    "anakin": ("anakin_ppo", POLE, "--num-seeds 2", "", "obs"),
    "pqn": ("anakin_pqn", ("--env-id Breakout-MinAtar", GRID), "--num-seeds 2", "", "obs"),
    "solo": ("anakin_ippo", POLE, "--cell lstm --recurrent-size 32 --no-relu", "", "obs memory"),
    "jax team": (
        "anakin_ippo",
        ("--env-id toy_plain_teams:Relay", toy_plain_teams.Relay()),
        "--policy-per-agent --centralized-critic",
        "",
        "obs memory",
    ),
    "rnn": (
        "sebulba_ppo_rnn",
        toy("Jobs", mask="info"),
        "--feed-reward",
        "mask reward",
        "obs mask reward memory",
    ),
    "r2d2": ("r2d2", toy("Aim", action="binary"), "--cell gru --seed 2", "reward", "obs reward memory"),
    "team": ("sebulba_ippo", toy("TwoPoles"), "--frame-stack 3 --hidden-sizes 16", "", "obs memory"),
    "limbs": (
        "sebulba_ippo",
        toy("Limbs"),
        "--policy-per-agent --opponents a --no-relu --hidden-sizes 4",
        "",
        "a b",
    ),
    "pixels": ("sebulba_ippo", toy("Lookouts"), "--policy-per-agent", "", "north south"),
    "named": ("sebulba_ippo", toy("Doors", mask_in="info"), "", "mask", "large small mask.large mask.small"),
}


@pytest.mark.parametrize("case", CASES)
def test_one_by_one_in_a_batch_and_as_onnx(case, monkeypatch, capfd, caplog):
    script, (env_flags, env), flags, extra, names = CASES[case]
    module, rng = untrained(script, f"{env_flags} {flags}", monkeypatch), np.random.default_rng(1)
    batched, *singles = (module.load_policy("run", deterministic=True) for _ in range(1 + ENVS))
    export.main(Path("run"), Path("policy.onnx"))
    session = onnxruntime.InferenceSession("policy.onnx")
    assert "[W:onnxruntime" not in capfd.readouterr().err and "onnx_ir" not in caplog.text
    assert [x.name for x in session.get_inputs()] == names.split()
    types = [x.type[7:-1].replace("float", "float32") for x in session.get_inputs()]
    memory, seen = [np.zeros((ENVS, x.shape[1])) for x in session.get_inputs() if x.name == "memory"], set()
    for t in range(STEPS):
        if t == 3:  # the second env alone begins a new episode
            singles[1].reset(), batched.reset([1]), [x[1].fill(0) for x in memory]
        rows = [random_inputs(env, extra, rng) for _ in range(ENVS)]
        expected = jax.tree.leaves(stack([policy(**row) for policy, row in zip(singles, rows)]))
        inputs = stack(rows)
        if case.endswith("team"):
            inputs, expected = {"obs": np.stack(inputs["obs"], 1)}, [np.stack(expected, 1)]
        arrays = [x for name in ("obs", *extra.split()) for x in jax.tree.leaves(inputs[name])] + memory
        outputs = session.run(None, {n: x.astype(dtype) for n, x, dtype in zip(names.split(), arrays, types)})
        outputs, memory = outputs[: len(expected)], outputs[len(expected) :]
        for actions in (jax.tree.leaves(batched(**inputs)), outputs):
            for got, wanted in zip(actions, expected, strict=True):
                assert got.shape == wanted.shape
                np.testing.assert_allclose(got, wanted, atol=1e-4)
        seen |= {x.tobytes() for x in expected[0]}
    assert len(seen) > 1


def test_each_row_of_a_batch_is_sampled_anew_and_a_memory_keeps_its_size(monkeypatch):
    policy = untrained("sebulba_ppo_rnn", "", monkeypatch).load_policy("run")
    assert set(policy(np.zeros((200, 4)))) == {0, 1}
    with pytest.raises(utils.UsageError, match="another size; call its reset"):
        policy(np.zeros(4))
    policy.reset()
    assert policy(np.zeros((1, 4))).shape == (1,) and type(policy(np.zeros(4))) is int


def test_a_fork_is_run_only_if_it_is_named_and_bad_input_writes_nothing(monkeypatch, capsys):
    untrained("sebulba_ppo", "", monkeypatch)
    shutil.copy(ROOT / "algos/sebulba_ppo.py", "mine.py")
    Path("run/run.json").write_text('{"format": 2, "script": "mine"}')
    monkeypatch.setattr(sys, "path", sys.path[:])
    for run, file, options, message in [
        ("run", "a.onnx", {}, "a run of mine.py; give that file with --script"),
        ("absent", "a.onnx", {}, "Give the folder of a run"),
        ("run", "mine.py", {}, "does not end in .onnx"),
        ("run", "absent/a.onnx", {}, "there is no folder absent"),
        ("run", "a.onnx", {"script": Path("mine.py"), "seed": 1}, "--seed is for runs of the Anakin scripts"),
        ("run", "a.onnx", {"script": Path("mine.py"), "best": True}, "has no best policy"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            export.main(Path(run), Path(file), **options)
        assert message in capsys.readouterr().err and not Path("a.onnx").exists()
    export.main(Path("run"), Path("a.onnx"), script=Path("mine.py"))
    assert "input obs[FLOAT, batchx4]" in capsys.readouterr().out


@pytest.mark.parametrize("script", QUICK)
def test_every_policy_takes_a_reward_and_one_that_was_fed_them_requires_it(script):
    is_fed = script in ("r2d2", "sebulba_ppo_rnn")
    flags = "--feed-reward" if script == "sebulba_ppo_rnn" else ""
    call(script, f"{QUICK[script]} {flags} --total-timesteps 128 --eval-episodes 0 --run-dir run")
    policy = module_of(script).load_policy("run")
    obs = (np.zeros(4),) * 2 if script == "sebulba_ippo" else np.zeros(4)
    policy(obs)
    assert np.all(np.isin(policy(obs, reward=1.0), [0, 1]))
    if is_fed:
        with pytest.raises(utils.UsageError, match="reward="):
            policy(obs)


def test_a_policy_refuses_an_image_with_its_axes_in_another_order():
    call(
        "sebulba_ppo",
        "--env-id toy_spaces:Screen --num-envs 2 --num-steps 8 --total-timesteps 16 --run-dir run",
    )
    with pytest.raises(utils.UsageError, match=r"shape \(3, 20, 24\), but its space has \(20, 24, 3\)"):
        sebulba_ppo.load_policy("run")(np.zeros((3, 20, 24), np.uint8))
