"""Our settings for a CPU: they give JAX's own results, and leave other programs alone."""

import json
import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from numpy.testing import assert_allclose

from harness import QUICK, module_of, shell


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (4, 3), "strides": (2, 1), "padding": "VALID"},
        {
            "kernel_size": (3, 3),
            "strides": 2,
            "padding": "SAME",
            "kernel_dilation": 2,
            "feature_group_count": 2,
        },
        {"kernel_size": (4, 4), "strides": 2, "padding": "VALID"},
        {"kernel_size": (3, 2), "strides": 2, "padding": "SAME"},
        {"kernel_size": (1, 5), "strides": 3, "padding": [(2, 0), (1, 3)]},
        {"kernel_size": (3,), "padding": [(2, 0)]},
    ],
)
def test_flaxs_layers_have_their_plain_gradients_in_the_fast_layouts(options):
    """Against differences: each loss is linear in the kernel, and in the input."""
    rng, conv, dense = (
        np.random.default_rng(0),
        nn.Conv(4, use_bias=False, **options),
        nn.Dense(3, use_bias=False),
    )
    for layer, shape in [(conv, (2, 7, 6, 2)), (dense, (5, 2)), (dense, (5, 7)), (dense, (2**15, 2))]:
        x = np.float32(rng.normal(size=shape))
        y, params = layer.init_with_output(jax.random.key(0), x)
        weight, (other_params, other_x) = rng.normal(size=y.shape), jax.tree.map(np.cos, (params, x))

        def loss(params, x, layer=layer, weight=weight):
            return (layer.apply(params, x) * weight).sum()

        for_params, for_x = jax.jit(jax.grad(loss, (0, 1)))(params, x)
        assert_allclose(np.vdot(for_x, other_x), loss(params, other_x), 1e-3, 1e-3)
        assert_allclose(
            np.vdot(*jax.tree.leaves((for_params, other_params))), loss(other_params, x), atol=1e-3
        )


def test_every_convolution_of_a_gradient_inside_scan_has_the_fast_layout():
    layer, x = nn.Conv(4, (3, 3), 2), np.ones((2, 9, 9, 2), np.float32)
    gradient = jax.grad(lambda params, x: (layer.apply(params, x) ** 2).sum(), (0, 1))
    program = jax.jit(lambda params, xs: lax.map(lambda x: gradient(params, x), xs))
    text = program.lower(layer.init(jax.random.key(0), x), np.stack([x, x])).as_text("hlo")
    layouts = re.findall(r"dim_labels=([\w>-]+)", text)
    assert layouts == ["b01f_01io->b01f"] * 3
    assert "lhs_dilate" not in text  # or three quarters of a convolution's products would be with zeros


def dense(kernel, x):
    return ((x[:, 0, 0] @ kernel[0, 0]) ** 2).sum()


def strided(kernel, x):
    return (
        lax.conv_general_dilated(x, kernel, (2, 2), "VALID", None, None, ("NHWC", "HWIO", "NHWC")) ** 2
    ).sum()


KERNEL, X = (
    np.random.default_rng(0).normal(size=shape).astype("f") for shape in [(2, 2, 3, 5), (8, 4, 4, 3)]
)


@pytest.mark.parametrize("loss", [dense, strided])
def test_a_gradient_with_its_batch_on_an_explicit_mesh(loss):
    gradient = jax.jit(jax.grad(loss, (0, 1)))
    expected = gradient(KERNEL, X)
    with jax.set_mesh(jax.make_mesh((4,), ("batch",))):
        got = gradient(jax.device_put(KERNEL, P()), jax.device_put(X, P("batch")))
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-4), got, expected)


@pytest.mark.parametrize("loss", [dense, strided])
def test_a_gradient_is_exported_with_a_symbolic_batch(loss):
    gradient = jax.jit(jax.grad(loss, (0, 1)))
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4, 3"), np.float32)
    exported = jax.export.export(gradient)(KERNEL, any_batch)
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, 1e-4, 1e-4), exported.call(KERNEL, X), gradient(KERNEL, X)
    )


def test_a_large_product_of_booleans():
    x = np.random.default_rng(0).random((2**15, 3)) < [0, 1e-4, 0.5]
    product = jax.jit(lambda x, y: lax.dot_general(x, y, (((0,), (0,)), ((), ()))))
    assert (product(x, x[::-1]) == x.T @ x[::-1]).all()


def test_a_transposed_convolution_of_an_empty_batch():
    assert lax.conv_transpose(jnp.zeros((0, 4, 4, 3)), KERNEL, (2, 2), "VALID").shape == (0, 8, 8, 5)


REPORTER = """
import atexit, json, os, runpy, sys
from jax._src import xla_bridge

threads = []  # at each start of XLA
start = xla_bridge._init_backend
xla_bridge._init_backend = lambda name: threads.append(os.getenv("PJRT_NPROC")) or start(name)
atexit.register(lambda: print(json.dumps([threads[-1], "seaborn" in sys.modules])))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.processes
@pytest.mark.parametrize(
    ("script", "flags", "threads"),
    [
        ("anakin_ppo", "", "1"),
        ("anakin_pqn", "--capture-video --eval-max-steps 3", "1"),
        ("anakin_pqn", "--num-seeds 2", None),
        ("anakin_pqn", "--hidden-sizes 512 512", None),
    ],
)
def test_small_work_in_a_jax_env_gets_one_thread_and_starts_without_seaborn(
    script, flags, threads, monkeypatch
):
    monkeypatch.delenv("PJRT_NPROC")
    Path("reporter.py").write_text(REPORTER)
    status, output = shell(Path("reporter.py"), f"{module_of(script).__file__} {QUICK[script]} {flags}")
    assert status == 0, output
    started_with, has_seaborn = json.loads(output.splitlines()[-1])
    assert started_with == threads and (not has_seaborn or "video" in flags)


@pytest.mark.processes
def test_pong_is_still_drawn_with_seaborn():
    flags = "--env-id Pong-misc --obs-layout vector --total-timesteps 128 --capture-video"
    flags += " --eval-max-steps 2 --run-dir run"
    status, output = shell("anakin_pqn", f"{QUICK['anakin_pqn']} {flags}")
    assert status == 0 and list(Path("run").rglob("*.mp4")), output


def test_an_empty_array_passes_through_shard_map():
    """An env's state may hold one, and JAX makes one for some indexing. jaxlib 0.11.2 crashes on either."""

    def step(carry, _):
        x, empty = carry
        return (x.at[:, :3].add(x) + empty.sum(), empty + 1), None

    mesh = jax.sharding.Mesh(jax.devices(), ("envs",))
    sharded = jax.shard_map(
        lambda *carry: lax.scan(step, carry, length=3)[0], mesh=mesh, in_specs=P("envs"), out_specs=P("envs")
    )
    x, empty = jax.jit(sharded)(jnp.ones((4, 3)), jnp.ones((4, 0)))
    assert (x == 8).all() and empty.shape == (4, 0)
