"""Indexes, joins and names the arrays of a tree, and checks that they are finite."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = Any  # of JAX or NumPy: rollouts pass between the two, and no type covers what both can do
Tree = Any  # arrays in nested tuples and dicts, as `jax.tree` walks them


def named_leaves(tree: Tree) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def where(rows: Array, chosen: Tree, other: Tree, xp: Any = np) -> Tree:
    """Takes these rows of a batch from `chosen`, and the rest from `other`. `xp` may be jax.numpy."""

    def pick(x: Array, y: Array) -> Array:
        taken = rows.reshape(-1, *[1] * (y.ndim - 1))
        return taken & x | ~taken & y if y.dtype == bool else xp.where(taken, x, y)  # ONNX has none for bool

    return jax.tree.map(pick, chosen, other)


def with_rows(tree: Tree, rows: Any, new: Tree) -> Tree:
    """Returns a copy of a batch, in which these rows are those of `new`."""

    def replace(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        x = x.copy()
        x[rows] = y
        return x

    return jax.tree.map(replace, tree, new)


def floats_of(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the arrays that must be finite. A JAX env's own state may hold an infinity on purpose."""
    return {k: x for k, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating) and "env_state" not in k}


def is_finite(tree: Tree) -> Array:
    return jnp.isfinite(jnp.concatenate([x.ravel() for x in floats_of(named_leaves(tree)).values()])).all()


def first_not_finite(arrays: Mapping[str, Array]) -> str | None:
    return next((name for name, x in floats_of(arrays).items() if not np.isfinite(x).all()), None)


def take(tree: Tree, index: object) -> Tree:
    """Indexes each array of a tree."""
    return jax.tree.map(lambda x: x[index], tree)


def merge_axes(tree: Tree) -> Tree:
    """Reshapes each array of a tree from [A, B, ...] to [A * B, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


def stack(rows: Sequence[Tree]) -> Tree:
    """Stacks a list of T trees into one, [T, ...]. What is on a device stays there."""
    return jax.tree.map(lambda *x: jnp.stack(x) if isinstance(x[0], jax.Array) else np.array(x), *rows)
