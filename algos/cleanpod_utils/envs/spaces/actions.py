"""Converts actions of several parts between the env's nested arrays and the network's columns.

A part is plain data. A Dict or Tuple has "children", and a Dict their "keys" too. A leaf has a "shape"
and a "dtype", and for each of its numbers either "sizes" and "start", or "low" and "high".
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from ...errors import UsageError, require

MAX_COMBINATIONS = 1024  # for a script that takes a single Discrete
MAX_LOGITS = 100_000


def unsupported(space: Any, why: str = "is not supported") -> UsageError:
    return UsageError(
        f"the action space {space} {why}; make its parts all discrete or all Boxes of floats, with "
        "gymnasium.wrappers.TransformAction."
    )


def part_of(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"keys": list(space), "children": [part_of(child) for child in space.values()]}
    if isinstance(space, spaces.Tuple):
        return {"children": [part_of(child) for child in space]}
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise unsupported(space)
    part = {"shape": list(space.shape or ()), "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        low, high = space.low.ravel().tolist(), space.high.ravel().tolist()
        if space.low.dtype.kind == "f":
            return part | {"low": low, "high": high}
        return part | {"sizes": [b - a + 1 for a, b in zip(low, high)], "start": low}
    if isinstance(space, spaces.MultiBinary):
        return part | {"sizes": [2] * math.prod(space.shape), "start": [0] * math.prod(space.shape)}
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return part | {"sizes": np.ravel(sizes).tolist(), "start": np.ravel(space.start).tolist()}


def leaves(part: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "children" not in part:
        yield part
    for child in part.get("children", ()):
        yield from leaves(child)


def is_joint_mask(mask: Any, sizes: list[int], strict: bool) -> bool:
    """Returns whether a mask has a flag for each combination of choices, and not one for each option."""
    if mask is None or len(sizes) == 1:
        return False
    is_split = isinstance(mask, dict) or isinstance(mask, tuple | list) and is_nested(mask[0], None)
    if is_split:
        return False
    shape = np.shape(mask)
    of_combinations = math.prod(shape) == math.prod(sizes)
    of_options = shape in ((sum(sizes),), (len(sizes), max(sizes)))
    require(
        not (strict and of_combinations and of_options),
        f"an action mask of the shape {shape} has two readings for choices of {sizes}: a flag for each "
        "option, or for each combination. Give a tuple with an array for each choice, or make the action "
        "one Discrete.",
    )
    return of_combinations and math.prod(sizes) != sum(sizes)


def describe(space: Any, factored: bool, mask: Any, strict: bool) -> dict[str, Any]:
    """Returns `Spaces.action`. Discrete parts become one "joint" choice, unless they are to be `factored`."""
    if isinstance(space, spaces.Discrete):
        return {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        return {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.low.dtype.name}
    parts = list(leaves(tree := part_of(space)))
    if parts and all("low" in part for part in parts):
        bounds = {side: [x for part in parts for x in part[side]] for side in ("low", "high")}
        return {"tree": tree, "dtype": "float64", **bounds}
    if not parts or not all("sizes" in part for part in parts):
        raise unsupported(space)
    sizes = [size for part in parts for size in part["sizes"]]
    joint = is_joint_mask(mask, sizes, strict) or not factored
    count = math.prod(sizes) if joint else len(sizes) * max(sizes)
    most = MAX_LOGITS if factored else MAX_COMBINATIONS
    hint = "narrow it" if factored else "use sebulba_ppo.py, or narrow it"
    require(
        count <= most,
        f"the action space {space} has {count:,} choices, and this script takes {most:,}; {hint} with "
        "gymnasium.wrappers.TransformAction.",
    )
    flags = {} if mask is None else {"flags": sum(map(np.size, jax.tree.leaves(mask)))}  # in the env's mask
    return {"tree": tree, "sizes": sizes, "joint": joint, "n": count} | flags


def assemble(part: dict[str, Any], columns: Any, xp: Any) -> Any:
    """Turns columns [B, K] of indices or floats into the env's actions, with the batch first in each leaf."""
    if "children" not in part:
        columns = columns + np.array(part["start"]) if "start" in part else columns
        return columns.reshape(-1, *part["shape"]).astype(part["dtype"] if xp is np else columns.dtype)
    ends = np.cumsum([sum(math.prod(leaf["shape"]) for leaf in leaves(child)) for child in part["children"]])
    pieces = [assemble(child, x, xp) for child, x in zip(part["children"], xp.split(columns, ends[:-1], 1))]
    return dict(zip(part["keys"], pieces)) if "keys" in part else tuple(pieces)


def by_row(actions: Any, count: int) -> list[Any]:
    """Splits a batch of the env's actions into one for each env. That of a Discrete is a Python int."""
    if isinstance(actions, dict):
        return [dict(zip(actions, row)) for row in by_row(tuple(actions.values()), count)]
    if isinstance(actions, tuple):
        return list(zip(*(by_row(part, count) for part in actions)))
    if actions.ndim > 1:
        return list(actions)
    return actions.tolist() if actions.dtype == np.int64 else [actions[row, ...] for row in range(count)]


def require_flags(mask: Any) -> None:
    odd = np.asarray(mask)[(mask != 0) & (mask != 1)]
    require(
        not odd.size,
        f"the action mask has values such as {odd.ravel()[:1]}, so it is unclear what is legal; give 1 or "
        "True for a legal action, and else 0 or False. Of a mask that is added to logits, give mask == 0.",
    )


def is_nested(item: Any, batch: int | None) -> bool:
    """Returns whether the first item of a mask is a part's own mask, and not a flag or one env's row."""
    return isinstance(item, tuple | dict) or np.ndim(item) > (batch is not None)


def flat_mask(mask: Any, part: dict[str, Any], batch: int | None, xp: Any = np) -> Any:
    """Returns a mask as [batch or 1, flags], from one array or from one for each part of the action."""
    if isinstance(mask, dict):
        pairs: Any = zip((mask[key] for key in part["keys"]), part["children"])
    elif isinstance(mask, tuple | list) and is_nested(mask[0], batch):
        pairs = zip(mask, part.get("children") or [part] * len(mask))
    else:
        flags = xp.asarray(mask).reshape(batch or 1, -1)
        if xp is np and flags.dtype != bool:
            require_flags(flags)
        return flags != 0
    return xp.concatenate([flat_mask(piece, child, batch, xp) for piece, child in pairs], axis=1)


def within(sizes: Any) -> np.ndarray:
    """Returns which logits [K, A] are real. The network has as many for each choice as the widest needs."""
    return np.arange(max(sizes)) < np.array(sizes)[:, None]


def summary(action: dict[str, Any]) -> str:
    if "n" not in action:
        return (
            f"{np.size(action['low'])} number(s) from {np.min(action['low']):g} to {np.max(action['high']):g}"
        )
    if action.get("joint", True):
        return f"one of {action['n']} actions"
    return f"{len(action['sizes'])} choices among up to {max(action['sizes'])}"
