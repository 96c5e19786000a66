"""Hands operations to XLA in the forms that a CPU computes fastest, or that do not crash it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.interpreters.mlir import _lowerings, _platform_specific_lowerings
from jax._src.shard_map import shard_map_p
from jax.interpreters import mlir
from jax.interpreters.ad import zeros_like_aval

from . import onednn

JAX_RULES = _lowerings | _platform_specific_lowerings["cpu"]  # how JAX itself hands operations to XLA
FAST = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))  # NHWC, HWIO, NHWC
IMAGES_AT_A_TIME = 64


def register() -> None:
    mlir.register_lowering(lax.dot_general_p, lower_product, "cpu")
    mlir.register_lowering(lax.conv_general_dilated_p, lower_convolution, "cpu")
    mlir.register_lowering(lax.reduce_sum_p, lower_sum, "cpu")
    mlir.register_lowering(shard_map_p, lower_shard_map)


def is_plain(context: Any) -> bool:
    """Returns whether an operation is like those of our networks. Others keep JAX's own rules."""
    return all(
        x.dtype in (jnp.float32, jnp.bfloat16)
        and all(isinstance(size, int) and size > 0 for size in x.shape)
        and not x.sharding.mesh.explicit_axes
        for x in (*context.avals_in, *context.avals_out)
    )


def move_axes(x: jax.Array, source: Any, target: Any) -> jax.Array:
    return x.transpose(np.take(source, np.argsort(target)))


def lower_convolution(context: Any, *inputs: Any, **options: Any) -> Any:
    """Makes any `nn.Conv` fast on a CPU. Inside `scan`, its gradient's own layouts take 100 times as long."""
    own = options["dimension_numbers"]
    if len(own.lhs_spec) != 4 or not is_plain(context):
        return JAX_RULES[lax.conv_general_dilated_p].rule(context, *inputs, **options)
    if own == FAST and context.avals_out[0].dtype == jnp.bfloat16:
        onednn.request(context)
    if own == FAST:
        return lower_spread_input(context, *inputs, **options)
    groups = options["feature_group_count"], options["batch_group_count"]
    if (
        own.lhs_spec == (3, 0, 1, 2)
        and max(*options["window_strides"], *options["lhs_dilation"], *groups) == 1
    ):
        return lower_kernel_gradient(context, *inputs, **options)

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        x = move_axes(x, own.lhs_spec, FAST.lhs_spec)
        kernel = move_axes(kernel, own.rhs_spec, FAST.rhs_spec)
        y = lax.conv_general_dilated_p.bind(x, kernel, **options | {"dimension_numbers": FAST})
        return move_axes(y, FAST.out_spec, own.out_spec)

    return mlir.lower_fun(convolve, multiple_results=False)(context, *inputs)


def lower_kernel_gradient(context: Any, *inputs: Any, **options: Any) -> Any:
    """Lowers a kernel's gradient, a convolution that sums over the batch, which must therefore come last.

    This transposes a few images at a time, so that they stay in the cache. Their channels stay within
    their rows, which gives the convolution rows that are long enough to be fast.
    """
    onednn.request(context)
    own = options["dimension_numbers"]
    count, height, width, channels = context.avals_in[0].shape
    (top, bottom), (left, right) = options["padding"]
    down, across = options["rhs_dilation"]
    wide = options | {
        "dimension_numbers": FAST,
        "padding": ((top, bottom), (left * channels, right * channels)),
        "rhs_dilation": (down, across * channels),
    }

    def in_parts(x: jax.Array) -> jax.Array:
        parts = math.ceil(count / IMAGES_AT_A_TIME)
        x = jnp.pad(x, [(0, -count % parts), (0, 0), (0, 0), (0, 0)])
        return x.reshape(parts, -1, *x.shape[1:])

    def of_part(part: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, errors = part
        x = x.reshape(len(x), -1).T.reshape(1, height, width * channels, -1)
        return lax.conv_general_dilated_p.bind(x, errors.transpose(1, 2, 0, 3), **wide)[0]

    def convolve(x: jax.Array, errors: jax.Array) -> jax.Array:
        errors = move_axes(errors, own.rhs_spec, (3, 0, 1, 2))
        y = lax.map(of_part, (in_parts(x), in_parts(errors))).sum(0)
        return move_axes(y.reshape(len(y), -1, channels, y.shape[-1]), (2, 3, 0, 1), own.out_spec)

    return mlir.lower_fun(convolve, multiple_results=False)(context, *inputs)


def lower_spread_input(context: Any, *inputs: Any, **options: Any) -> Any:
    """Lowers a strided layer's gradient, and skips the zeros that its input has between the pixels.

    Each position within a stride becomes a channel of a smaller convolution.
    """
    stride, other = options["lhs_dilation"]
    rest = (*options["window_strides"], *options["rhs_dilation"])
    groups = options["feature_group_count"], options["batch_group_count"]
    if stride == 1 or stride != other or max(*rest, *groups) > 1:
        return JAX_RULES[lax.conv_general_dilated_p].rule(context, *inputs, **options)

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        *sizes, channels, features = kernel.shape
        lacking = [-size % stride for size in sizes]
        kernel = jnp.pad(kernel, [(lacking[0], 0), (lacking[1], 0), (0, 0), (0, 0)])
        height, width = kernel.shape[0] // stride, kernel.shape[1] // stride
        kernel = kernel.reshape(height, stride, width, stride, channels, features)[:, ::-1, :, ::-1]
        kernel = kernel.transpose(0, 2, 4, 1, 3, 5).reshape(height, width, channels, -1)
        whole = {"lhs_dilation": (1, 1), "padding": ((height - 1, height - 1), (width - 1, width - 1))}
        y = lax.conv_general_dilated_p.bind(x, kernel, **options | whole)

        count, height, width, _ = y.shape
        y = y.reshape(count, height, width, stride, -1).swapaxes(2, 3)
        y = y.reshape(count, height * stride, width * stride, features)
        edges = [
            (low + 1 - size, high + 1 - size - more, 0)
            for (low, high), size, more in zip(options["padding"], sizes, lacking)
        ]
        return lax.pad(y, np.zeros((), y.dtype), [(0, 0, 0), *edges, (0, 0, 0)])

    return mlir.lower_fun(convolve, multiple_results=False)(context, *inputs)


def lower_product(context: Any, *inputs: Any, **options: Any) -> Any:
    """Lowers x.T @ y, which has no fast kernel, by transposing the narrower one in memory."""
    last = context.avals_in[0].ndim - 1
    summed = (last - 1,)
    batch = tuple(range(last - 1))
    is_transposed = options["dimension_numbers"] == ((summed, summed), (batch, batch))
    is_float32 = context.avals_in[0].dtype == jnp.float32  # oneDNN transposes bfloat16 by itself
    if not (is_transposed and is_float32 and context.avals_in[1].ndim == last + 1 and is_plain(context)):
        return JAX_RULES[lax.dot_general_p].rule(context, *inputs, **options)

    def in_memory(x: jax.Array) -> jax.Array:  # or XLA would fold the transposes back into the product
        return lax.optimization_barrier(x.ravel()).reshape(x.shape)

    def transposed(x: jax.Array) -> jax.Array:
        if x.size < 2**16:
            return in_memory(x.mT)
        # A large transpose is slow if it is fused with the work before it. No fusion enters a branch.
        return lax.cond(lax.optimization_barrier(True), lambda: x.mT, lambda: 0 * x.mT)

    def transposed_times(x: jax.Array, y: jax.Array) -> jax.Array:
        axes = ((last,), summed), (batch, batch)
        return lax.dot_general_p.bind(transposed(x), y, **options | {"dimension_numbers": axes})

    def multiply(x: jax.Array, y: jax.Array) -> jax.Array:
        return in_memory(transposed_times(x, y)) if x.shape[-1] < y.shape[-1] else transposed_times(y, x).mT

    return mlir.lower_fun(multiply, multiple_results=False)(context, *inputs)


def lower_sum(context: Any, x: Any, **options: Any) -> Any:
    """Lowers a sum of bfloat16, as in a bias's gradient, in float32, for which there is a fast kernel."""
    if context.avals_in[0].dtype != jnp.bfloat16 or not is_plain(context):
        return JAX_RULES[lax.reduce_sum_p].rule(context, x, **options)

    def add_up(x: jax.Array) -> jax.Array:
        return lax.reduce_sum_p.bind(x.astype(jnp.float32), **options).astype(jnp.bfloat16)

    return mlir.lower_fun(add_up, multiple_results=False)(context, x)


def lower_shard_map(context: Any, *inputs: Any, **options: Any) -> Any:
    """Makes empty inputs inside the mapped function. On several devices, jaxlib 0.11.2 crashes on them."""
    jaxpr = options["jaxpr"]
    specs = {n: spec for n, spec in enumerate(options["in_specs"]) if context.avals_in[n].size}
    if len(specs) == len(inputs):
        return JAX_RULES[shard_map_p].rule(context, *inputs, **options)

    def on_device(given: dict[int, jax.Array]) -> tuple[jax.Array, ...]:
        whole = [given[n] if n in given else zeros_like_aval(x.aval) for n, x in enumerate(jaxpr.invars)]
        return tuple(jax.core.eval_jaxpr(jaxpr, [], *whole))

    layout = {name: options[name] for name in ("mesh", "out_specs", "check_vma")}
    mapped = jax.shard_map(on_device, in_specs=(specs,), **layout)
    return mlir.lower_fun(lambda *inputs: mapped({n: inputs[n] for n in specs}))(context, *inputs)
