"""Gives each flag its type, and refuses one that is out of its range."""

import copy
import dataclasses
import math
import os
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from ..errors import require
from .declared import MOST, PATHS, BaseArgs, spelled


def fits(value: object, kind: Any) -> bool:
    """Returns whether a value may stand for a flag of this type. Any value fits a type of a fork's own."""
    origin = get_origin(kind) or kind
    parts = get_args(kind)
    if origin is Literal:
        return value in parts
    if origin in (UnionType, Union):
        return any(fits(value, part) for part in parts)
    if origin is tuple and parts[1:] == (...,):
        return isinstance(value, tuple) and all(fits(x, parts[0]) for x in value)
    accepted: Any = {float: (int, float), bool: int, int: int, str: str, dict: dict, NoneType: NoneType}
    return isinstance(value, accepted.get(origin, object))


def as_typed(value: Any, kind: Any) -> Any:
    """Converts a value to its flag's type: 1e6 to a count, a list to a tuple, a path to text."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple) and get_origin(kind) is not list:
        return tuple(as_typed(x, int if kind == tuple[int, ...] else Any) for x in value)
    if isinstance(value, float) and value.is_integer() and kind in (int, int | None):
        return int(value)
    if isinstance(value, os.PathLike) and kind in (str, str | None):
        return str(value)
    return copy.deepcopy(value) if dataclasses.is_dataclass(value) else value  # `jit` would miss a change


def require_type(name: str, value: object, kind: Any, where: str) -> None:
    if name == "env_id" and not isinstance(value, str | None):
        wanted = 'text. For a function make_env in the file that you run, that is "__main__:make_env"'
    elif kind in (int, int | None):
        wanted = "a whole number, as 1000, 1_000 or 1e3"
    elif get_origin(kind) is dict:
        wanted = """a JSON object, as '{"name": 1}'"""
    else:
        wanted = f"a value of the type {kind.__name__ if isinstance(kind, type) else kind}"
    require(fits(value, kind), f"{spelled(name)} is {value!r}{where}; give {wanted}.")


def require_range(name: str, value: float, low: float, high: float = math.inf, strict: bool = False) -> None:
    wanted = f"above {low}" if strict else f"at least {low}"
    if high < MOST or value > high:
        wanted += f" and at most {high:.15g}"
    within = low <= value <= high and math.isfinite(value) and not (strict and value == low)
    require(within, f"{spelled(name)} is {value:.15g}; give a finite value {wanted}.")


def ranges_of(kind: Any) -> list[tuple[Any, ...]]:
    """Returns the ranges anywhere in a type, as in `tuple[Count, ...]`. The outermost comes last."""
    return [kind] if type(kind) is tuple else [x for part in get_args(kind) for x in ranges_of(part)]


def checked[Args: BaseArgs](args: Args, where: str = "") -> Args:
    """Returns a copy of `args` in which each flag has its type and is in its range."""
    args = copy.copy(args)
    kinds = get_type_hints(type(args))
    annotated = get_type_hints(type(args), include_extras=True)
    for flag in dataclasses.fields(args):
        value = as_typed(getattr(args, flag.name), kinds[flag.name])
        if value is None and flag.default is None:
            continue
        require_type(flag.name, value, kinds[flag.name], where)
        for bounds in ranges_of(annotated[flag.name])[-1:]:
            for number in value if isinstance(value, tuple) else [value]:
                if number is not None:
                    require_range(flag.name, number, *bounds)
        if isinstance(value, str) and flag.name not in ("evaluate", "episodes_csv"):  # logs must hold it
            hint = f"{spelled(flag.name)} {value!r} is not UTF-8; rename it."
            require(value.encode(errors="replace").decode() == value, hint)
        is_path = flag.name in {*PATHS, "init_from", "opponent_policy", "eval_opponent_policy"}
        setattr(args, flag.name, os.path.expanduser(value) if is_path else value)
    return args
