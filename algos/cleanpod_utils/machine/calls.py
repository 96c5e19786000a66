"""Compiles the calls of a small policy, whose time goes into passing arguments and results."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Tree

SMALL = 100_000  # numbers. Larger parameters take longer to cut out of one array than to pass one by one


def bind(function: Callable[..., Any], network: Hashable, policy: Tree) -> Callable[..., Any]:
    """Returns `functools.partial(function, network, policy)`, compiled."""
    leaves, tree = jax.tree.flatten(policy)
    shapes = tuple(x.shape for x in leaves)
    if sum(x.size for x in leaves) < SMALL and all(x.dtype == np.float32 for x in leaves):
        return functools.partial(compiled(function, network, tree, shapes), as_one(leaves))
    return functools.partial(compiled(function, network, tree, None), leaves)


def bind_and_fetch(act: Callable[..., Any], network: Hashable, policy: Tree, kind: Any) -> Callable[..., Any]:
    """Works as `bind`, but fetches the result in one array, as each fetch costs as much as the maths.

    `act` returns the NamedTuple `kind`. Its fields before `action` have one number for each env, and those
    after it stay on the device. All that is fetched becomes float32, even an index.
    """
    count = kind._fields.index("action")
    packed = bind(in_columns(act, count), network, policy)

    def call(*inputs: Tree) -> Any:
        columns, rest = packed(*inputs)
        columns = np.asarray(columns)
        return kind(*[columns[..., n] for n in range(count)], columns[..., count:], *rest)

    return call


@functools.cache
def in_columns(act: Callable[..., Any], count: int) -> Callable[..., Any]:
    def packed(*inputs: Tree) -> Any:
        acted = act(*inputs)
        return jnp.concatenate([*(x[..., None] for x in acted[:count]), acted[count]], -1), acted[count + 1 :]

    return packed


@jax.jit
def as_one(leaves: list[jax.Array]) -> jax.Array:
    return jnp.concatenate([x.ravel() for x in leaves])


@functools.lru_cache(maxsize=16)
def compiled(function: Callable[..., Any], network: Hashable, tree: Any, shapes: Any) -> Callable[..., Any]:
    """Takes the policy's leaves: as a list, or if their `shapes` are given, as one array."""

    def call(leaves: Any, *inputs: Tree) -> Any:
        if shapes:
            pieces = jnp.split(leaves, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
            leaves = [x.reshape(shape) for x, shape in zip(pieces, shapes)]
        return function(network, tree.unflatten(leaves), *inputs)

    return jax.jit(call)
