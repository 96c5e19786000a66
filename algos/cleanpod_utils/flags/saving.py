"""Turns flags into the form that a run folder has."""

import dataclasses
import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..files import to_json
from .declared import OPTIONS, BaseArgs

NOT_SAVED = "<not saved: "


def is_plain(value: object) -> bool:
    """Returns whether JSON gives a value back as it is, or a tuple as a list."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(x) for key, x in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, str | int | float | np.number | np.bool | None)


def saved_form(args: BaseArgs) -> dict[str, Any]:
    """Returns the flags as a run saves them. An object among the env's options leaves only a mark."""

    def mark(x: object) -> str:
        text = re.sub(r" at 0x\w+", "", str(x))  # which tells two DataFrames apart, but not two launches
        return f"{NOT_SAVED}{type(x).__name__} {zlib.crc32(text.encode()):08x}>"

    def marked(options: dict[str, Any]) -> dict[str, Any]:
        return {key: x if is_plain(x) else mark(x) for key, x in options.items()}

    options: Any = {name: marked(getattr(args, name)) for name in OPTIONS}
    return dataclasses.asdict(dataclasses.replace(args, **options))


def env_of(saved: Mapping[str, Any]) -> Any:
    """Returns the id and options of the env that saved flags train on, as they come back from JSON."""
    return json.loads(to_json([saved["env_id"], saved["env_kwargs"]]))
