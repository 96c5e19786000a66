"""Parses the command line, and lays out --help."""

import dataclasses
import inspect
import json
import sys
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Annotated, Any, TypedDict, get_args, get_type_hints

import tyro
from tyro._docstrings import get_field_docstring
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

from .declared import AUTO, JOB, LAYOUT, NOTES, BaseArgs, Defaults, Layout, Presets
from .merging import names_in, overlay

GROUPS = {
    "env": """env_id env_kwargs env_backend action_mask obs_layout frame_stack opponents opponent_policy
        zero_sum""",
    "run": """seed num_seeds total_timesteps exp_name run_dir resume auto_resume init_from checkpoint_every
        chunk_cycles save_replay track wandb_project_name wandb_entity""",
    "evaluation": """evaluate best episodes_csv deterministic eval_episodes eval_envs eval_every
        eval_max_steps eval_env_kwargs eval_opponent_policy eval_seed eval_epsilon target_return patience
        capture_video""",
    "device": " ".join(JOB | LAYOUT | {"policy_lag"}),
}
CYCLE = "A cycle is one rollout in every env, and the updates that follow it."
KINDS = {
    "pixels": "it shows an image",
    "mixed": "an image and a vector",
    "grid": "a small array [H, W, C], as in MinAtar",
    "discrete": "a vector, with discrete actions",
    "continuous": "a vector, with continuous actions",
}


def parse_count(words: list[str]) -> float:
    """Takes 1e6 too. A fraction passes, to be refused later by its flag's name."""
    number = float(words[0])
    return int(number) if number.is_integer() else number


COUNT = PrimitiveConstructorSpec(1, "INT", parse_count, bool, lambda x: [str(x)])
JSON = PrimitiveConstructorSpec(
    1, "JSON", lambda words: json.loads(words[0]), bool, lambda x: [json.dumps(x)]
)


def shown_default(flag: dataclasses.Field[Any], defaults: Defaults, presets: Presets) -> str:
    values = list(zip(defaults.get("kind", ()), defaults.get(flag.name, ())))
    if len({repr(value) for _, value in values}) == 1:
        values = [("", values[0][1])]
    if not values and (flag.default is not AUTO or NoneType in get_args(flag.type)):
        values = [("", flag.default_factory() if callable(flag.default_factory) else flag.default)]
    values += [
        (f"--preset {name}", preset[flag.name]) for name, preset in presets.items() if flag.name in preset
    ]
    return ", ".join(f"{name} {as_written(value)}".strip() for name, value in values) or "automatic"


def as_written(value: object) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or "none"
    return f"{value:_}" if type(value) is int else str(value)


def optional_flags(
    cls: Any, defaults: Defaults, presets: Presets, with_help: bool, **options: Any
) -> dict[str, Any]:
    """Returns the types of a dataclass's flags as optional keys, so that tyro returns only those given."""
    kinds = get_type_hints(cls, include_extras=True)
    own_first = [name for base in cls.__mro__ for name in inspect.get_annotations(base)]
    keys = {}
    for flag in sorted(dataclasses.fields(cls), key=lambda flag: own_first.index(flag.name)):
        kind = kinds[flag.name]
        if dataclasses.is_dataclass(kind):
            keys[flag.name] = Annotated[
                as_dict(optional_flags(kind, {}, {}, with_help)), tyro.conf.arg(**options)
            ]
        elif flag.init and flag.name not in {*NOTES, "keep_normalisers"}:
            kind = Layout if flag.name == "obs_layout" else kind  # without the one that only old runs have
            kind = Annotated[object, JSON] if kind == dict[str, Any] else kind
            hint = f"(default: {shown_default(flag, defaults, presets)})"
            purpose = get_field_docstring(cls, flag.name, ()) if with_help else None  # it parses the source
            keys[flag.name] = Annotated[kind, tyro.conf.arg(help=purpose, help_behavior_hint=hint, **options)]
    return keys


def as_dict(keys: dict[str, Any]) -> Any:
    return TypedDict("Flags", keys, total=False)  # type: ignore[operator]


def in_groups(keys: dict[str, Any], defaults: Defaults) -> Any:
    """Sorts the flags into the groups of --help. A flag that no group lists belongs to the method."""
    groups: dict[str, dict[str, Any]] = {group: {} for group in ("method", *GROUPS)}
    for name, kind in keys.items():
        groups[next((group for group in GROUPS if name in GROUPS[group].split()), "method")][name] = kind
    kinds = "; ".join(f"{kind}: {KINDS[kind]}" for kind in defaults.get("kind", ()) if kind in KINDS)
    legend = {"method": f"{CYCLE} Some defaults depend on the kind of env. {kinds}." if kinds else CYCLE}
    return as_dict(
        {
            group: Annotated[as_dict(own), tyro.conf.arg(help=legend.get(group))]
            for group, own in groups.items()
            if own
        }
    )


def parse_flags[Args: BaseArgs](
    cls: type[Args], argv: Sequence[str], defaults: Mapping[str, Any] = {}, presets: Mapping[str, Any] = {}
) -> Args:
    registry = ConstructorRegistry()
    registry.primitive_rule(lambda info: COUNT if info.type is int else None)
    description = sys.modules[cls.__module__].__doc__
    keys = optional_flags(cls, defaults, presets, "-h" in argv or "--help" in argv, prefix_name=False)
    groups = tyro.cli(in_groups(keys, defaults), args=argv, registry=registry, description=description)
    given = {name: value for group in groups.values() for name, value in group.items()}
    return overlay(cls(), given | {"given": tuple(names_in(cls(), given))})
