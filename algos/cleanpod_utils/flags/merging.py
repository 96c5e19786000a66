"""Lays flags that were given over saved ones, and over a script's tables of defaults."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import UsageError, require
from .declared import NOTES, BaseArgs, Defaults


def names_in(args: Any, given: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Yields the names of the flags in a nested dict. A nested flag is named as "shape.width"."""
    for name, value in given.items():
        if dataclasses.is_dataclass(getattr(args, name)):
            yield from names_in(getattr(args, name), value, f"{prefix}{name}.")
        else:
            yield prefix + name


def overlay(old: Any, given: dict[str, Any]) -> Any:
    """Returns a copy of a dataclass with these values. Those of a nested dataclass are a nested dict."""
    nested = {
        k: overlay(getattr(old, k), given[k]) for k in given if dataclasses.is_dataclass(getattr(old, k))
    }
    return dataclasses.replace(old, **given | nested)


def fill_defaults[Args: BaseArgs](
    args: Args, kind: str, defaults: Defaults, presets: Mapping[str, Any] = {}, found: Mapping[str, Any] = {}
) -> Args:
    """Fills in the flags that were not given: from the preset, else `found`, else the column of `kind`."""
    require(kind in defaults["kind"], f"the script's DEFAULTS have no column for {kind} envs; add one.")
    column = defaults["kind"].index(kind)
    values = {name: row[column] for name, row in defaults.items() if name != "kind"}
    values |= found
    values |= presets.get(args.preset, {})
    values |= presets.get(f"{args.preset} {kind}", {})
    for name in values.keys() - vars(args).keys():
        raise UsageError(f"the script's DEFAULTS or PRESETS have {name!r}, which is no flag; add it to Args.")
    given = given_flags(args, type(args)(), args.given)
    is_new = not (args.resume or args.evaluate)  # or else its flags are those that it saved

    def is_unset(name: str) -> bool:
        return getattr(args, name) is None or is_new and name not in given

    return dataclasses.replace(args, **{name: x for name, x in values.items() if is_unset(name)})


def given_flags(args: Any, unset: Any, typed: tuple[str, ...], prefix: str = "") -> dict[str, Any]:
    """Returns the flags that were named by the user, or that differ from their defaults."""
    given = {}
    for flag in dataclasses.fields(args):
        value = getattr(args, flag.name)
        default = getattr(unset, flag.name)
        if dataclasses.is_dataclass(value):
            given[flag.name] = given_flags(value, default, typed, f"{prefix}{flag.name}.")
        elif flag.init and flag.name not in NOTES and (prefix + flag.name in typed or value != default):
            given[flag.name] = value
    return given
