"""The types and ranges that flags may have, and the flags that compiled code may not read."""

import copy
import dataclasses
import functools
import math
import os
import sys
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from . import utils

# Lowest, highest, and whether the lowest is excluded. `Annotated[int, (0, 4)]` on a flag replaces its row.
RANGES: dict[str, tuple[Any, ...]] = {
    "total_timesteps num_envs num_steps num_minibatches num_seeds hidden_sizes recurrent_size": (1,),
    "buffer_size batch_size n_step target_network_frequency policy_frequency chunk_cycles": (1,),
    "sequence_length sequence_stride epsilon_power num_actor_threads": (1,),
    "eval_envs eval_max_steps patience": (1,),
    "frame_stack": (1, 1000),
    "ent_coef vf_coef learning_starts target_entropy_scale burn_in epsilon_decay_steps": (0,),
    "eval_every checkpoint_every motion_gain": (0,),
    "learning_rate q_lr clip_coef max_grad_norm updates_per_step alpha adam_eps": (0, math.inf, True),
    "target_kl": (0, math.inf, True),
    "gamma gae_lambda policy_lag priority_exponent importance_exponent epsilon eval_epsilon": (0, 1),
    "tau": (0, 1, True),
    "seed": (0, 2**31 - 1),
    "update_epochs": (1, 10_000),
    "eval_episodes": (0, 100_000),
}
FOLDERS = ("run_dir", "resume", "evaluate", "episodes_csv")
# These differ from run to run of a sweep. Compiled code that could read them would be compiled for each.
HIDDEN = {*utils.RunArgs.__annotations__, "env_kwargs", "eval_env_kwargs"}
HIDDEN -= {"eval_episodes", "eval_envs", "eval_max_steps", "deterministic"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_range(args: Any, names: str, low: float, high: float = math.inf, strict: bool = False) -> None:
    """Each flag in `names`, unless None, is finite and in [low, high], or (low, high] if `strict`."""
    wanted = f"{'above' if strict else 'at least'} {low}" + (
        f" and at most {high}" if high < math.inf else ""
    )
    for name in names.split():
        for value in np.ravel(getattr(args, name)).tolist():
            if value is not None:
                within = math.isfinite(value) and low <= value <= high and not (strict and value == low)
                utils.require(within, f"{flag(name)} is {value}; give a finite value {wanted}.")


def fits(value: Any, kind: Any) -> bool:
    """Whether a value may stand for a flag of this type. Any value fits a type of a fork's own."""
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if origin is Literal:
        return value in parts
    if origin in (UnionType, Union):
        return any(fits(value, part) for part in parts)
    if origin is tuple and parts[1:] == (...,):
        return isinstance(value, tuple) and all(fits(x, parts[0]) for x in value)
    accepted: Any = {float: (int, float), bool: int, int: int, str: str, dict: dict, NoneType: NoneType}
    return isinstance(value, accepted.get(origin, object))


def as_typed(value: Any, kind: Any) -> Any:
    """A value from Python or JSON as its flag has it: 1e6 as a count, a list as a tuple, a path as text."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if get_origin(kind) is not list and isinstance(value, list | tuple):
        return tuple(as_typed(x, int if kind == tuple[int, ...] else Any) for x in value)
    if kind in (int, int | None) and isinstance(value, float) and value.is_integer():
        return int(value)
    return str(value) if kind in (str, str | None) and isinstance(value, os.PathLike) else value


def require_type(name: str, value: Any, kind: Any, where: str = "") -> None:
    examples: Any = {
        int: "a whole number, as 1000, 1_000 or 1e3",
        dict: """a JSON object, as '{"name": 1}'""",
    }
    wanted = examples.get(int if kind == int | None else get_origin(kind) or kind)
    wanted = wanted or f"a value of the type {kind.__name__ if isinstance(kind, type) else kind}"
    utils.require(fits(value, kind), f"{flag(name)} is {value!r}{where}; give {wanted}.")


def checked(args: Any, ranges: dict[str, Any] = RANGES) -> Any:
    """A copy of `args` in which each flag has its type and is in its range."""
    args, kinds = copy.copy(args), get_type_hints(type(args))
    ranges = {name: bounds for names, bounds in ranges.items() for name in names.split()}
    for field in dataclasses.fields(args):
        name, value = field.name, as_typed(getattr(args, field.name), kinds[field.name])
        if dataclasses.is_dataclass(value):
            value = copy.deepcopy(value)  # `jit` would not notice if the caller changed it later
        if value is not None or field.default is not None:
            require_type(name, value, kinds[name])
        setattr(args, name, os.path.expanduser(value) if name in FOLDERS and value else value)
        own = [mark for mark in getattr(field.type, "__metadata__", ()) if type(mark) is tuple]
        if bounds := own[0] if own else ranges.get(name):
            require_range(args, name, *bounds)
    return args


def require_sensible(args: Any) -> None:
    """Of flags that are each right, but not together."""
    relies = args.target_return is not None or args.patience or args.capture_video
    cure = "--target-return, --patience and --capture-video rely on evaluation; raise --eval-episodes."
    utils.require(args.eval_episodes or not relies, cure)
    alone = getattr(args, "eval_seed", None) is not None and not args.evaluate
    utils.require(not alone, "--eval-seed needs a run; add --evaluate DIR.")
    if path := getattr(args, "episodes_csv", None):
        utils.require(args.evaluate, "--episodes-csv needs a run; add --evaluate DIR.")
        utils.require(not os.path.lexists(path), f"{path} exists already; give --episodes-csv a new name.")
        folder = os.path.dirname(path) or "."
        utils.require(
            os.path.isdir(folder), f"there is no folder {folder} for --episodes-csv; make it first."
        )
    require_range(args, "seed", 0, 2**31 - getattr(args, "num_seeds", 1))


def require_seed(args: Any, seed: int | None) -> None:
    last = args.seed + args.num_seeds - 1
    cure = f"the run has no seed {seed}; give one from {args.seed} to {last}."
    utils.require(seed is None or args.seed <= seed <= last, cure)


def put_run_flags_last(parser: Any) -> None:
    """In --help, where a dataclass would have those of its base first."""
    for name in utils.RunArgs.__annotations__:
        if name in parser.__dataclass_fields__:
            parser.__dataclass_fields__[name] = parser.__dataclass_fields__.pop(name)


def adopt(cls: Any) -> dict[str, Any]:
    """Makes reading a hidden flag raise. Returns what stands for those flags inside compiled code."""

    def read(args: Any, name: str) -> Any:
        value = object.__getattribute__(args, name)
        if value is ... and sys._getframe(1).f_globals is not vars(dataclasses):  # `replace` may pass it on
            if sys._getframe(1).f_code.co_name == "__post_init__":  # which runs again, but to no purpose
                return None
            raise AttributeError(f"compiled code cannot read args.{name}; read it outside, and pass it in")
        return value

    cls.__getattribute__ = read
    if script := sys.modules.get(cls.__module__):  # it keeps its retired names too
        retired = functools.partial(vars(utils)["__getattr__"], module=script.__name__)
        vars(script).setdefault("__getattr__", retired)
    return {field.name: ... for field in dataclasses.fields(cls) if field.name in HIDDEN}
