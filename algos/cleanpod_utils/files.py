"""Writes files whole or not at all, and reads and writes JSON."""

import contextlib
import errno
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from .errors import SaveError, UsageError, require


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Gives a failure to write its cause and its cure."""
    try:
        yield
    except SaveError:
        raise
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
        hint = "Make room" if is_full else "Make it writable, or copy the run to where it is"
        is_in_a_run = any(os.path.exists(folder / "args.json") for folder in (path, *path.parents[:2]))
        then = "use --resume" if is_in_a_run else "repeat the command"
        raise SaveError(f"cannot write {path}: {error.strerror}. {hint}, then {then}.") from None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Gives a failure to read its cause and its cure."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Make it readable, then try again.") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(".partial")
    with writing(path):
        partial.unlink(missing_ok=True)  # a leftover could be a link to any file
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_file(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def free_name(path: Path) -> Path:
    """Returns `path` if nothing is there, or else the first free one of name-1.suffix, name-2.suffix, ..."""
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return next(x for x in itertools.chain([path], others) if not os.path.lexists(x))


def to_json(value: object) -> bytes:
    def plain(x: Any) -> object:
        return x.tolist() if hasattr(x, "tolist") else str(x)

    return json.dumps(value, indent=2, default=plain).encode()


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Give the folder of a run.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not a JSON object ({error}); mend it.") from None
    require(isinstance(value, dict), f"{path} is not a JSON object; mend it or restore it from a copy.")
    return value
