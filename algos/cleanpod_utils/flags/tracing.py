"""Passes flags into compiled code."""

import dataclasses
import functools
from typing import Any, NoReturn, get_type_hints

import jax
import numpy as np

from .declared import EVALUATION, NOT_COMPILED, BaseArgs, HostEnvArgs


def traced[Args: BaseArgs](args: Args) -> Args:
    """Returns `args` for compiled code. Floats and the seed are traced, so a sweep compiles once."""
    view = object.__new__(traced_class(args.__class__))  # type: ignore[arg-type]
    vars(view).update(vars(args))
    return view


@functools.cache
def traced_class(cls: Any) -> Any:
    def refuse(name: str, _: object) -> NoReturn:
        raise AttributeError(f"compiled code cannot read args.{name}; read it outside, and pass it in")

    hidden = NOT_COMPILED | EVALUATION if issubclass(cls, HostEnvArgs) else NOT_COMPILED
    view = type(cls.__name__, (cls,), {x: property(functools.partial(refuse, x)) for x in hidden})
    kinds = get_type_hints(cls)
    names = [flag.name for flag in dataclasses.fields(cls) if flag.name not in hidden]
    numbers: dict[str, Any] = {name: np.float32 for name in names if kinds[name] is float}
    numbers |= {"total_timesteps": np.float32, "seed": np.int32}

    def flatten(args: BaseArgs) -> tuple[list[Any], Any]:
        values = vars(args)
        leaves = [kind(values[k]) if np.isscalar(values[k]) else values[k] for k, kind in numbers.items()]
        return leaves, {name: values[name] for name in names if name not in numbers}

    def unflatten(constants: Any, leaves: Any) -> BaseArgs:
        args: BaseArgs = object.__new__(view)
        vars(args).update(constants, **dict(zip(numbers, leaves)))
        return args

    jax.tree_util.register_pytree_node(view, flatten, unflatten)
    return view
