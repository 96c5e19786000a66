"""Has XLA compile the programs that train a CNN with oneDNN, whose convolutions are fast in bfloat16.

Other programs go without it. XLA cannot serialise a call to oneDNN, so they would lose the compilation cache.
"""

import functools
import os
from pathlib import Path
from typing import Any

from jax._src import compiler
from jax.extend.mlir import ir

MARK = "cleanpod.onednn"
OPTIONS = [
    ("xla_cpu_experimental_onednn_custom_call", True),
    ("xla_disable_hlo_passes", "onednn-ops-rewriter"),  # which crashes on a layer norm after a bfloat16 layer
]
compile_with_cache = compiler.compile_or_get_cached


@functools.cache
def is_available() -> bool:
    """Returns whether this CPU has instructions for bfloat16."""
    info = Path("/proc/cpuinfo")
    features = set(info.read_text().split()) if info.exists() else set()
    is_capped = "ONEDNN_MAX_CPU_ISA" in os.environ  # oneDNN may then lack kernels that XLA counts on
    return bool(features & {"avx512_bf16", "amx_bf16"}) and not is_capped


def request(context: Any) -> None:
    """Marks the program that is being lowered, if oneDNN is available."""
    if is_available():
        context.module_context.module.operation.attributes[MARK] = ir.BoolAttr.get(True)
        compiler.compile_or_get_cached = compile_program  # type: ignore[assignment]


def compile_program(
    backend: Any, module: Any, devices: Any, options: Any, callbacks: Any, device_list: Any, *rest: Any
) -> Any:
    if MARK not in module.operation.attributes:
        return compile_with_cache(backend, module, devices, options, callbacks, device_list, *rest)
    options.env_option_overrides += OPTIONS
    return compiler.backend_compile_and_load(backend, module, device_list, options, callbacks)
