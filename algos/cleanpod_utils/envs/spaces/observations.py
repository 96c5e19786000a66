"""Reads an observation space as images and vectors, and encodes its arrays.

A part is plain data: its "path" in the observation, its "shape", and how to read an image or categories.
Numbers are divided by their part's "scale", if it has one.
"""

import functools
from typing import Any

import numpy as np
from gymnasium import spaces

from ...errors import require

FORMAT_1_LAYOUT = "format-1"  # the --obs-layout of a run of format 1
SMALLEST_IMAGE = 16


def is_text(space: Any, path: list[Any]) -> bool:
    """Returns whether a part is text. MiniGrid's mission is, whichever space it has."""
    return isinstance(space, spaces.Text) or path == ["mission"]


def describe(space: Any, path: list[str | int], layout: str) -> list[dict[str, Any]]:
    """Returns a description of each array in an observation space, for `Spaces.parts`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        kept = [(key, x) for key, x in children if layout == FORMAT_1_LAYOUT or not is_text(x, [*path, key])]
        return [part for key, child in kept for part in describe(child, [*path, key], layout)]
    part = {"path": path, "shape": list(space.shape or ())}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return [part | {"sizes": np.ravel(sizes).tolist(), "start": np.asarray(space.start).tolist()}]
    require(
        isinstance(space, spaces.Box | spaces.MultiBinary),
        f"the observation space {space} is not supported; turn it into a Box or a Discrete, or a Dict or "
        "Tuple of those, with gymnasium.wrappers.TransformObservation.",
    )
    return [
        part | (as_image(space, layout) if isinstance(space, spaces.Box) and len(space.shape) > 1 else {})
    ]


def as_image(space: spaces.Box, layout: str) -> dict[str, Any]:
    shape = space.shape
    low, high = float(space.low.min()), float(space.high.max())
    channels_last = len(shape) > 2 and shape[-1] < shape[-3]
    if layout in ("chw", "hwc"):
        channels_last = len(shape) > 2 and layout == "hwc"
    elif layout == "auto" and len(shape) > 2 and shape[-3] != shape[-2] == shape[-1]:  # pictures are square
        channels_last = False
    size = list(shape[-3:-1] if channels_last else shape[-2:])
    bounded = space.is_bounded() and 0 < high - low < 1e30
    is_image = min(size) >= SMALLEST_IMAGE and bounded
    usual = space.dtype == np.uint8 or (low, high) in ((0, 1), (0, 255), (-1, 1))
    if layout in ("chw", "hwc"):
        hint = f"--obs-layout {layout} needs finite bounds, which {space} lacks; give it some."
        require(bounded, hint)
        is_image = True
    elif not usual:  # as a depth image is
        is_image &= layout == "auto" and len(shape) > 2 and shape[-1 if channels_last else -3] <= 4
    image = {"image": size, "channels_last": channels_last, "range": [low, high]}
    return image if is_image and layout != "vector" else {}


def pick(raw: Any, part: dict[str, Any]) -> Any:
    return functools.reduce(lambda x, key: x[key], part["path"], raw)


def name_of(part: dict[str, Any]) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in part["path"])


def shaped(part: dict[str, Any], x: Any) -> Any:
    """Reshapes a batch to its space's shape, from which it may differ only by axes of length 1."""
    if list(x.shape[1:]) == part["shape"]:
        return x
    require(
        [n for n in x.shape[1:] if n != 1] == [n for n in part["shape"] if n != 1],
        f"{name_of(part)} has the shape {x.shape[1:]}, but its space has {tuple(part['shape'])}; mend one.",
    )
    return x.reshape(len(x), *part["shape"])


def encode(part: dict[str, Any], x: Any, xp: Any = np) -> Any:
    """Returns a batch as uint8 [B, C, H, W], or as float32 [B, D] with categories one-hot."""
    if "image" in part:
        low, high = part["range"]
        if x.dtype != np.uint8 or (low, high) != (0, 255):
            x = xp.clip(xp.rint((x - low) * (255 / (high - low))), 0, 255).astype(np.uint8)
        return (xp.moveaxis(x, -1, -3) if part["channels_last"] else x).reshape(len(x), -1, *part["image"])
    if "sizes" in part:
        columns = (x - np.asarray(part["start"])).reshape(len(x), -1).T
        x = xp.concatenate([c[:, None] == np.arange(n) for c, n in zip(columns, part["sizes"])], axis=1)
    x = x.reshape(len(x), -1).astype(np.float32)
    return x / part["scale"] if "scale" in part else x


def require_readable(part: dict[str, Any], x: np.ndarray) -> None:
    """Refuses a batch that `encode` would destroy."""
    problem = ""
    if "sizes" in part:
        index = x.reshape(-1, len(part["sizes"])) - np.ravel(part["start"])
        outside = (index < 0) | (index >= part["sizes"])
        if outside.any():
            problem = f"is {x.ravel()[outside.argmax()]}, outside its space"
    elif "image" in part and x.size and not (x.dtype == np.uint8 and part["range"] == [0, 255]):
        low, high = part["range"]
        least, most = float(x.min()), float(x.max())
        if np.isnan(least):  # uint8 would hide it from the check on the loss
            raise FloatingPointError("the env gave an image with NaN in it; mend the env.")
        is_clipped = max(low - least, most - high) > (high - low) / 4
        is_faint = high - low >= 255 and 0 <= least < most <= 1 and (x % 1).any()
        if is_clipped or is_faint:
            problem = f"has pixels from {least:g} to {most:g}, but its space says {low:g} to {high:g}"
    require(
        not problem, f"{name_of(part)} {problem}, so the network would not see it; mend the env or its space."
    )
