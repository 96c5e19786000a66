"""Says in words what a network sees and does."""

from typing import Any

import numpy as np

from . import actions, observations
from .single import Spaces
from .team import TeamSpaces


def of_observation(part: dict[str, Any], fully: bool = False) -> str:
    shape = tuple(part["shape"])
    size = sum(part.get("sizes", ())) or int(np.prod(shape))
    if "image" in part:
        height, width = part["image"]
        reading = f"a {height} x {width} image of {size // (height * width)} channel(s)"
    else:
        reading = f"{size} {'one-hot ' if 'sizes' in part else ''}number{'s' if size > 1 else ''}"
    if fully:
        return f"{shape} as {reading}" + (f" in {part['range']}" if "range" in part else "")
    return f"{observations.name_of(part)} {shape} as {reading}" if len(shape) > 1 or part["path"] else reading


def of_spaces(spaces: Spaces | TeamSpaces) -> str:
    if isinstance(spaces, TeamSpaces):
        kinds: dict[str, list[str]] = {}
        for agent, own in zip(spaces.agents, spaces.each):
            kinds.setdefault(of_spaces(own), []).append(str(agent))
        return "; ".join(
            line if spaces.is_solo else f"for {', '.join(x)}, {line}" for line, x in kinds.items()
        )
    line = "the network sees " + ", ".join(map(of_observation, spaces.parts))
    if spaces.frames > 1:
        line += f", for the last {spaces.frames} steps"
    if any(len(part["shape"]) > 1 for part in spaces.parts):
        line += " (--obs-layout reads it otherwise)"
    line += f", and gives {actions.summary(spaces.action)}"
    return f"{line}, within the mask from the env's {spaces.mask}" if spaces.mask else line
