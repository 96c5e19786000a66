"""Joins processes into one job, by flags or under SLURM, and passes plain data between them."""

import contextlib
import dataclasses
import functools
import ipaddress
import json
import os
import re
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils

from ..errors import UsageError, require, warn
from ..files import to_json
from ..flags.checks import require_range
from ..flags.declared import RunArgs, spelled
from ..flags.saving import saved_form

place_in_job = ""  # for messages, if this process is one of several


def enter[Args: RunArgs](args: Args, script: str) -> Args:
    """Joins the job that the flags name. Returns them with this process's place in it."""
    global place_in_job
    if args.slurm:
        args = with_slurms_flags(args)
    require_range("process_id", args.process_id, 0, args.num_processes - 1)
    require(args.slurm or args.num_processes > 1, "--coordinator needs --num-processes.")
    if args.num_processes == 1:
        return args
    require(not args.evaluate, "--evaluate needs only one process; leave out the flags of the job.")
    place_in_job = f" in process {args.process_id}"
    if not jax.distributed.is_initialized():
        join(args)
    require_same_settings(args, script)
    return dataclasses.replace(args, process_id=jax.process_index())  # TPUs number themselves


def leave(seconds: float) -> None:
    """Waits up to `seconds` for the other processes, which would abort if they lost the coordinator."""
    if jax.distributed.is_initialized():
        finishes_within(seconds, jax.distributed.shutdown)


def with_slurms_flags[Args: RunArgs](args: Args) -> Args:
    """Fills in the job's flags. The coordinator is the first node, on a port from the job's number."""
    try:
        count = int(os.environ["SLURM_NTASKS"])
        own = int(os.environ["SLURM_PROCID"])
        coordinator = args.coordinator
        if not coordinator:
            nodes = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ["SLURM_STEP_NODELIST"])  # a[01-04,07],b
            coordinator = f"{nodes.split(',')[0]}:{20_000 + int(os.environ['SLURM_JOB_ID']) % 10_000}"
    except KeyError as error:
        raise UsageError(f"--slurm needs the variable {error}; start the script with srun.") from None
    return dataclasses.replace(args, coordinator=coordinator, num_processes=count, process_id=own)


def own_gpus() -> list[int] | None:
    """Returns this task's share of its node's GPUs, or None if it may use all that it sees."""
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))  # 4(x2),3
    by_node = [int(tasks) for tasks, nodes in counts for _ in range(int(nodes or 1))]
    task = int(os.environ.get("SLURM_LOCALID", 0))
    tasks = max(by_node[min(int(os.environ.get("SLURM_NODEID", 0)), len(by_node) - 1)], task + 1)
    if tasks == 1 or {"SLURM_GPUS_PER_TASK", "JAX_LOCAL_DEVICE_IDS"} & os.environ.keys():
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    each = len(visible.split(",")) // tasks if visible else 1
    return list(range(task * each, (task + 1) * each)) or None


def finishes_within(seconds: float, function: Callable[[], object]) -> bool:
    """Raises what `function` raises. If it is late, it is left running."""
    outcome: Future[object] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    with contextlib.suppress(TimeoutError):
        outcome.result(seconds)
    return outcome.done()


def listening_address(args: RunArgs, hint: str) -> str:
    """Returns the one address for the coordinator to listen on. JAX would listen on every interface."""
    address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or args.coordinator or ""
    host, _, port = address.rpartition(":")
    try:  # JAX would crash
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        with socket.create_server((host.strip("[]"), int(port)), family=family) as server:
            bound = server.getsockname()[0]
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot listen on {address} ({error}); {hint}.") from None
    if ipaddress.ip_address(bound).is_loopback:
        problem = (
            f"{host} is {bound} on this machine, which other machines cannot reach; give --coordinator an "
            f"address of its network, or set JAX_COORDINATOR_BIND_ADDRESS=ADDRESS:{port}."
        )
        nodes = os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES", "1")
        require(not args.slurm or nodes == "1", problem)
        if host.strip("[]") not in (bound, "localhost") and not args.slurm:
            warn(problem)
    return address


def join(args: RunArgs) -> None:
    host, _, port = (args.coordinator or "").rpartition(":")
    hint = "give every process the same --coordinator HOST:PORT, an address of process 0"
    valid = host and port.isdecimal() and 0 < int(port) < 2**16
    require(valid, f"--num-processes needs an address; {hint}.")
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    initialize = functools.partial(
        jax.distributed.initialize,
        args.coordinator,
        args.num_processes,
        args.process_id,
        local_device_ids=own_gpus() if args.slurm else None,
        cluster_detection_method="deactivate",
        coordinator_bind_address=listening_address(args, hint) if args.process_id == 0 else None,
        initialization_timeout=args.join_timeout + 60,  # its own ends in an abort
        heartbeat_timeout_seconds=30,
        shutdown_timeout_seconds=30,
    )
    require(
        finishes_within(args.join_timeout, initialize),
        f"{args.num_processes} processes did not meet at {args.coordinator} within {args.join_timeout} s; "
        "start all, each with its own --process-id and the same --num-processes, or raise --join-timeout.",
    )


def require_same_settings(args: RunArgs, script: str) -> None:
    counts = [len(jax.local_devices(process)) for process in range(jax.process_count())]
    require(len(set(counts)) == 1, f"the processes have {counts} devices; give all the same device ids.")
    own = {"script": Path(script).name, **saved_form(args)}
    own |= dict.fromkeys(["process_id", "coordinator", "slurm", "join_timeout", "run_dir", "given"])
    first, *others = gather(own | {"resume": bool(args.resume)})  # only process 0 opens the folder
    for number, other in enumerate(others, 1):
        for name, value in first.items():
            require(
                json.dumps(value) == json.dumps(other.get(name)),
                f"{spelled(name) if name != 'script' else 'the script'} is {value} in process 0 but "
                f"{other.get(name)} in process {number}; start all with the same command.",
            )


def is_leader() -> bool:
    """Returns whether this is process 0 or the only one, which alone evaluates and touches the run folder."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def gather(value: Any, room: int = 1024) -> list[Any]:
    """Returns every process's `value`, which must be plain data. Each process waits here for the others."""
    if not jax.distributed.is_initialized():
        return [value]
    text = to_json(value) + b"\0"  # JSON has none, so it shows a cut
    rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(room)[:room], np.uint8))
    if (rows == 0).any(axis=1).all():
        return [json.loads(row.tobytes().replace(b"\0", b"")) for row in rows]
    return gather(value, 8 * room)


def from_leader(function: Callable[[], Any]) -> Any:
    """Calls it in process 0 alone. All get its result, or its UsageError."""
    result, problem = None, ""
    try:
        result = function() if is_leader() else None
    except UsageError as error:
        problem = str(error)
    result, problem = gather([result, problem])[0]
    require(not problem, problem)
    return result


def share_signal(number: int) -> int:
    """Tells the others of a signal to this process, or else hears of one to them.

    It goes through the coordinator, as an env that hangs holds up `gather`.
    """
    if client := global_state.client:
        with contextlib.suppress(
            Exception
        ):  # nobody has set it, it is set already, or the coordinator has gone
            if not number:
                return int(client.key_value_try_get("cleanpod/stop"))
            client.key_value_set("cleanpod/stop", str(number))
    return number
