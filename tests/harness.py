"""Runs the scripts, in this process or as a user would, and reads what they wrote."""

import contextlib
import csv
import importlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cleanpod_utils as utils
from cleanpod_utils.envs.spaces.single import RawSpaces
from cleanpod_utils.run import checkpoints

ROOT = Path(__file__).parent.parent
CYCLE = 128
SHORT = "--env-id CartPole-v1 --num-envs 4 --num-steps 32 --total-timesteps 1024 --eval-episodes 2"
REPLAY = "--learning-starts 128 --buffer-size 2000 --batch-size 8 --updates-per-step 0.015625 --anneal-lr"
QUICK = {  # a run of 8 cycles
    "sebulba_ppo": SHORT,
    "sebulba_ppo_rnn": f"{SHORT} --num-minibatches 2",
    "anakin_ppo": f"{SHORT} --chunk-cycles 1",
    "anakin_ippo": f"{SHORT} --chunk-cycles 1 --num-minibatches 2 --recurrent-size 8",
    "anakin_pqn": f"{SHORT} --chunk-cycles 1",
    "sac": f"{SHORT} {REPLAY} --hidden-sizes 64 64",
    "r2d2": f"{SHORT} {REPLAY}",
    "sebulba_ippo": SHORT.replace("CartPole-v1", "toy_teams:TwoPoles-v0"),
}
IN_JAX = [script for script in QUICK if "anakin" in script]
ON_DEVICES = [script for script in QUICK if script != "anakin_pqn"]
BRIEFLY = {  # enough to learn a toy
    "sebulba_ppo": "--num-steps 32 --learning-rate 3e-3 --total-timesteps 4096",
    "sac": "--learning-starts 256 --hidden-sizes 64 64 --batch-size 32 --learning-rate 3e-3 "
    "--total-timesteps 3072",
    "r2d2": "--learning-starts 256 --epsilon-decay-steps 1000 --recurrent-size 16 --batch-size 8 "
    "--total-timesteps 4096",
}
SMALL_SAC = "--hidden-sizes 32 32 --batch-size 64 --learning-starts 200 --learning-rate 3e-3 --q-lr 3e-3"
ENDLESS = "--total-timesteps 1e9"
SAME_DEVICES = {"JAX_NUM_CPU_DEVICES": "4"}  # so that a launch finds what the tests have compiled


def module_of(script):
    """One of ours, or a fork on the path."""
    return importlib.import_module(f"cleanpod.{script}" if script in QUICK else script)


def parsed(script, flags):
    module = module_of(script)
    tables = getattr(module, "DEFAULTS", {}), getattr(module, "PRESETS", {})
    return utils.parse_flags(module.Args, shlex.split(flags), *tables)


def call(script, flags):
    """`main` in this process, on a command line."""
    return module_of(script).main(parsed(script, flags))


def settled(script, flags=""):
    """The flags with their defaults, and the env, as `main` has them."""
    module, args = module_of(script), parsed(script, flags)
    if script == "anakin_ippo":
        args, env = utils.find_jax_team(args, None, args.centralized_critic)
    elif script in IN_JAX:
        args, env = utils.find_jax_env(args, None, factored="ppo" in script)
    elif script == "sebulba_ippo":
        args, env = utils.find_team(args, None, args.centralized_critic)
    else:
        args, env = utils.find_env(args, None, module.ATARI, factored="ppo" in script)
    return module.with_defaults(args, env), env


def rollouts(script, flags, count=1):
    """Returns the flags, the network, its first state, and one actor's (rollout, episodes) under that."""
    module = module_of(script)
    args, env = settled(
        script,
        f"{flags} --actor-device-ids 0 --learner-device-ids 0 --num-actor-threads 1 --no-worker-processes",
    )
    state = first_state(script, args, env.spaces)
    with module.start_actors(args, env, 0) as (actor,):
        collected = [actor.submit(actor.collect, state.policy).result(60) for _ in range(count)]
    return args, module.build_network(args, env.spaces), state, collected


def first_state(script, args, spaces):
    return module_of(script).init_state(utils.traced(args), spaces, jax.random.PRNGKey(args.seed))


def on_one_learner(f, *inputs):
    """Calls `f` as the only learner device would."""
    outputs = jax.jit(jax.vmap(lambda _: f(*inputs), axis_name="learner"))(np.zeros(1))
    return jax.tree.map(lambda x: x[0], outputs)


def spaces_of(observation, action, *mask, **options):
    return utils.Spaces.of(RawSpaces(observation, action, *mask), **options)


@contextlib.contextmanager
def launch(script, flags, **options):
    """The script as a process of its own, which does not outlive the block."""
    env = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    env |= {"PYTHONPATH": str(ROOT / "tests"), **options.pop("env", {})}
    path = script if isinstance(script, Path) else ROOT / "algos" / f"{script}.py"
    if script == "cleanpod":
        path = Path(sys.executable).with_name("cleanpod")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    with subprocess.Popen([sys.executable, path, *shlex.split(flags)], env=env, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def shell(script, flags, **options):
    """(exit status, output) of the script as a process of its own."""
    with launch(script, flags, **options) as process:
        output = process.communicate(timeout=300)[0]
        return process.returncode, output


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def series(folder, tag):
    """[(step, value)] of one tag in `metrics.csv`."""
    with contextlib.suppress(FileNotFoundError), Path(folder, "metrics.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["tag"] == tag and row["value"]]
        return [(int(row["step"]), float(row["value"])) for row in rows]
    return []


def steps_of(folder, tag="charts/SPS"):
    return [step for step, _ in series(folder, tag)]


def latest(folder):
    return checkpoints.first_intact(checkpoints.checkpoint_files(Path(folder)).values())


def assert_same_state(a, b, tolerance=0.0):
    a, b = latest(a).arrays, latest(b).arrays
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_allclose(a[name], b[name], rtol=tolerance, atol=tolerance, err_msg=name)


def assert_one_curve(folder):
    """Every cycle up to the checkpoint is there once, in `metrics.csv` and in TensorBoard."""
    expected = list(range(CYCLE, latest(folder).meta["step"] + 1, CYCLE))
    assert steps_of(folder) == expected
    events = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("charts/SPS")] == expected
    assert len(set(steps_of(folder, "eval/return"))) == len(steps_of(folder, "eval/return"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def examples(page, language):
    """The blocks of code on a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def env(name, **options):
    return f"--env-id {name} --env-kwargs '{json.dumps(options)}'"


def paying(script, pay):
    """The flags of an env for this script whose every episode scores 7 x `pay`, and that fails for None."""
    names = dict.fromkeys(IN_JAX, "toy_jax_envs:Wage") | {"sebulba_ippo": "toy_teams:Wages"}
    return env(names.get(script, "toy_wrapped:Wage"), pay=pay)
