"""Refuses sizes that do not divide, or that the memory could not hold."""

import contextlib
from pathlib import Path

import jax
import psutil

from ..arrays import Tree
from ..errors import require


def require_multiple(flag: str, value: int, divisor: int, reason: str) -> None:
    below = value // divisor * divisor
    nearest = f"{below} or {below + divisor}" if below else divisor
    require(value == below, f"{flag} {value} must be a multiple of {divisor} ({reason}); try {nearest}.")


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    """Returns the memory limits of this process's control groups, as a container or SLURM sets them."""
    limits = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):  # version 2, or version 1
                mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
                for group in (Path(path[1:]), *Path(path[1:]).parents):
                    with contextlib.suppress(OSError, ValueError):  # "max" means none
                        limits.append(int((root / "sys/fs/cgroup" / mount / group / file).read_text()))
    return limits


def memory_limit() -> int:
    limits = [psutil.virtual_memory().total, *cgroup_limits()]
    if hasattr(psutil, "RLIMIT_AS"):  # ulimit -v
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def bytes_of(tree: Tree) -> int:
    """Returns the size of a tree of arrays, or of the shapes that `jax.eval_shape` gives."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def require_memory(what: str, size: float, flags: str, on_devices: int = 0) -> None:
    """Refuses a `size` in bytes over four fifths of the host's memory, or of that of so many accelerators."""
    stats = jax.local_devices()[0].memory_stats() if on_devices else None
    limit = on_devices * stats["bytes_limit"] if stats and "bytes_limit" in stats else memory_limit()
    require(
        size < 0.8 * limit,
        f"{what} would take {size / 1e9:,.1f} GB, of {limit / 1e9:.1f} GB here; "
        f"lower {flags} to make it at least {size / (0.8 * limit):,.1f} times smaller.",
    )
