"""The two promises, against the first release: its run folders open, and what it offered still works."""

import ast
import dataclasses
import importlib
import importlib.util
import inspect
import json
import shlex
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from numpy.testing import assert_allclose

import utils
from extras import migration, saved
from harness import CYCLE, assert_one_curve, call, contents, latest, series

RELEASED = ["sebulba_ppo", "anakin_ppo", "sac", "r2d2", "sebulba_ippo"]
each_script = pytest.mark.parametrize("script", RELEASED)
rng = np.random.default_rng(0)


def load(path, name, **options):
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path, **options)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


@pytest.fixture
def then(release):
    """A released module, on the released `utils`."""
    (release / "released/__init__.py").touch()
    load(release / "released/__init__.py", "released", submodule_search_locations=[str(release / "released")])
    return lambda name: importlib.import_module(f"released.{name}")


@pytest.fixture
def fork(release):
    """A user's copy of a released script, on today's `utils`."""

    def run(script, flags):
        module = load(release / f"released/{script}.py", f"forked_{script}")
        assert module.utils is utils
        return module.main(utils.parse_flags(module.Args, module.DEFAULTS, shlex.split(flags)))

    return run


def assert_same_but_for_layout(old, new, tolerance=1e-4):
    old, new = migration.upgrade(latest(old).arrays), latest(new).arrays
    assert old.keys() == new.keys()
    for name in new:
        assert_allclose(new[name], old[name], rtol=tolerance, atol=tolerance, err_msg=name)


@each_script
def test_a_released_folder_gives_the_same_actions_and_scores(script, release):
    folder, pinned = release / "runs" / script, json.loads((release / "actions.json").read_text())[script]
    for which in ("latest", "best"):
        policy = importlib.import_module(script).load_policy(folder, which == "best", deterministic=True)
        assert_allclose([policy(np.array(obs)) for obs in pinned["observations"]], pinned[which], atol=1e-5)
    before, (_, score) = contents(folder), series(folder, "eval/return")[-1]
    assert call(script, f"--evaluate {folder}").eval_returns == [pytest.approx(score, rel=1e-3)]
    assert contents(folder) == before


@each_script
def test_a_released_folder_goes_on_alike_under_todays_script_and_a_released_one(
    script, release, fork, capsys
):
    for name in ("today", "fork"):
        shutil.copytree(release / "runs" / script, name)
    history = Path("today/metrics.csv").read_text()
    more = f"--total-timesteps {1024 + CYCLE} --eval-episodes 0"
    more += " --updates-per-step 0.03125" if script in ("sac", "r2d2") else ""  # rounding grows with each
    assert call(script, f"--resume today {more}").steps == fork(script, f"--resume fork {more}").steps == 1152
    for name in ("today", "fork"):
        assert Path(name, "metrics.csv").read_text().startswith(history)
        assert_one_curve(name)
    assert_same_but_for_layout("fork", "today")
    assert json.loads(Path("today/run.json").read_text())["format"] == utils.FORMAT
    assert capsys.readouterr().out.count("replay restored") == (2 if script in ("sac", "r2d2") else 0)


def test_a_released_script_trains_on_pixels_and_its_run_moves_to_todays_and_back(fork):
    flags = """--env-id toy_envs:Shaped-v0 --env-kwargs '{"obs": "hwc"}' --num-envs 2 --num-steps 4"""
    fork("sebulba_ppo", f"{flags} --update-epochs 1 --num-minibatches 2 --total-timesteps 8 --run-dir run")
    old = latest("run").arrays
    new = migration.upgrade(old)
    assert new["policy/params/params/Encoder_0/Conv_0/kernel"].shape == (8, 8, 3, 32)
    jax.tree.map(np.testing.assert_array_equal, migration.downgrade(new, old), old)
    layers = sorted(name for name in old if name.startswith("policy/params"))
    flat = np.concatenate([old[name].ravel() for name in layers])  # Adam's moments move as the parameters do
    moved = migration.upgrade(old | {"opt_state/1/mu": flat})["opt_state/1/mu"]
    assert (moved == np.concatenate([new[k.replace("Torso", "Encoder")].ravel() for k in layers])).all()

    images = rng.integers(256, size=(3, 3, 40, 50), dtype=np.uint8)
    scripts = sys.modules["forked_sebulba_ppo"], importlib.import_module("sebulba_ppo")
    for total in (16, 24):
        policies = [script.load_policy("run") for script in scripts]
        outputs = [script.act(p.network, p.policy, images, 0.0) for script, p in zip(scripts, policies)]
        assert_allclose(*outputs, atol=1e-5)
        (call if total == 16 else fork)(
            "sebulba_ppo", f"--resume run --total-timesteps {total} --eval-episodes 0"
        )


def parameters(function):
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]


def assert_takes_the_same(old, new):
    """Arguments keep their names, defaults and, but for flags, places. New ones are optional."""
    if dataclasses.is_dataclass(old):
        old, new = (dict(parameters(x)) for x in (old, new))
        assert {name: repr(new[name]) for name in old} == {name: repr(x) for name, x in old.items()}
    else:
        old, new = parameters(old), parameters(new)
        assert new[: len(old)] == old and all(x is not inspect.Parameter.empty for _, x in new[len(old) :])


@pytest.mark.parametrize("name", ["utils", *RELEASED])
def test_every_released_name_resolves_with_its_arguments_and_methods(name, then):
    old, new = then(name), importlib.import_module(name)
    names = set()
    for node in ast.parse(Path(old.__file__).read_text()).body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        names |= {
            getattr(x, "name", None) or getattr(x, "id", None)
            for t in targets
            for x in getattr(t, "elts", [t])
        }
    assert len(names) > 40
    for key in names - {None}:
        before, now = getattr(old, key), getattr(new, key)
        if isinstance(before, dict | set) and key != "DEFAULTS":
            assert before == now if isinstance(before, dict) else before <= now, key
        elif key == "DEFAULTS":
            assert all(now[flag][: len(row)] == row for flag, row in before.items())
        elif inspect.isclass(before) and not issubclass(before, BaseException):
            assert_takes_the_same(before, now)
            for method, value in vars(before).items():
                if method[0] != "_":
                    assert hasattr(now, method), f"{key}.{method}"
                    if inspect.isfunction(value):
                        assert [x for x, _ in parameters(getattr(now, method))][: len(parameters(value))] == [
                            x for x, _ in parameters(value)
                        ], f"{key}.{method}"
        elif inspect.isfunction(inspect.unwrap(before)):
            assert_takes_the_same(before, now)
    with pytest.raises(AttributeError):
        _ = new.never_was


@each_script
def test_every_released_flag_parses_to_the_same_value(script, then):
    old, new = then(script), importlib.import_module(script)
    words = []
    for field in dataclasses.fields(old.Args):
        flag, kind = field.name.replace("_", "-"), str(field.type)
        values = {"Literal": "".join(map(str, getattr(field.type, "__args__", "")[-1:])), "dict": '{"a": 1}'}
        value = next((x for key, x in values.items() if key in kind), "1e1")
        words += (
            [f"--no-{flag}" if field.default else f"--{flag}"] if "bool" in kind else [f"--{flag}", value]
        )
    before = then("utils").parse_flags(old.Args, old.DEFAULTS, words)
    assert vars(before).items() <= vars(utils.parse_flags(new.Args, new.DEFAULTS, words)).items()


def floats(*shape):
    return rng.normal(size=shape).astype(np.float32)


def trained(module, *inputs):
    return jax.jit(module.init_with_output)(jax.random.key(0), *inputs)


IMAGES = rng.integers(256, size=(2, 3, 30, 50), dtype=np.uint8)
X, KERNEL, DY, VECTORS = floats(2, 5, 6, 3), floats(2, 2, 3, 4), floats(2, 4, 5, 4), floats(4, 4)
RETIRED = {
    "sebulba_ppo": [
        lambda m: trained(m.Network(3, False, False, (8,), True), m.preprocess(VECTORS, None)),
        lambda m: trained(m.Torso((), False), m.preprocess(IMAGES, None)),
        lambda m: (m.convolve(X, KERNEL), m.convolve_gradient((X, KERNEL), DY), m.space_to_depth(X, 2)),
        lambda m: (m.matmul(VECTORS, VECTORS.T), m.matmul_gradient((VECTORS, 2 * VECTORS), VECTORS.T)),
        lambda m: ([d.id for d in m.find_devices([2, 0])[0]], m.own_copy([jax.numpy.ones(2)])),
    ],
    "anakin_ppo": [lambda m: m.choose(True, [1], [2])],
    "sac": [
        lambda m: trained(m.PolicyHead(2, False, (8,)), VECTORS),
        lambda m: trained(m.Critics(1, (8,), True), VECTORS, VECTORS[:, :2]),
    ],
    "r2d2": [
        lambda m: m.lstm(VECTORS[:, :1], VECTORS[:2], VECTORS),
        lambda m: (m.gru(VECTORS[:3, :1], VECTORS[:1], VECTORS[:3]), m.preprocess(IMAGES)),
    ],
    "utils": [
        lambda m: (
            m.parse_count("1e3"),
            m.parse_object('{"a": 1}'),
            m.plain(np.int8(3)),
            m.seed_for(1, "a", 2),
        ),
        lambda m: m.Spaces.of(Box(0, 1, (30, 50, 3)), Discrete(2)).observe(IMAGES[0].T.swapaxes(0, 1) / 255),
    ],
}


@pytest.mark.parametrize("name", RETIRED)
def test_retired_functions_give_what_they_gave(name, then):
    for use in RETIRED[name]:
        before, now = (jax.tree.leaves(use(module)) for module in (then(name), importlib.import_module(name)))
        assert len(before) == len(now)
        for a, b in zip(before, now):
            assert_allclose(a, b, atol=1e-4)


def test_the_retired_way_to_feed_images_to_a_network_still_works():
    ppo = importlib.import_module("sebulba_ppo")
    args = ppo.Args(shared_torso=True, norm_obs=False, norm_reward=False)
    network = ppo.make_network(args, utils.Spaces.of(Box(0, 255, IMAGES.shape[1:], np.uint8), Discrete(2)))
    policy = ppo.init_state(args, network, IMAGES, jax.random.key(0)).policy
    _, value = jax.jit(network.apply)(policy.params, ppo.preprocess(IMAGES, None))
    assert_allclose(value, ppo.act(network, policy, IMAGES, 0.0)[:, 0], atol=1e-5)


def test_the_retired_logs_keep_their_first_rows():
    args = importlib.import_module("sebulba_ppo").Args()
    for keep, step in [(0, 1), (1, 2)]:
        logs = utils.Logs(Path(), args, "id", keep)
        logs.write(step, 0.5, {"a": step, "b": 7})
        logs.close()
    assert Path("metrics.csv").read_text().split() == [
        "step,seconds,tag,value",
        "1,0.500,a,1",
        "2,0.500,a,2",
        "2,0.500,b,7",
    ]


def test_a_released_run_that_died_before_its_first_checkpoint_restarts(release):
    shutil.copytree(
        release / "runs/sebulba_ppo", "run", ignore=shutil.ignore_patterns("checkpoints", "events*")
    )
    with pytest.raises(utils.UsageError, match="no checkpoint"):
        call("sebulba_ppo", "--resume run")
    Path("run/metrics.csv").write_text("step,seconds,tag,value\n")
    assert call("sebulba_ppo", "--resume run --total-timesteps 128").steps == 128
    assert list(saved.checkpoint_files(Path("run"))) == [128, 0]


def test_a_flag_that_came_later_cannot_change_a_released_network(release):
    shutil.copytree(release / "runs/r2d2", "run")
    with pytest.raises(utils.UsageError, match="--motion-gain would change.*trained with 0"):
        call("r2d2", "--resume run --motion-gain 2")
    call("r2d2", "--resume run --preset fast --total-timesteps 1025 --eval-episodes 0")
    assert latest("run").meta["args"].items() >= {("motion_gain", 0), ("adam_eps", 1e-3)}
