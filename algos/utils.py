"""What every script needs and nobody forks an algorithm to change: flags, envs and the run folder.

Scripts call this file; it never calls into an algorithm.
"""

import contextlib
import copy
import csv
import ctypes
import dataclasses
import difflib
import functools
import gc
import importlib.metadata
import importlib.util
import inspect
import io
import itertools
import json
import math
import numbers
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import types
import uuid
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, BinaryIO, NamedTuple, NoReturn, Self, TypeVar, get_origin

import filelock
import gymnasium as gym
import jax
import numpy as np
import psutil
import tyro
from jax.experimental import multihost_utils
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

T = TypeVar("T")
Array = Any  # of JAX or NumPy: rollouts pass between the two
Defaults = Mapping[str, Sequence[Any]]  # flag -> one value per kind of env; the row "kind" names them

AUTO: Any = None  # the default of a flag that is chosen once the env is known
FORMAT = 1  # of the run folder
ENV_PACKAGES = {"lbforaging", "rware", "pettingzoo", "mpe2"}  # on PyPI under the names of their modules
KEPT_CHECKPOINTS = 3  # beside the best one
# These belong to a launch, and are never restored from a folder.
LAUNCH_FLAGS = {"run_dir", "resume", "auto_resume", "evaluate", "best", "eval_seed"}
LAUNCH_FLAGS |= {"actor_device_ids", "learner_device_ids", "num_actor_threads", "worker_processes"}
LAUNCH_FLAGS |= {"coordinator", "num_processes", "process_id", "slurm", "join_timeout"}
HOST_FLAGS = LAUNCH_FLAGS | {"env_id", "env_kwargs", "seed", "exp_name", "checkpoint_every", "eval_every"}
HOST_FLAGS |= {"target_return", "patience", "capture_video", "track", "wandb_project_name", "wandb_entity"}
HOST_FLAGS |= {"chunk_cycles", "policy_lag", "buffer_size", "learning_starts", "save_replay", "preset"}


# ---------------------------------------------------------------------------------------------- Flags


class UsageError(ValueError):
    """A bad flag, env id or run folder. The message names the cause and the cure."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_range(args: Any, names: str, low: float, high: float = math.inf, strict: bool = False) -> None:
    """Each flag in `names`, unless None, is finite and in [low, high], or (low, high] if `strict`."""
    wanted = f"{'above' if strict else 'at least'} {low}" + (f" and at most {high}" * (high < math.inf))
    for name in names.split():
        for value in np.ravel(getattr(args, name)).tolist():
            if value is not None:
                within = math.isfinite(value) and low <= value <= high and not (strict and value == low)
                require(within, f"{flag(name)} is {value}; give a finite value {wanted}.")


def require_multiple(name: str, value: int, divisor: int, reason: str) -> None:
    below = value // divisor * divisor
    nearest = " or ".join(str(n) for n in (below, below + divisor) if n)
    require(
        value == below, f"{flag(name)} {value} must be a multiple of {divisor} ({reason}); try {nearest}."
    )


def memory_limit() -> int:
    limit = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # a container's own limit
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def require_memory(size: float, what: str, cure: str, share: float = 1) -> None:
    limit = memory_limit()
    message = f"{what} would take {size / 1e9:,.1f} GB, of {limit / 1e9:.1f} GB here; {cure}."
    require(size < share * limit, message)


def require_replay_fits(args: Any, step_bytes: float) -> float:
    """Returns its size in bytes. A fifth of the memory is left for all else."""
    step_bytes /= args.num_processes  # each holds its share
    size, most = args.buffer_size * step_bytes, int(0.8 * memory_limit() / step_bytes)
    most = most - most % 10 ** (len(str(most)) - 2)
    require_memory(
        size, f"a replay of {args.buffer_size:,} steps", f"--buffer-size {most:.0f} would fit", 0.8
    )
    return size


def fill_defaults(args: T, defaults: Defaults, kind: str) -> T:
    """Gives each flag that is still AUTO its value from the column `kind` of a script's table."""
    column = defaults["kind"].index(kind)
    chosen = {k: row[column] for k, row in defaults.items() if k != "kind" and getattr(args, k) is AUTO}
    return dataclasses.replace(args, **chosen)  # type: ignore[type-var]


def pytree(cls: type[T]) -> type[T]:
    """Lets `Args` pass into `jit`. Its floats are traced, so a search over them compiles once.

    There, the HOST_FLAGS are None. A change to any other flag compiles anew.
    """
    kinds = {field.name: field.type for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    traced = [name for name, kind in kinds.items() if kind is float or name == "total_timesteps"]
    hidden = dict.fromkeys(HOST_FLAGS & kinds.keys())
    static = [name for name in kinds if name not in traced and name not in hidden]

    def flatten(args: Any) -> tuple[list[Any], tuple[Any, ...]]:
        floats, rest = ([getattr(args, name) for name in names] for names in (traced, static))
        floats = [np.float32(x) if isinstance(x, numbers.Real) else x for x in floats]
        return floats, tuple(tuple(x) if isinstance(x, list) else x for x in rest)

    def unflatten(rest: tuple[Any, ...], floats: Any) -> T:
        return cls(**dict(zip(traced + static, [*floats, *rest])), **hidden)

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


def parse_count(text: str) -> int:
    with contextlib.suppress(ValueError):
        return int(text)
    with contextlib.suppress(ValueError):
        if float(text).is_integer():
            return int(float(text))
    raise ValueError(f"{text!r} is not a whole number; write it as 1000, 1_000 or 1e3")


def parse_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ValueError(f"""{text!r} is not a JSON object; write it as '{{"name": 1}}'""")


def parse_flags(cls: Any, defaults: Defaults, argv: Sequence[str], description: str | None = None) -> Any:
    """The dataclass `cls` from a command line, with the names of the flags on it in `given_flags`."""
    registry = tyro.constructors.ConstructorRegistry()
    readers: dict[Any, Any] = {int: ("INT", int, parse_count), dict[str, Any]: ("JSON", dict, parse_object)}

    @registry.primitive_rule
    def rule(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
        if info.type not in readers:
            return None
        metavar, kind, parse = readers[info.type]
        return tyro.constructors.PrimitiveConstructorSpec(
            1,
            metavar,
            lambda words: parse(words[0]),
            lambda x: isinstance(x, kind),
            lambda x: [json.dumps(x)],
        )

    shown = []  # --help shows an AUTO flag with its row of the table
    for field in dataclasses.fields(cls):
        blank = get_origin(field.type) or field.type
        if field.default is AUTO and isinstance(blank, type) and blank is not types.UnionType:
            cells = zip(defaults["kind"], defaults.get(field.name, ()))
            row = ", ".join(f"{kind} {value}" for kind, value in cells if value is not AUTO)
            hint = tyro.conf.arg(help_behavior_hint=f"(default: {row or 'automatic'})")
            shown.append((field.name, Annotated[field.type, hint], blank()))
    parser = dataclasses.make_dataclass("Args", shown, bases=(cls,), namespace={"__module__": cls.__module__})
    parsed = vars(tyro.cli(parser, args=argv, registry=registry, description=description))
    words = {word[2:].split("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    given = {name: value for name, value in parsed.items() if words & {name, f"no_{name}"}}
    args = cls(**given)
    args.given_flags = set(given)
    return args


def cli(main: Callable[[Any], object], cls: Any, defaults: Defaults) -> NoReturn:
    """Runs a script from the command line and turns its end into an exit status."""
    args = parse_flags(cls, defaults, sys.argv[1:], sys.modules[cls.__module__].__doc__)
    gc.freeze()  # or each full collection would walk over all that the imports made
    gc.set_threshold(50_000)  # importing and tracing make many objects and little garbage
    status: Any = 1
    problem = ""
    try:
        main(args)
        status = 0
    except (UsageError, FloatingPointError, SaveError) as error:
        status, problem = 2 if isinstance(error, UsageError) else 1, str(error)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except SystemExit as stop:
        status = stop.code
    except Exception as error:
        traceback.print_exc()
        lost = "lost the connection to another process" if re.search("Gloo|NCCL", str(error)) else ""
        problem = f"{lost or type(error).__name__}; see above." * jax.distributed.is_initialized()
    in_job = bool(args.coordinator or args.slurm)
    if problem:
        number = os.environ.get("SLURM_PROCID", "?") if args.slurm else args.process_id
        print(f"error{f' in process {number}' * in_job}: {problem}", file=sys.stderr)
    if in_job:  # an ordinary exit would wait for the others, which may be waiting for this one
        sys.stdout.flush()
        if jax.distributed.is_initialized():
            with contextlib.suppress(Exception):
                finishes_within(3, jax.distributed.shutdown)
        os._exit(status)
    sys.exit(status)


# ------------------------------------------------------------------------------------------ Processes


def start_jax(args: T) -> T:
    """Sets this process up, and joins it to its job if it has one. Returns a copy of `args`."""
    new: Any = copy.copy(args)
    for field in dataclasses.fields(new):  # from Python, a count may come as 1e6
        if field.type in (int, int | None) and isinstance(value := getattr(new, field.name), float):
            require(value.is_integer(), f"{flag(field.name)} is {value}; give a whole number.")
            setattr(new, field.name, int(value))
    tune_process()
    ids = [*(getattr(new, "actor_device_ids", None) or ()), *(new.learner_device_ids or ())]
    if 0 < max(ids, default=0) < max(8, os.cpu_count() or 1):
        with contextlib.suppress(RuntimeError):  # too late once JAX has run, as in a sweep
            jax.config.update("jax_num_cpu_devices", max(ids) + 1)
    if new.slurm:
        read_slurm(new)
    require_range(new, "num_processes join_timeout", 1)
    require_range(new, "process_id", 0, new.num_processes - 1)
    require(new.slurm or not new.coordinator or new.num_processes > 1, "--coordinator needs --num-processes.")
    if new.num_processes > 1:
        require(not new.evaluate, "--evaluate needs only one process; leave out the flags of the job.")
        if not jax.distributed.is_initialized():
            join(new)
        require_same_settings(new)
    return new


def read_slurm(args: Any) -> None:
    """By default the coordinator is the step's first node, on a port that the job's number picks."""
    try:
        args.num_processes, args.process_id = int(os.environ["SLURM_NTASKS"]), int(os.environ["SLURM_PROCID"])
        if not args.coordinator:
            nodes = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ["SLURM_STEP_NODELIST"])  # a[01-04,07],b
            args.coordinator = f"{nodes.split(',')[0]}:{20_000 + int(os.environ['SLURM_JOB_ID']) % 10_000}"
    except KeyError as error:
        raise UsageError(f"--slurm needs the variable {error}; start the script with srun.") from None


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


def join(args: Any) -> None:
    host, _, port = (args.coordinator or "").rpartition(":")
    cure = "give every process the same --coordinator HOST:PORT, an address of process 0"
    require(host and port.isdecimal() and 0 < int(port) < 2**16, f"--num-processes needs an address; {cure}.")
    if args.process_id == 0:
        try:  # JAX would crash
            family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
            socket.create_server((host.strip("[]"), int(port)), family=family).close()
        except OSError as error:
            raise UsageError(f"cannot listen on {args.coordinator} ({error.strerror}); {cure}.") from None
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    initialize = functools.partial(
        jax.distributed.initialize,
        args.coordinator,
        args.num_processes,
        args.process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator,  # instead of every interface
        initialization_timeout=args.join_timeout + 60,  # its own ends in an abort
        heartbeat_timeout_seconds=30,
        shutdown_timeout_seconds=30,
    )
    require(
        finishes_within(args.join_timeout, initialize),
        f"{args.num_processes} processes did not meet at {args.coordinator} within {args.join_timeout} s; "
        "start all, each with its own --process-id and the same --num-processes, or raise --join-timeout.",
    )


def require_same_settings(args: Any) -> None:
    counts = [len(jax.local_devices(process)) for process in range(jax.process_count())]
    require(len(set(counts)) == 1, f"the processes have {counts} devices; give all the same device ids.")
    own = {"script": Path(inspect.getfile(type(args))).name, **dataclasses.asdict(args)}
    own |= dict.fromkeys(["process_id", "coordinator", "slurm", "join_timeout", "run_dir"])
    first, *others = gather(own | {"resume": bool(args.resume)})  # only process 0 opens the folder
    for number, other in enumerate(others, 1):
        for name, value in first.items():
            require(
                json.dumps(value) == json.dumps(other.get(name)),
                f"{flag(name) if name != 'script' else 'the script'} is {value} in process 0 but "
                f"{other.get(name)} in process {number}; start all with the same command.",
            )


def leads() -> bool:
    """Whether this is process 0, or the only one: it alone evaluates, and touches the run folder."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def gather(value: Any, room: int = 1024) -> list[Any]:
    """Every process's `value`, which must be plain data. Each process waits here for all the others."""
    if not jax.distributed.is_initialized():
        return [value]
    text = json.dumps(value, default=plain).encode() + b"\n"  # the only line break, so it shows a cut
    rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(room)[:room], np.uint8))
    if (rows == ord("\n")).any(axis=1).all():
        return [json.loads(row.tobytes()) for row in rows]
    return gather(value, 8 * room)


def from_leader(function: Callable[[], T]) -> T:
    """Calls it in process 0 alone. All get its result, or its UsageError."""
    result, problem = None, ""
    try:
        result = function() if leads() else None
    except UsageError as error:
        problem = str(error)
    result, problem = gather([result, problem])[0]
    require(not problem, problem)
    return result  # type: ignore[return-value]


def tune_process() -> None:
    """Process-wide settings for speed, most of all on a CPU. Call it before the first JAX operation."""
    # Run a call in the thread that made it: a hand-over costs more than a small policy does.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if not jax.config.values["jax_compilation_cache_dir"]:  # a second run then compiles nothing
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cleanpod")
        with contextlib.suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # Send convolutions to Eigen: XLA's default library takes up to three times as long.
    if "ynn_fusion_type" not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"--xla_cpu_experimental_ynn_fusion_type=-individual_convolution {flags}"
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # XLA frees its large buffers after each call. Have malloc keep them, or every call faults
        # all their pages in again.
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, 2**30), (mmap_max, 0), (arena_max, 1)):
            libc.mallopt(option, value)


# ----------------------------------------------------------------------------------------------- Envs


@dataclasses.dataclass
class Spaces:
    """How an env's observations and actions map to a network's. Plain data, so a run can save it.

    An image becomes uint8 [C, H, W]; all else becomes one float32 vector, with categories one-hot.
    Actions are indices from 0, or vectors in which [-1, 1] spans the env's bounds.
    """

    parts: list[dict[str, Any]]  # the observation's arrays: "path", "shape", and how to read each
    action: dict[str, Any]

    @classmethod
    def of(cls, observation: gym.Space, action: gym.Space) -> Self:
        parts = describe(observation, [])
        require(parts, f"the observation space {observation} is empty; the agent needs something to see.")
        require(
            len(parts) == 1 or not any("image" in part for part in parts),
            f"the observation space {observation} mixes an image with other parts, which is not supported; "
            "keep one or the other, with gymnasium.wrappers.FilterObservation.",
        )
        if isinstance(action, gym.spaces.Discrete):
            return cls(parts, {"n": int(action.n), "start": int(action.start)})
        if isinstance(action, gym.spaces.Box) and action.dtype is not None and action.dtype.kind == "f":
            bounds = {"low": action.low.tolist(), "high": action.high.tolist()}
            return cls(parts, {**bounds, "dtype": action.dtype.name})
        raise UsageError(
            f"the action space {action} is not supported; make it a Discrete or a Box of floats, "
            "with gymnasium.wrappers.TransformAction."
        )

    def __post_init__(self) -> None:
        self.pixels = "image" in self.parts[0]
        self.discrete = "n" in self.action
        self.kind = "pixels" if self.pixels else "discrete" if self.discrete else "continuous"
        self.num_actions: int = self.action["n"] if self.discrete else np.size(self.action["low"])
        self.action_width, self.bounded = 1 if self.discrete else self.num_actions, True
        if not self.discrete:
            self.low, self.high = (np.array(self.action[k], self.action["dtype"]) for k in ("low", "high"))
            bounded = np.maximum(abs(self.low), abs(self.high)) < np.float64(1e30)
            low, high = np.where(bounded, self.low, -1), np.where(bounded, self.high, 1)
            self.centre, self.scale = (high + low) / 2, (high - low) / 2
            self.bounded = bool(bounded.all())
        blanks = [
            encode(p, np.full(p["shape"], p.get("start", 0), np.uint8 if self.pixels else int), 1)
            for p in self.parts
        ]
        self.blank_obs = np.concatenate(blanks, axis=1)  # a batch of one, for its shape and dtype
        self.depth = self.blank_obs.shape[1] if self.pixels else 1  # planes: channels, or one vector
        self.plane_bytes = self.blank_obs.nbytes // self.depth
        self.as_is = self.parts[0].keys() == {"path", "shape"} and not self.parts[0]["path"]  # a plain vector

    def observe(self, raw: Any, count: int = 1, xp: Any = np) -> Any:
        """One raw observation, or a batch of `count`, as a new array [count, ...]. `xp` may be jax.numpy."""
        if self.as_is:
            return xp.array(raw, np.float32).reshape(count, self.blank_obs.size)
        arrays = [functools.reduce(lambda x, key: x[key], part["path"], raw) for part in self.parts]
        return xp.concatenate([encode(part, x, count, xp) for part, x in zip(self.parts, arrays)], axis=1)

    def env_actions(self, actions: Any, xp: Any = np) -> Any:
        """The network's actions, [B, 1] or [B, A], as ones that the env accepts."""
        if self.discrete:
            return actions[:, 0].astype(np.int32) + self.action["start"]
        scaled = self.centre + self.scale * actions.reshape(-1, *self.low.shape)
        return xp.clip(scaled, self.low, self.high).astype(self.low.dtype)

    def random_actions(self, rngs: Sequence[np.random.Generator], steps: int) -> np.ndarray:
        """[steps, envs, action_width], uniform over the space, from one stream per env."""
        if self.discrete:
            return np.stack([rng.integers(self.num_actions, size=(steps, 1)) for rng in rngs], axis=1)
        return np.stack([rng.uniform(-1, 1, (steps, self.num_actions)) for rng in rngs], 1, dtype=np.float32)


def describe(space: Any, path: list[str | int]) -> list[dict[str, Any]]:
    """The arrays that make up an observation space, for `Spaces.parts`."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        children = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return [part for key, child in children for part in describe(child, [*path, key])]
    part = {"path": path, "shape": list(space.shape or ())}
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
        return [part | {"sizes": np.ravel(sizes).tolist(), "start": np.asarray(space.start).tolist()}]
    require(
        isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary),
        f"the observation space {space} is not supported; turn it into a Box or a Discrete, or a Dict or "
        "Tuple of those, with gymnasium.wrappers.TransformObservation.",
    )
    if isinstance(space, gym.spaces.Box) and len(space.shape) >= 2 and space.is_bounded():
        shape, low, high = space.shape, float(space.low.min()), float(space.high.max())
        channels_last = len(shape) > 2 and shape[-1] < shape[-3]
        height, width = shape[-3:-1] if channels_last else shape[-2:]
        if min(height, width) >= 16 and (
            space.dtype == np.uint8 or (low, high) in ((0, 1), (0, 255), (-1, 1))
        ):
            return [part | {"image": [height, width], "channels_last": channels_last, "range": [low, high]}]
    return [part]


def encode(part: dict[str, Any], raw: Any, count: int, xp: Any = np) -> Any:
    x = xp.asarray(raw).reshape(count, *part["shape"])
    if "image" in part:
        low, high = part["range"]
        if x.dtype != np.uint8 or (low, high) != (0, 255):
            if xp is np and np.isnan(x).any():  # uint8 would hide it from the check on the loss
                raise FloatingPointError("the env gave an image with NaN in it; mend the env.")
            x = xp.clip(xp.rint((x - low) * (255 / (high - low))), 0, 255).astype(np.uint8)
        return (xp.moveaxis(x, -1, -3) if part["channels_last"] else x).reshape(count, -1, *part["image"])
    if "sizes" in part:
        columns = (x - np.asarray(part["start"])).reshape(count, -1).T
        x = xp.concatenate([c[:, None] == np.arange(n) for c, n in zip(columns, part["sizes"])], axis=1)
    return x.reshape(count, -1).astype(np.float32)


class Step(NamedTuple):
    """One real transition in each env. An env whose episode ended has been reset already."""

    obs: Array  # to act on next
    final_obs: Array  # what the action led to: differs from `obs` only where an episode ended
    reward: Array
    terminated: Array
    truncated: Array


def seed_for(seed: int, purpose: str, index: int, start: int = 0) -> int:
    """A hash, so that no two runs, envs or restarts share a stream, as they do with seed + index."""
    entropy = np.random.SeedSequence([seed, index, start, *purpose.encode()])
    return int(entropy.generate_state(1)[0] >> 1)


@contextlib.contextmanager
def deferred(name: str) -> Iterator[None]:
    """Within the block, `import name` gives a stand-in that imports the real module on its first use."""

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def real(attribute: str) -> Any:
        withdraw()
        return getattr(importlib.import_module(name), attribute)

    stand_in = types.ModuleType(name)
    vars(stand_in)["__getattr__"] = real
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        withdraw()


def import_envpool() -> Any:
    import envpool  # late: a saved policy loads where no simulator is installed

    warnings.filterwarnings("ignore", ".*precision lowered by casting")  # about envpool's own spaces
    return envpool


def is_host_env(name: str) -> bool:
    atari = re.search("^ALE/|NoFrameskip", name)
    return bool(atari) or name in gym.registry or name in import_envpool().list_all_envs()


def unknown_env(env_id: str, known: Iterable[str]) -> UsageError:
    def stem(name: str) -> str:  # ALE/Pong-v5, PongNoFrameskip-v4 and pong are all the same game
        return re.sub(r"^ale/|noframeskip|deterministic|-ram|-v\d+$|[\W_]", "", name.lower())

    by_stem = {stem(name): name for name in sorted(known)}
    near = [by_stem[s] for s in difflib.get_close_matches(stem(env_id), by_stem, 3, 0.7)]
    cure = f"Did you mean {' or '.join(near)}?" if near else "For an env of your own, write module:name."
    return UsageError(f"unknown --env-id {env_id!r}. {cure}")


def import_user_module(name: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    require(all(map(str.isidentifier, name.split("."))), f"{name!r} in --env-id must be a module's name.")
    try:
        return importlib.import_module(name)
    except ImportError as error:
        cure = "Put the module in the working folder or on PYTHONPATH, and install what it needs."
        if (package := (error.name or "").split(".")[0]) in ENV_PACKAGES:
            cure = f"Install it with: pip install {package}"
        elif package == __name__:
            cure = (
                f"The script has its own {package}.py; rename yours, or start it with the cleanpod command."
            )
        raise UsageError(f"cannot import {name!r} for --env-id: {error}. {cure}") from None


def make_env(env_id: str, kwargs: dict[str, Any], render: bool, **make_options: Any) -> Any:
    """What the user's function, or else `gymnasium.make` with `make_options`, gives for an id."""
    module, _, name = env_id.rpartition(":")
    user = import_user_module(module) if module else None
    make = getattr(user, name, None)
    if not callable(make):
        if name not in gym.registry:
            raise unknown_env(name, [*gym.registry, *(n for n in dir(user) if user and n[0] != "_")])
        make = functools.partial(gym.make, name, **make_options)
    options = inspect.signature(make).parameters
    if render and ("render_mode" in options or any(p.kind == p.VAR_KEYWORD for p in options.values())):
        kwargs = kwargs | {"render_mode": "rgb_array"}
    return make(**kwargs)


@contextlib.contextmanager
def making(env_id: str) -> Iterator[None]:
    """Turns the errors that bad options cause in an env's constructor into a message."""
    try:
        yield
    except (TypeError, ValueError, ImportError, gym.error.Error) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"cannot make {env_id}: {error}\nCheck --env-id and --env-kwargs.") from None


def resolve_env(args: Any, atari_kwargs: dict[str, Any]) -> Spaces:
    """Checks that the env can be made, and settles `args.env_backend` and `args.env_kwargs` in place."""
    pooled = [] if ":" in args.env_id or args.env_backend == "gymnasium" else import_envpool().list_all_envs()
    if args.env_backend == "auto":
        args.env_backend = "envpool" if args.env_id in pooled else "gymnasium"
    if args.env_backend == "envpool":
        require(":" not in args.env_id, "envpool cannot run an env of your own; leave out --env-backend.")
        if args.env_id not in pooled:
            raise unknown_env(args.env_id, pooled)
        with making(args.env_id):
            options = import_envpool().make_spec(args.env_id).config._asdict()
        require(options["max_num_players"] == 1, f"{args.env_id} has several players; choose another env.")
        allowed = sorted(set(options) - {"num_envs", "batch_size", "seed", "env_seed", "max_num_players"})
        other = " For Gymnasium's options, add --env-backend gymnasium." * (args.env_id in gym.registry)
        for key, value in args.env_kwargs.items():
            require(key in allowed, f"--env-kwargs: {key!r} is none of {', '.join(allowed)}.{other}")
            fits = isinstance(value, str) == isinstance(options[key], str)
            require(fits, f"--env-kwargs: {key} is {value!r}; give a value like {options[key]!r}.")
        if "episodic_life" in options:
            args.env_kwargs = atari_kwargs | args.env_kwargs
    elif ":" not in args.env_id and args.env_id not in gym.registry:
        raise unknown_env(args.env_id, [*pooled, *gym.registry])
    with making(args.env_id), contextlib.closing(Envs(args, [0])) as envs:
        spaces = envs.spaces
        for env in envs.envs:
            warn_of_normalisers(env)
    if args.capture_video:
        require_rendering(args, Envs)
    return spaces


def warn_of_normalisers(env: gym.Env) -> None:
    while isinstance(env, gym.Wrapper):
        if getattr(env, "update_running_mean", False):
            print(
                f"warning: {type(env).__name__} keeps statistics that no checkpoint holds and that start "
                "anew in each evaluation, so scores will be wrong. Drop it; see the --norm flags in --help.",
                file=sys.stderr,
            )
        env = env.env


def require_rendering(args: Any, make_envs: Any) -> None:
    problem = ""
    if getattr(args, "env_backend", "") == "envpool":  # in a process: without OpenGL, MuJoCo exits outright
        code = "import envpool, sys; pool = envpool.make(sys.argv[1], 'gymnasium', render_mode='rgb_array')"
        code += "; pool.reset(); pool.render()"
        probe = subprocess.run(
            [sys.executable, "-P", "-c", code, args.env_id], capture_output=True, text=True
        )
        if probe.returncode:
            problem = (probe.stderr.strip() or "it needs OpenGL").splitlines()[-1]
    else:
        try:
            with contextlib.closing(make_envs(args, [0], render=True)) as envs:
                envs.reset()
                problem = "" if np.ndim(envs.render()) == 3 else "render() gave no RGB image"
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
    cure = 'Make render_mode="rgb_array" work, or leave out --capture-video.'
    require(not problem, f"{args.env_id} cannot render here ({problem}). {cure}")


class Tally:
    """The returns and lengths of the episodes in a batch of envs."""

    def __init__(self, count: int) -> None:
        self.ids = np.arange(count, dtype=np.int32)  # of the envs that are still stepped, one per row
        self.returns, self.lengths = np.zeros(count), np.zeros(count, int)
        self.episodes: list[dict[str, float]] = []  # the ended ones: whole games, with unclipped returns

    def end_episode(self, row: int, info: dict[str, Any]) -> None:
        own = {f"env/{key}": float(x) for key, x in info.items() if isinstance(x, numbers.Real | np.bool_)}
        episode = {"charts/episodic_return": self.returns[row], "charts/episodic_length": self.lengths[row]}
        self.episodes.append(episode | own)
        self.returns[row] = self.lengths[row] = 0

    def retire_finished(self) -> np.ndarray:
        """Stops stepping the envs whose episode has just ended. Returns the mask of the rows that go on."""
        going = self.lengths > 0
        self.ids, self.returns, self.lengths = self.ids[going], self.returns[going], self.lengths[going]
        return going

    def scores(self) -> dict[str, float]:
        """Of an evaluation. Envs that were not retired count with what they have earned so far."""
        returns = [*self.returns, *(episode["charts/episodic_return"] for episode in self.episodes)]
        lengths = [*self.lengths, *(episode["charts/episodic_length"] for episode in self.episodes)]
        return {"eval/return": fmean(returns), "eval/length": fmean(lengths), "eval/cut_off": len(self.ids)}


class Envs(Tally):
    """A batch of envpool or Gymnasium envs, one per seed, that never shows an autoreset's filler step."""

    def __init__(self, args: Any, seeds: Sequence[int], render: bool = False) -> None:
        super().__init__(len(seeds))
        self.seeds = list(seeds)
        self.pool: Any = None
        self.envs: list[gym.Env] = []
        if args.env_backend == "envpool":
            envpool = import_envpool()
            options = {
                "num_envs": len(seeds),
                "seed": self.seeds,
                "render_mode": "rgb_array" if render else None,
            }
            if "classic_control" in type(envpool.make_spec(args.env_id)).__mro__[1].__module__:
                options["num_threads"] = 1  # waking a second thread takes longer than these envs' steps
            self.pool = envpool.make(args.env_id, "gymnasium", **(options | args.env_kwargs))
            self.atari, self.keys = "episodic_life" in self.pool.config, self.pool._state_keys
            self.action_dtype = self.pool.spec.action_array_spec["action"].dtype
        else:
            self.envs = [make_env(args.env_id, args.env_kwargs, render and i == 0) for i in self.ids]
            problem = f"{args.env_id} gave {type(self.envs[0]).__name__}; it must give one gymnasium.Env."
            require(isinstance(self.envs[0], gym.Env), problem)
        first = self.envs[0] if self.envs else self.pool
        self.spaces = Spaces.of(first.observation_space, first.action_space)
        self.fps = first.metadata.get("render_fps") or 30

    def reset(self) -> np.ndarray:
        if self.envs:
            return np.concatenate(
                [self.spaces.observe(e.reset(seed=s)[0]) for e, s in zip(self.envs, self.seeds)]
            )
        return self.spaces.observe(self.pool.reset()[0], len(self.ids))

    def step(self, actions: np.ndarray) -> Step:
        actions = self.spaces.env_actions(actions)
        return self.step_gymnasium(actions) if self.envs else self.step_envpool(actions)

    def step_envpool(self, actions: np.ndarray) -> Step:
        final_obs, out = self.exchange(actions, self.ids)
        obs, done, truncated = final_obs, out["done"], out["trunc"]
        self.returns += out["info:reward" if self.atari else "reward"]
        self.lengths += 1
        (ended,) = done.nonzero()
        if len(ended):
            # The next step of an ended env is its reset. (`reset` would restart a game after a lost life.)
            obs = final_obs.copy()
            obs[ended] = self.exchange(actions[ended], self.ids[ended])[0]
            for row in ended.tolist():
                if not self.atari or out["info:terminated"][row] or truncated[row]:
                    self.end_episode(row, {})
        return Step(obs, final_obs, out["reward"], done > truncated, truncated)

    def exchange(self, actions: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """`pool.step` without its Python layer, which takes longer than a small env does."""
        self.pool._send([ids, ids, np.ascontiguousarray(actions, self.action_dtype)])
        out = dict(zip(self.keys, arrays := self.pool._recv()))
        raw = out["obs"] if "obs" in out else self.pool._to(arrays, False, True)[0]
        return self.spaces.observe(raw, len(ids)), out

    def step_gymnasium(self, actions: np.ndarray) -> Step:
        rows = []
        for row, action in enumerate(actions.tolist() if self.spaces.discrete else actions):
            env = self.envs[self.ids[row]]
            raw, reward, terminated, truncated, info = env.step(action)
            obs = final_obs = self.spaces.observe(raw)[0]  # a copy: reset may write into `raw`
            reward = np.asarray(reward).item()
            self.returns[row] += reward
            self.lengths[row] += 1
            if terminated or truncated:
                self.end_episode(row, info)
                obs = self.spaces.observe(env.reset()[0])[0]
            rows.append((obs, final_obs, np.float32(reward), bool(terminated), bool(truncated)))
        return Step(*map(np.array, zip(*rows)))

    def render(self) -> Any:
        """A picture of the first env."""
        return self.envs[0].render() if self.envs else self.pool.render(0)[0]

    def close(self) -> None:
        for env in self.envs:
            env.close()
        self.pool = None  # envpool's threads end with its last reference


class Video:
    """An H.264 file that browsers play, written frame by frame."""

    def __init__(self, path: Path, fps: float) -> None:
        self.path, self.fps = path.absolute(), fps
        self.writer: Any = None

    def add(self, frame: np.ndarray) -> None:
        if self.writer is None:
            import imageio_ffmpeg

            warnings.filterwarnings("ignore", "os.fork")  # JAX's; ffmpeg replaces the forked copy at once
            self.path.parent.mkdir(exist_ok=True)
            options = {"fps": self.fps, "macro_block_size": 2, "ffmpeg_log_level": "error"}
            self.writer = imageio_ffmpeg.write_frames(str(self.path), frame.shape[1::-1], **options)
            self.writer.send(None)
        self.writer.send(np.ascontiguousarray(frame, np.uint8))

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()


# ---------------------------------------------------------------------------------------- Saved runs


class SaveError(OSError):
    """The run folder could not be written."""


class Result(NamedTuple):
    run_dir: Path
    steps: int
    eval_returns: list[float]  # the mean return of each evaluation, oldest first


class Checkpoint(NamedTuple):
    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def restore(self, template: T) -> T:
        """The saved state, in the structure of `template`."""
        wanted = named_leaves(template)
        for name in sorted(wanted.keys() | self.arrays.keys()):
            saved, needed = (x[name].shape if name in x else "absent" for x in (self.arrays, wanted))
            require(
                saved == needed,
                f"these flags change the saved shape of {name} from {saved} to {needed}; leave out "
                "those that change the network, the normalisers or the env, or start a new run.",
            )
        return jax.tree.unflatten(jax.tree.structure(template), [self.arrays[name] for name in wanted])


def named_leaves(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(".partial")
    try:
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise SaveError(f"cannot write {path}: {error.strerror}. Make room, then use --resume.") from None


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(value, indent=2, default=plain).encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_object(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Give the folder of a run.") from None
    except ValueError:
        raise UsageError(f"{path} is not a JSON object; mend it or restore it from a copy.") from None


def read_info(folder: Path, script: str) -> dict[str, Any]:
    """`run.json`, once it is clear that this script can open the folder."""
    info = read_json(folder / "run.json")
    require(
        info.get("format") == FORMAT,
        f"{folder} has format {info.get('format')}; upgrade cleanpod to open it.",
    )
    owner = info.get("script")
    require(owner == Path(script).stem, f"{folder} is a run of {owner}.py; open it with that script.")
    return info


def checkpoint_files(folder: Path) -> dict[int, Path]:
    """By step, newest first."""
    files = {int(p.stem[5:]): p for p in folder.glob("checkpoints/step_*.npz") if p.stem[5:].isdecimal()}
    return dict(sorted(files.items(), reverse=True))


def first_intact(files: Iterable[Path]) -> Checkpoint:
    for file in files:
        try:
            with np.load(file, allow_pickle=False) as archive:  # a zip file: reading checks each CRC
                arrays = dict(archive)
            checkpoint = Checkpoint(json.loads(arrays.pop("meta").item()), arrays)
            assert sorted(arrays) == checkpoint.meta["arrays"], "arrays are missing"
            return checkpoint
        except Exception as error:
            print(f"warning: {file} is damaged ({error}); trying the one before.", file=sys.stderr)
    raise UsageError(
        "the run has no such checkpoint that loads; restore one from a copy, or start a new run."
    )


def load_checkpoint(folder: str | Path, script: str, best: bool = False) -> Checkpoint:
    """The newest checkpoint that loads, or the one with the best evaluation."""
    read_info(Path(folder), script)
    files = checkpoint_files(Path(folder))
    require(files, f"{folder} has no checkpoint yet; train it further with --resume.")
    latest = first_intact(files.values())
    if not best:
        return latest
    ranked = sorted(latest.meta["evaluations"], key=lambda step_and_return: -step_and_return[1])
    require(ranked, f"{folder} was never evaluated, so it has no best policy; leave out --best.")
    return first_intact(files[step] for step, _ in ranked if step in files)


def layout_of(arrays: Mapping[str, np.ndarray]) -> bytes:
    return json.dumps({name: [x.shape, x.dtype.descr] for name, x in arrays.items()}).encode()


def save_replay(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """In pieces, so that loading needs no second copy in memory and blank rows need no disk."""
    pieces: dict[str, Any] = {"layout": layout_of(arrays)}
    for name, x in arrays.items():
        rows = max(1, 2**22 * len(x) // x.nbytes)
        for start in range(0, len(x), rows):
            if x[start : start + rows].view(np.uint8).any():
                pieces[f"{name}/{start}"] = x[start : start + rows]
    with replacing(path) as file:
        np.savez(file, **pieces)


def load_replay(path: Path, arrays: Mapping[str, np.ndarray]) -> bool:
    """Fills blank `arrays` in place. If the file is damaged, says so and leaves them blank."""
    filled = []
    try:
        with np.load(path, allow_pickle=False) as archive:
            require(
                archive["layout"].item() == layout_of(arrays),
                f"these flags change the shape of the replay in {path}; leave out those that do "
                "(such as --buffer-size and --num-envs), or delete that file to have replay refilled.",
            )
            for key in set(archive) - {"layout"}:
                (name, start), piece = key.split("/"), archive[key]
                filled.append(arrays[name][int(start) : int(start) + len(piece)])
                filled[-1][:] = piece
        return True
    except UsageError:
        raise
    except Exception as error:
        print(f"warning: {path} is damaged ({error}).", file=sys.stderr)
        for rows in filled:
            rows[:] = 0
        return False


def args_from(cls: Any, saved: dict[str, Any]) -> Any:
    """The dataclass `cls` from JSON. Flags that a fork has since added or dropped do no harm."""
    known = {field.name for field in dataclasses.fields(cls)} - LAUNCH_FLAGS
    return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in saved.items() if k in known})


def safe_to_import(env_id: str, folder: Path) -> bool:
    """Whether a saved env id runs only code that the user had already, and none that came with `folder`."""
    module, _, name = env_id.rpartition(":")
    if not module:
        return True
    names = module.split(".")
    if name.isidentifier() or names[0] in sys.stdlib_module_names or any(n[:1] in "_" for n in names):
        return False
    spec = importlib.util.find_spec(names[0])
    places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
    for place in (Path(p).resolve() for p in [*places, names[0]]):  # the working folder is searched too
        if place.is_relative_to(folder.resolve()) or folder.resolve().is_relative_to(place):
            return False
    return True


def with_saved_flags(args: T, script: str) -> T:
    """A copy of `args`. If they name a saved run, its flags fill in for those that were not given."""
    merged = from_leader(lambda: vars(merge_saved_flags(args, script)))
    launch = {name: getattr(args, name) for name in (LAUNCH_FLAGS - {"resume"}) & merged.keys()}
    return dataclasses.replace(args_from(type(args), merged), resume=merged["resume"], **launch)


def merge_saved_flags(args: T, script: str) -> T:
    new: Any = dataclasses.replace(args)  # type: ignore[type-var]
    modes = [flag(name) for name in ("resume", "evaluate", "auto_resume") if getattr(new, name)]
    require(len(modes) < 2, f"{' and '.join(modes)} exclude each other; give one.")
    require(new.run_dir or not new.auto_resume, "--auto-resume needs a fixed folder; add --run-dir DIR.")
    require(new.evaluate or not new.best, "--best picks the policy to play; add --evaluate DIR.")
    require(new.eval_episodes or not new.evaluate, "--evaluate needs --eval-episodes of at least 1.")
    if new.auto_resume and Path(new.run_dir, "args.json").exists():
        new.resume = new.run_dir
    new.exp_name = Path(script).stem if new.exp_name is AUTO else new.exp_name
    if not (new.resume or new.evaluate):
        return new
    folder = Path(new.resume or new.evaluate)
    require(
        Path(new.run_dir or folder) == folder, f"{modes[0]} works in the run's own folder; drop --run-dir."
    )
    read_info(folder, script)
    saved = args_from(type(args), read_json(folder / "args.json"))
    unset = vars(type(args)())  # in Python, a flag counts as given if it differs from its default
    given = getattr(args, "given_flags", {k for k in unset if getattr(args, k) != unset[k]})
    require(
        "env_id" in given or safe_to_import(saved.env_id, folder),
        f"this run's env is made by the code in {saved.env_id!r}, which a folder may not run by itself; "
        "if you trust it, give it again with --env-id.",
    )
    new.env_kwargs = saved.env_kwargs | new.env_kwargs
    if new.evaluate:  # what the run did beside training is no part of playing its policy
        saved.capture_video, saved.eval_episodes = False, saved.eval_episodes or new.eval_episodes
    return dataclasses.replace(saved, **{k: getattr(new, k) for k in given | (LAUNCH_FLAGS & unset.keys())})


def report(args: Any, step: int, scores: Mapping[str, float]) -> Result:
    """Prints the outcome of --evaluate."""
    print(f"policy of step {step:,}, {args.eval_episodes} episodes")
    for tag in sorted(scores, key=lambda tag: tag == "eval/return"):
        print(tag, float(scores[tag]))
    return Result(Path(args.evaluate), step, [float(scores["eval/return"])])


# ------------------------------------------------------------------------------------------ Live runs


class Logs:
    """The same scalars in `metrics.csv`, TensorBoard and, with --track, Weights & Biases."""

    def __init__(self, folder: Path, args: Any, run_id: str, keep: int) -> None:
        """Starts both files again from the first `keep` rows: later ones are of steps that were lost."""
        path, rows = folder / "metrics.csv", []
        if path.exists():
            with path.open(newline="", encoding="utf-8-sig") as old:
                rows = [row for row in itertools.islice(csv.reader(old), 1, keep + 1) if len(row) == 4]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([["step", "seconds", "tag", "value"], *rows])
        write_atomically(path, text.getvalue().encode())
        self.rows, self.csv = len(rows), path.open("a", newline="", encoding="utf-8")
        for stale in folder.glob("events.out.tfevents.*.cleanpod"):
            stale.unlink()
        self.events = RecordWriter((folder / f"events.out.tfevents.{int(time.time())}.cleanpod").open("xb"))
        flags = {k: v if isinstance(v, int | float | str) else str(v) for k, v in vars(args).items()}
        for event in (Event(file_version="brain.Event:2"), Event(summary=hparams_pb(flags))):
            event.wall_time = time.time()
            self.events.write(event.SerializeToString())
        began = time.time() - (float(rows[-1][1]) if rows else 0)
        for (step, seconds), group in itertools.groupby(rows, key=lambda row: row[:2]):
            self.write_event(int(step), began + float(seconds), {row[2]: float(row[3]) for row in group})
        self.wandb: Any = None
        if args.track:
            import wandb

            where = {
                "project": args.wandb_project_name,
                "entity": args.wandb_entity,
                "dir": folder.absolute(),
            }
            self.wandb = wandb.init(**where, id=run_id, resume="allow", name=folder.name, config=flags)
            self.wandb.define_metric("*", step_metric="global_step")

    def write(self, step: int, seconds: float, scalars: Mapping[str, float]) -> None:
        rows = [(step, f"{seconds:.3f}", tag, f"{value:.9g}") for tag, value in scalars.items()]
        csv.writer(self.csv, lineterminator="\n").writerows(rows)
        self.rows += len(rows)
        self.write_event(step, time.time(), scalars)
        self.csv.flush()
        self.events.flush()
        if self.wandb:
            self.wandb.log({"global_step": step, **scalars})

    def write_event(self, step: int, wall_time: float, scalars: Mapping[str, float]) -> None:
        event = Event(step=step, wall_time=wall_time)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self.events.write(event.SerializeToString())

    def close(self) -> None:
        for file in (self.csv, self.events):
            with contextlib.suppress(OSError):  # a full disk, which `write` has reported
                file.close()
        if self.wandb:
            self.wandb.finish()


class Run:
    """A run folder in use: its lock, logs, progress, checkpoints and the reasons to stop.

    `state` is the learner's state to begin from: the one passed in, or the saved one on a resume.
    `replay` names the arrays that --save-replay writes, and that a resume fills in.
    Leaving the `with` block after SIGINT or SIGTERM raises SystemExit(128 + signal).
    """

    def __init__(
        self, args: Any, script: str, state: Any, spaces: Any, replay: dict[str, np.ndarray] | None = None
    ) -> None:
        self.args, self.script, self.state = args, Path(script), state
        self.spaces, self.replay = spaces, replay
        self.step, self.saved_step, self.idle, self.leads = 0, 0, False, leads()
        self.signal = self.own_signal = 0  # the one that all processes know of, and the one sent to this
        self.evaluations: list[tuple[int, float]] = []  # (step, mean return)
        self.saved_evaluations = 0
        self.recent_return = math.nan
        self.waits: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=1000))  # the latest cycles'
        require(
            not args.track or importlib.util.find_spec("wandb"),
            "--track needs Weights & Biases; install it with: pip install wandb",
        )
        require(
            args.eval_episodes
            or (args.target_return is None and not args.patience and not args.capture_video),
            "--target-return, --patience and --capture-video rely on evaluation; raise --eval-episodes.",
        )

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            folder, self.step, self.evaluations, seconds = from_leader(lambda: self.open(stack))
            self.dir, self.state = Path(folder), multihost_utils.broadcast_one_to_all(self.state)
            self.first_step, self.timed_from = self.step, (self.step, time.monotonic())
            self.began, self.shown = time.monotonic() - seconds, -math.inf
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self.on_signal))
            self.cleanup = stack.pop_all()
        return self

    def open(self, stack: contextlib.ExitStack) -> tuple[Any, ...]:
        """In process 0. Returns what the others need to know."""
        self.dir = self.claim_folder(stack)
        meta = self.restore() if self.args.resume else {}
        self.idle = bool(self.finished) and not self.evaluation_due
        if not self.idle:
            if self.replay is not None and self.step:
                self.restore_replay(self.replay)
            self.logs = Logs(self.dir, self.args, self.write_settings(), meta.get("rows", 0))
            stack.callback(self.logs.close)
            print(f"resuming at step {self.step:,} in {self.dir}" if meta else f"run folder: {self.dir}")
        if self.args.num_processes > 1 and self.replay is not None and self.args.save_replay:
            print(
                "warning: a job of several processes saves no replay; a resume refills it.", file=sys.stderr
            )
        if (
            jax.default_backend() == "cpu"
            and shutil.which("nvidia-smi")
            and "JAX_PLATFORMS" not in os.environ
        ):
            print("hint: JAX does not see this machine's NVIDIA GPU; try: pip install 'jax[cuda12]'")
        return self.dir, self.step, self.evaluations, meta.get("seconds", 0)

    def __exit__(self, kind: type | None, *_: object) -> None:
        with self.cleanup:
            if kind is not None:
                return
            gather(None)  # no process leaves while process 0 still writes
        if self.signal:
            self.say(f"stopped at step {self.step:,}; go on with --resume {shlex.quote(str(self.dir))}")
            raise SystemExit(128 + self.signal)
        self.say(f"{'nothing to do: this run ' * self.idle}{self.finished}")

    def on_signal(self, number: int, _: object) -> None:
        if self.own_signal and number == signal.SIGINT:
            os._exit(128 + number)  # a second Ctrl-C; checkpoints are atomic, so this loses none
        self.own_signal = number
        if self.args.num_processes == 1:
            self.signal = number

    def exchange(self, value: Any) -> list[Any]:
        """`gather`, at which the processes also agree on whether to stop."""
        signals, values = zip(*gather([self.own_signal, value]))
        self.signal = max(self.signal, *signals)
        return list(values)

    def claim_folder(self, stack: contextlib.ExitStack) -> Path:
        args = self.args
        name = "__".join(
            re.sub(r"[^\w.-]", "_", str(x))[:80] for x in (args.env_id, args.exp_name, args.seed)
        )
        folder = Path(args.resume or args.run_dir or f"runs/{name}__{time.strftime('%Y%m%d-%H%M%S')}")
        try:
            if not (args.resume or args.run_dir):
                folder = make_new_folder(folder)
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise UsageError(f"{folder} is in use by a live run; stop that one first.") from None
        except OSError as error:
            raise UsageError(
                f"cannot write to {folder}: {error.strerror}; choose another --run-dir."
            ) from None
        taken = any((folder / file).exists() for file in ("args.json", "metrics.csv", "checkpoints"))
        require(
            args.resume or not taken, f"{folder} holds a run already; use --resume, or another --run-dir."
        )
        return folder

    def restore(self) -> dict[str, Any]:
        if not (files := checkpoint_files(self.dir)):
            return {}  # it was interrupted before its first checkpoint
        checkpoint = first_intact(files.values())
        self.state, meta = checkpoint.restore(self.state), checkpoint.meta
        self.step = self.saved_step = meta["step"]
        self.evaluations = [(step, score) for step, score in meta["evaluations"]]
        self.saved_evaluations = len(self.evaluations)
        for step, file in files.items():
            if step > self.step:
                file.replace(file.with_suffix(".damaged"))
        return meta

    def restore_replay(self, arrays: dict[str, np.ndarray]) -> None:
        path = self.dir / "replay.npz"
        if self.args.num_processes == 1 and path.exists() and load_replay(path, arrays):
            print(f"replay restored from {path}")
        else:
            print(f"no saved replay (--save-replay): refilling {self.args.learning_starts:,} steps first")

    def write_settings(self) -> str:
        """Writes what the run is made of, `args.json` last, which marks a run. Returns the run's id."""
        copy, source = self.dir / f"{self.script.name}.txt", self.script.read_bytes()
        if self.args.resume and copy.exists() and copy.read_bytes() != source:
            print(f"warning: {self.script.name} has changed since it was copied to {copy}.", file=sys.stderr)
        else:
            write_atomically(copy, source)
        if not self.args.resume:
            versions = {"python": sys.version.split()[0]}
            for package in ("jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "envpool", "gymnax"):
                with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                    versions[package] = importlib.metadata.version(package)
            info = {"format": FORMAT, "script": self.script.stem, "id": uuid.uuid4().hex}
            write_json(self.dir / "run.json", info | {"versions": versions})
        write_json(self.dir / "args.json", vars(self.args))
        return read_json(self.dir / "run.json")["id"]

    @property
    def finished(self) -> str:
        """Why training is over, or "" if it is not."""
        args, scores = self.args, [score for _, score in self.evaluations]
        if scores and args.target_return is not None and scores[-1] >= args.target_return:
            return f"stopped early at step {self.step:,}: reached --target-return {args.target_return:g}"
        if scores and args.patience and len(scores) - 1 - int(np.argmax(scores)) >= args.patience:
            return f"stopped early at step {self.step:,}: no new best within --patience {args.patience}"
        if self.step >= args.total_timesteps:
            return f"finished at step {self.step:,} of --total-timesteps {args.total_timesteps:,}"
        return ""

    def interval_passed(self, since: int, every: int) -> bool:
        return every > 0 and self.step // every > since // every

    @property
    def evaluation_due(self) -> bool:
        if not self.args.eval_episodes or self.signal:
            return False
        if not self.evaluations:
            return True
        last = self.evaluations[-1][0]
        return last < self.step and (bool(self.finished) or self.interval_passed(last, self.args.eval_every))

    @property
    def best_step(self) -> int | None:
        return max(self.evaluations, key=lambda e: e[1])[0] if self.evaluations else None

    @property
    def checkpoint_due(self) -> bool:
        new_best = self.best_step == self.step
        return new_best or self.interval_passed(self.saved_step, self.args.checkpoint_every)

    @property
    def result(self) -> Result:
        return Result(self.dir, self.step, [score for _, score in self.evaluations])

    def require_finite(self, steps: int, rollout: Any) -> None:
        """For a rollout of `steps` that no loss has seen yet."""
        for name, x in rollout._asdict().items():
            if x.dtype.kind == "f" and not np.isfinite(x).all():
                raise FloatingPointError(
                    f"the rollout's {name} has nan or inf at step {self.step + steps}; the checkpoints "
                    "before it are kept. Look for them in the env's observations and rewards."
                )

    def log_cycle(
        self, steps: int, scalars: Mapping[str, Any], episodes: Iterable[Mapping[str, float]] = ()
    ) -> None:
        """Counts `steps` more env steps. Raises first if a loss is not finite."""
        row = {tag: float(value) for tag, value in scalars.items()}
        for tag, value in row.items():
            if tag.startswith("losses/") and not math.isfinite(value):
                raise FloatingPointError(
                    f"{tag} is {value} at step {self.step + steps}; the checkpoints before it are kept. Look "
                    "for NaN or inf in the env's observations and rewards, or lower --learning-rate."
                )
            if tag.startswith("time/"):
                self.waits[tag].append(value)
        self.step, rows = self.step + steps, self.logs.rows if self.leads else 0
        try:
            self.record_cycle(steps, row, episodes)
        except BaseException:  # the caller still holds the state of before this cycle, and will save it
            self.step -= steps
            if self.leads:
                self.logs.rows = rows
            raise

    def record_cycle(
        self, steps: int, row: dict[str, float], episodes: Iterable[Mapping[str, float]]
    ) -> None:
        sums, counts = Counter[str](), Counter[str]()
        for episode in episodes:
            sums.update(episode)
            counts.update(episode.keys())
        shares = self.exchange([sums, counts])
        for tag in dict.fromkeys(tag for own_sums, _ in shares for tag in own_sums):
            row[tag] = sum(s.get(tag, 0) for s, _ in shares) / sum(c.get(tag, 0) for _, c in shares)
        row["charts/SPS"] = (self.step - self.timed_from[0]) / (time.monotonic() - self.timed_from[1])
        if self.step - steps == self.first_step:  # the first cycle compiles, so it is no guide
            self.timed_from = self.step, time.monotonic()
        self.recent_return = row.get("charts/episodic_return", self.recent_return)
        self.log(row)
        self.show_progress(row["charts/SPS"])

    def log_evaluation(self, scores: Mapping[str, float]) -> None:
        """Takes the scores from process 0."""
        scores = self.exchange(scores)[0]
        if not self.signal:  # which cuts an evaluation short
            self.log({tag: float(value) for tag, value in scores.items()})
            self.evaluations.append((self.step, float(scores["eval/return"])))
            cut = f" ({n:g} episodes cut off by --eval-max-steps)" if (n := scores["eval/cut_off"]) else ""
            self.say(f"step {self.step:,}: eval/return {scores['eval/return']:.6g}{cut}")

    def log(self, scalars: Mapping[str, float]) -> None:
        try:
            if self.leads:
                self.logs.write(self.step, time.monotonic() - self.began, scalars)
        except OSError as error:
            raise SaveError(
                f"cannot write to {self.dir}: {error.strerror}. Make room, then use --resume."
            ) from None

    def show_progress(self, speed: float) -> None:
        """A bar on a terminal; elsewhere a plain line now and then."""
        terminal, total = sys.stdout.isatty(), max(self.args.total_timesteps, self.step)
        if self.leads and (time.monotonic() - self.shown >= (0.2 if terminal else 15) or self.step == total):
            self.shown = time.monotonic()
            score = "-" if math.isnan(self.recent_return) else f"{self.recent_return:.1f}"
            left = tqdm.format_interval((total - self.step) / speed)
            line = f"step {self.step:,}/{total:,}  return {score}  {speed:,.0f} steps/s  {left} left"
            if terminal:
                width = shutil.get_terminal_size().columns - 1
                layout = "{percentage:3.0f}%|{bar}| " + line
                line = "\r" + tqdm.format_meter(self.step, total, 0, width, bar_format=layout)
            print(line, end="" if terminal else "\n", flush=True)

    def say(self, message: str) -> None:
        """Prints a line without garbling the progress bar."""
        if self.leads:
            print("\r\033[K" * sys.stdout.isatty() + message, flush=True)

    def save(self, state: Any) -> None:
        """Writes a checkpoint, unless this very one exists, and drops all but the latest few and the best."""
        if not self.leads or (self.step, len(self.evaluations)) == (self.saved_step, self.saved_evaluations):
            return
        arrays = jax.device_get(named_leaves(state))
        meta = {"format": FORMAT, "step": self.step, "seconds": time.monotonic() - self.began}
        meta |= {"rows": self.logs.rows, "evaluations": self.evaluations, "arrays": sorted(arrays)}
        meta |= {"args": vars(self.args), "spaces": dataclasses.asdict(self.spaces)}
        np.savez(buffer := io.BytesIO(), meta=json.dumps(meta, default=plain).encode(), **arrays)
        os.fsync(self.logs.csv.fileno())
        (self.dir / "checkpoints").mkdir(exist_ok=True)
        write_atomically(self.dir / f"checkpoints/step_{self.step:012d}.npz", buffer.getvalue())
        self.saved_step, self.saved_evaluations = self.step, len(self.evaluations)
        for step, file in list(checkpoint_files(self.dir).items())[KEPT_CHECKPOINTS:]:
            if step != self.best_step:
                file.unlink()
        if self.replay and self.args.save_replay and self.args.num_processes == 1:
            save_replay(self.dir / "replay.npz", self.replay)


def make_new_folder(path: Path) -> Path:
    """`path`, or `path-2` and so on if another run began in the same second."""
    folder, number = path, 1
    while True:
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            folder = path.with_name(f"{path.name}-{(number := number + 1)}")


def plain(value: Any) -> Any:
    """For JSON: the NumPy numbers and paths that a sweep may put in `Args`."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)
