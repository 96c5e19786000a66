"""Writes and reads `replay.npz`, for --save-replay."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import first_not_finite
from ..envs.spaces.single import Spaces
from ..errors import UsageError, require, warn
from ..files import free_name, reading, replacing
from . import migrations
from .migrations import Arrays


def layout_of(arrays: Arrays) -> bytes:
    return json.dumps({name: [x.shape, x.dtype.descr] for name, x in arrays.items()}).encode()


def save_replay(path: Path, arrays: Arrays) -> None:
    """Writes a replay in pieces, so that loading needs no second copy and blank rows need no disk."""
    pieces: dict[str, Any] = {"layout": layout_of(arrays)}
    for name, x in arrays.items():
        rows = max(1, 2**22 * len(x) // x.nbytes)
        for start in range(0, len(x), rows):
            if x[start : start + rows].view(np.uint8).any():
                pieces[f"{name}/{start}"] = x[start : start + rows]
    with replacing(path) as file:
        np.savez(file, **pieces)


def read_pieces(archive: Any, arrays: Arrays) -> None:
    for key in set(archive) - {"layout"}:
        name, _, start = key.rpartition("/")
        if name not in arrays:
            continue
        piece = archive[key]
        columns = {field: piece[field] for field in piece.dtype.names or ()} or {name: piece}
        if bad := first_not_finite(columns):
            raise FloatingPointError(f"its {bad} is not finite")
        arrays[name][int(start) : int(start) + len(piece)] = piece


def read_older(archive: Any, arrays: Arrays, spaces: Spaces) -> bool:
    """Reads a replay of formats 1 and 2. Returns False if its size is not that of `arrays`."""
    layout = json.loads(archive["layout"].item())
    table = "steps" if "steps" in layout else "rows"
    if table not in layout or tuple(layout[table][0]) != arrays[f"{table}/reward"].shape or spaces.mask:
        return False
    old = {}
    for name, (shape, fields) in layout.items():
        old[name] = np.zeros(shape, [tuple(field) for field in fields] if name == table else fields[0][1])
        if name == "planes" and spaces.pixels and spaces.blank_obs.vector is None:
            old[name] = arrays[name] if arrays[name].shape == old[name].shape else old[name]  # no second copy
        elif name in arrays and name != "planes" and arrays[name].shape != old[name].shape:
            return False
    read_pieces(archive, old)
    migrations.upgrade_replay(old, arrays, spaces)
    return True


def load_replay(path: Path, arrays: Arrays, spaces: Spaces) -> bool:
    """Fills blank `arrays` in place. If the file is damaged or not finite, says so and leaves them blank."""
    with reading(path):
        file = path.open("rb")
    try:
        with file, np.load(file, allow_pickle=False) as archive:
            needed = {name: x for name, x in arrays.items() if name not in migrations.MAY_BE_BLANK}
            if json.loads(layout_of(needed)).items() <= json.loads(archive["layout"].item()).items():
                read_pieces(archive, arrays)
            else:
                require(
                    read_older(archive, arrays, spaces),
                    f"these flags change the shape of the replay in {path}; leave out those that do "
                    "(such as --buffer-size and --num-envs), or delete that file to have replay refilled.",
                )
        return True
    except UsageError, MemoryError:
        raise
    except Exception as error:
        kept = path.rename(free_name(path.with_suffix(".damaged")))
        warn(f"{path} is damaged ({error}); it is kept as {kept}.")
        for x in arrays.values():
            x[:] = 0
        return False
