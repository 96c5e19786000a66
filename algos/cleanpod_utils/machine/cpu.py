"""Makes process-wide settings that save time, and change no result beyond rounding."""

import contextlib
import ctypes
import itertools
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import filelock
import jax
from jax._src.xla_bridge import _backend_factories
from jax.extend.backend import clear_backends

from . import lowering, onednn, stops

CACHE_BYTES = 500_000_000
MOST_MAPS = 35_000  # Linux allows a process 65,530, and beyond that XLA crashes
SMALL_PRODUCT = 2**21  # multiplications


def set_xla_flag(name: str, value: str) -> None:
    """Sets an XLA flag, unless the user has set it."""
    flags = os.environ.get("XLA_FLAGS", "")
    if name not in flags:
        os.environ["XLA_FLAGS"] = f"--{name}={value} {flags}"


def may_have_accelerator() -> bool:
    """Returns whether one is installed. Asking JAX would start its devices, and fix their settings."""
    has_plugin = find_spec("jax_plugins") or find_spec("libtpu") or set(_backend_factories) - {"cpu", "tpu"}
    return bool(has_plugin) and jax.config.values["jax_platforms"] != "cpu"


def has_fast_bfloat16() -> bool:
    """Returns whether a CNN is faster in bfloat16 than in float32 on JAX's default device."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return onednn.is_available()
    capability = str(getattr(device, "compute_capability", ""))  # NVIDIA's is 8.0 from Ampere on
    return device.platform == "tpu" or capability.replace(".", "").isdigit() and float(capability) >= 8


def tune() -> None:
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # a hand-over costs more than a small policy
    set_xla_flag("xla_cpu_experimental_ynn_fusion_type", "-individual_convolution")  # Eigen convolves faster
    if not may_have_accelerator():  # as it would hold for accelerators too
        set_xla_flag("xla_backend_optimization_level", "1")  # higher ones compile for longer, to no gain
    lowering.register()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # XLA frees its large buffers after each call. Unless malloc keeps them, each faults them in anew.
        libc.mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        libc.mallopt(-4, 0)  # M_MMAP_MAX
        if (os.cpu_count() or 1) <= 4:  # one arena keeps less, but many cores would queue for it
            libc.mallopt(-8, 1)  # M_ARENA_MAX


def allocate_on_demand() -> None:
    """Keeps JAX from taking 75% of a GPU at its start, which would leave too little for another run."""
    if not any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_MEM_")) for name in os.environ):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def cache_programs() -> None:
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # Not cleanpod/jax, where older Pythons compress with zlib what this one would read as Zstandard.
    folder = Path(home, "cleanpod", "compiled")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        if jax.config.values["jax_compilation_cache_max_size"] < 0:
            jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
        # An interrupted write leaves an entry without its time, on which all of JAX's later writes fail.
        with filelock.FileLock(folder / ".lockfile", timeout=10):
            for entry in folder.glob("*-cache"):
                if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                    entry.unlink()


def drop_old_programs() -> None:
    """Clears JAX's compiled programs before a long sweep runs out of memory maps."""
    with contextlib.suppress(OSError):
        if Path("/proc/self/maps").read_bytes().count(b"\n") > MOST_MAPS:
            jax.clear_caches()


def fit_threads(rows: int, widths: Sequence[int]) -> None:
    """Gives XLA one thread if the updates are small: batches of `rows`, through layers of these widths.

    XLA hands each operation to a pool of threads, which costs more than a small one takes.
    """
    is_small = rows * max((a * b for a, b in itertools.pairwise(widths)), default=0) <= SMALL_PRODUCT
    # The variable would also hold for the larger runs of a sweep, and for a GPU's compiler.
    is_alone = stops.owns_process and not may_have_accelerator() and not jax.distributed.is_initialized()
    if is_small and is_alone and "PJRT_NPROC" not in os.environ:
        os.environ["PJRT_NPROC"] = "1"
        clear_backends()  # XLA reads it as it starts, and making an env may have started it


def can_use_cpu() -> bool:
    """Returns whether JAX has the CPU, which JAX_PLATFORMS=cuda hides."""
    return "cpu" in (jax.config.values["jax_platforms"] or "cpu")


def make_cpu_devices(count: int, given: bool = False) -> None:
    """Splits the CPU into devices for good. A caller of `main` gets them only if their ids were `given`."""
    if count > 1 and (given or stops.owns_process):
        with contextlib.suppress(RuntimeError):  # too late once JAX has run, as in a sweep
            jax.config.update("jax_num_cpu_devices", count)
