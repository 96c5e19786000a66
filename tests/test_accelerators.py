"""What is there for a GPU, as far as CPU devices can show it."""

import json
import os
import threading

import jax
import numpy as np
import pytest
from cleanpod import r2d2
from cleanpod import sebulba_ppo as ppo

import cleanpod_utils as utils
from cleanpod_utils.machine import cpu
from cleanpod_utils.run import diagnostics
from harness import (
    IN_JAX,
    ON_DEVICES,
    QUICK,
    ROOT,
    assert_same_state,
    call,
    latest,
    module_of,
    parsed,
    settled,
    shell,
)


@pytest.mark.processes
@pytest.mark.parametrize("script", QUICK)
def test_beside_a_gpu_it_learns_with_all_its_threads_and_the_cpu_plays_every_agent(script, monkeypatch):
    flags = f"{QUICK[script]} --total-timesteps 256"
    if script == "sebulba_ippo":
        call(script, f"{flags} --run-dir other")
        flags += " --opponents 1 --opponent-policy other"
    for name in ("JAX_PLATFORMS", "PJRT_NPROC"):
        monkeypatch.delenv(name)
    status, output = shell(ROOT / "tests/stand_in_gpu.py", f"{module_of(script).__file__} {flags}")
    assert status == 0, output
    report = json.loads(output.splitlines()[-1])
    assert report["threads"] is None
    if script in IN_JAX:
        assert "run_chunk" in report["gpu"] and not report["cpu"]
    else:
        acting = {"call", "choose"}
        assert "learn_on_mesh" in report["gpu"] and acting <= set(report["cpu"]) - set(report["gpu"])


def test_a_preset_wins_over_the_table_and_a_flag_over_both():
    table = {"kind": ("pixels", "discrete"), "num_envs": (1, 2), "num_steps": (5, 6), "update_epochs": (8, 9)}
    presets = {"gpu": {"num_envs": 3, "num_steps": 7}, "gpu pixels": {"num_envs": 4}}

    def filled(kind, **flags):
        args = utils.fill_defaults(ppo.Args(**flags), kind, table, presets)
        return args.num_envs, args.num_steps, args.update_epochs

    assert filled("pixels") == (1, 5, 8) and filled("pixels", preset="gpu") == (4, 7, 8)
    assert filled("discrete", preset="gpu", num_steps=10) == (3, 10, 9)


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [("", 1e-3), ("--preset fast", 1e-6), ("--preset fast --adam-eps 0.001", 1e-3), ("--adam-eps 1", 1)],
)
def test_a_plain_default_gives_way_to_a_preset_but_the_same_value_as_a_flag_does_not(flags, wanted):
    args, _ = utils.start(parsed("r2d2", flags), r2d2.__file__)
    assert utils.fill_defaults(args, "pixels", r2d2.DEFAULTS, r2d2.PRESETS).adam_eps == wanted


@pytest.mark.parametrize("name", ON_DEVICES)
def test_the_gpu_preset_is_larger_and_divides_among_four_devices(name):
    script = module_of(name)
    _, env = settled(name, QUICK[name])
    layout = "--learner-device-ids 0 1 2 3"
    layout += " --actor-device-ids 0 --num-actor-threads 2" if name not in IN_JAX else ""
    layout += " --sequence-stride 1" if name == "r2d2" else ""
    for kind in script.DEFAULTS["kind"]:
        usual, gpu = (
            utils.fill_defaults(
                parsed(name, f"{layout} --preset {preset}"), kind, script.DEFAULTS, script.PRESETS
            )
            for preset in ("default", "gpu")
        )
        assert gpu.num_envs >= max(32, usual.num_envs)
        script.check(gpu, env)


@pytest.mark.parametrize(("preset", "hints"), [("default", 1), ("gpu", 0)])
def test_a_run_on_a_gpu_is_told_of_the_preset(preset, hints, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    lines = diagnostics.layout(ppo.Args(preset=preset, actor_device_ids=(0,), learner_device_ids=(0,)))
    assert sum("--preset gpu" in line for line in lines) == hints


def test_images_cross_to_the_devices_once_as_bytes(monkeypatch):
    crossed, learned, put, learn = [], [], jax.device_put, ppo.learn_on_mesh

    def counting_put(tree, place):
        crossed.extend(x for x in jax.tree.leaves(tree) if isinstance(x, np.ndarray) and 84 in x.shape)
        return put(tree, place)

    def guarded_learn(mesh, args, network, state, rollout, *rest):
        args, rest = put((args, rest), jax.NamedSharding(mesh, jax.P()))
        with jax.transfer_guard("disallow"):
            learned.append(rollout.obs.image)
            return learn(mesh, args, network, state, rollout, *rest)

    monkeypatch.setattr(jax, "device_put", counting_put)
    monkeypatch.setattr(ppo, "learn_on_mesh", guarded_learn)
    layout = "--actor-device-ids 0 1 --learner-device-ids 2 3 --eval-episodes 0"
    call("sebulba_ppo", f"--preset fast --num-envs 2 --num-steps 8 --total-timesteps 16 {layout}")
    (obs,) = learned
    assert obs.dtype == np.uint8 and obs.shape == (8, 2, 4, 84, 84)
    assert sum(x.nbytes for x in crossed) == obs.nbytes and {x.shape for x in crossed} == {(1, 4, 84, 84)}


@pytest.mark.parametrize(
    ("flags", "has_image", "acting"), [("", False, 3), ("", True, 0), ("--actor-device-ids 1", False, 1)]
)
def test_vectors_are_acted_on_by_the_cpu_and_images_by_an_accelerator(flags, has_image, acting, monkeypatch):
    """Devices 0 and 1 stand for GPUs, and device 3 for the CPU."""
    args, env = settled("sebulba_ppo", f"{QUICK['sebulba_ppo']} {flags}")
    devices = jax.devices()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_device_count", lambda: 2)
    monkeypatch.setattr(
        jax, "local_devices", lambda backend: devices[3:] if backend == "cpu" else devices[:2]
    )
    args = ppo.split_devices(args, 4, has_image)
    with ppo.start_actors(args, env, 0) as (actor,):
        assert actor.device == devices[acting] and args.learner_device_ids == (0, 1)


@pytest.mark.parametrize(
    ("given", "preallocates"),
    [({}, "false"), ({"PREALLOCATE": "true"}, "true"), ({"MEM_FRACTION": "0.4"}, None)],
)
def test_a_gpu_is_allocated_on_demand_unless_the_user_has_chosen(given, preallocates, monkeypatch):
    monkeypatch.setattr(os, "environ", {f"XLA_PYTHON_CLIENT_{name}": x for name, x in given.items()})
    cpu.allocate_on_demand()
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == preallocates


@pytest.mark.parametrize("name", ["sac", "r2d2"])
def test_with_a_policy_lag_sampling_overlaps_learning_and_a_run_repeats(name, monkeypatch):
    script, flags = module_of(name), f"{QUICK[name]} --policy-lag 1"
    call(name, f"{flags} --run-dir free")
    meeting, sample, learn = threading.Barrier(2, timeout=20), script.Replay.sample, script.learn_on_mesh

    def sample_beside_the_learner(*inputs):
        if threading.current_thread() is not threading.main_thread():
            meeting.wait()
        return sample(*inputs)

    def learn_beside_the_sampler(*inputs):
        meeting.wait()
        return learn(*inputs)

    monkeypatch.setattr(script.Replay, "sample", sample_beside_the_learner)
    monkeypatch.setattr(script, "learn_on_mesh", learn_beside_the_sampler)
    call(name, f"{flags} --run-dir held")
    assert_same_state("free", "held")


def test_r2d2_fetches_its_memory_only_where_a_sequence_starts(monkeypatch):
    fetched, fetch = [], r2d2.fetch

    def counting_fetch(memory, times, envs):
        assert isinstance(memory, jax.Array)
        fetched.append(len(times))
        return fetch(memory, times, envs)

    monkeypatch.setattr(r2d2, "fetch", counting_fetch)
    call("r2d2", QUICK["r2d2"])
    assert len(fetched) == 8 and sum(fetched) == pytest.approx(1024 / 10, abs=4)  # the stride is 10


ONE_CYCLE = "--total-timesteps 128 --eval-episodes 0"
PENDULUM = "--env-id Pendulum-v1 --hidden-sizes 8 --learning-starts 64 --policy-frequency 2"


@pytest.mark.parametrize(
    ("script", "flags", "tolerance"),
    [
        *((script, "", 1e-4) for script in ("sebulba_ppo", "sebulba_ippo", "anakin_ppo", "r2d2")),
        ("sebulba_ppo_rnn", "--num-envs 8 --num-steps 16", 1e-4),
        ("anakin_ippo", "--env-id toy_plain_teams:Relay --num-envs 16 --num-steps 8", 1e-4),
        ("sac", f"{PENDULUM} --preset fast --layer-norm", 1e-4),
        ("sac", f"{PENDULUM} --preset strong", 5e-3),  # batch norm magnifies rounding
    ],
)
@pytest.mark.slow
def test_layouts_agree_to_rounding(script, flags, tolerance):
    flags = f"{QUICK[script]} {ONE_CYCLE} {flags}"
    actors = "" if script in IN_JAX else "--actor-device-ids 0 1 --num-actor-threads 2"
    call(script, f"{flags} --run-dir one")
    call(script, f"{flags} {actors} --learner-device-ids 0 1 2 3 --run-dir four")
    assert_same_state("one", "four", tolerance)
    assert all(np.all(x > 0) for name, x in latest("four").arrays.items() if name.endswith("/count"))
