"""What is there for a GPU, as far as CPU devices can show it."""

import jax
import numpy as np
import pytest
from cleanpod import r2d2
from cleanpod import sebulba_ppo as ppo

import cleanpod_utils as utils
from cleanpod_utils import advice
from harness import QUICK, call, module_of, parsed, settled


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
def test_a_usual_default_gives_way_to_a_preset_but_the_same_value_as_a_flag_does_not(flags, wanted):
    args, _ = utils.start(parsed("r2d2", flags), r2d2.__file__)
    assert utils.fill_defaults(args, "pixels", r2d2.DEFAULTS, r2d2.PRESETS).adam_eps == wanted


@pytest.mark.parametrize("name", QUICK)
def test_the_gpu_preset_is_larger_and_divides_among_four_devices(name):
    script = module_of(name)
    _, env = settled(name, QUICK[name])
    layout = "--learner-device-ids 0 1 2 3"
    layout += " --actor-device-ids 0 --num-actor-threads 2" if name != "anakin_ppo" else ""
    layout += " --sequence-stride 1" if name == "r2d2" else ""
    for kind in script.DEFAULTS["kind"]:
        usual, gpu = (
            utils.fill_defaults(
                parsed(name, f"{layout} --preset {preset}"), kind, script.DEFAULTS, script.PRESETS
            )
            for preset in ("textbook", "gpu")
        )
        assert gpu.num_envs >= max(32, usual.num_envs)
        script.check(gpu, env)


@pytest.mark.parametrize(("preset", "hints"), [("textbook", 1), ("gpu", 0)])
def test_a_run_on_a_gpu_is_told_of_the_preset(preset, hints, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    lines = advice.layout(ppo.Args(preset=preset, actor_device_ids=(0,), learner_device_ids=(0,)))
    assert sum("--preset gpu" in line for line in lines) == hints


def test_images_cross_to_the_devices_once_as_bytes(monkeypatch):
    crossed, learned, put, learn = [], [], jax.device_put, ppo.learn_on_mesh

    def counting_put(tree, place):
        crossed.extend(x for x in jax.tree.leaves(tree) if isinstance(x, np.ndarray) and 52 in x.shape)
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
    assert obs.dtype == np.uint8 and obs.shape == (8, 2, 4, 52, 52)
    assert sum(x.nbytes for x in crossed) == obs.nbytes and {x.shape for x in crossed} == {(1, 4, 52, 52)}
