"""Refuses sizes that do not divide among the devices, or that the memory could not hold."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from . import flags, utils

MOST_HOST_ENVS = 100_000


def require_multiple(name: str, value: int, divisor: int, reason: str) -> None:
    below = value // divisor * divisor
    nearest = f"{below} or {below + divisor}" if below else divisor
    message = f"{flags.flag(name)} {value} must be a multiple of {divisor} ({reason}); try {nearest}."
    utils.require(value == below, message)


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    """Of this process's control group and those above it, as a container or SLURM's --mem sets them."""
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


def require_memory(size: float, what: str, cure: str, share: float = 1) -> None:
    limit = memory_limit()
    message = f"{what} would take {size / 1e9:,.1f} GB, of {limit / 1e9:.1f} GB here; {cure}."
    utils.require(size < share * limit, message)


def require_replay_fits(args: Any, step_bytes: float) -> float:
    """Returns its size in bytes. A fifth of the memory is left for all else."""
    step_bytes /= args.num_processes  # each holds its share
    size, fitting = args.buffer_size * step_bytes, int(0.8 * memory_limit() / step_bytes)
    fitting -= fitting % 10 ** (len(str(fitting)) - 2)
    require_memory(
        size, f"a replay of {args.buffer_size:,} steps", f"--buffer-size {fitting:.0f} would fit", 0.8
    )
    return size


def require_replay(args: Any, size: float) -> None:
    require_replay_fits(args, size * args.num_processes / args.buffer_size)
    print(f"replay: {args.buffer_size // args.num_processes:,} steps in {size / 1e9:.2f} GB")


def require_large_buffer(args: Any) -> None:
    sample = (
        2 * (args.burn_in + args.sequence_length + args.n_step) if hasattr(args, "burn_in") else args.n_step
    )
    least = max(args.learning_starts, args.batch_size, args.num_envs * max(args.num_steps, sample))
    reason = "it must hold the warm-up (--learning-starts), a batch, a rollout and a sample from each env"
    utils.require(
        args.buffer_size >= least, f"--buffer-size {args.buffer_size}: {reason}; give {least} or more."
    )


def require_even_shares(args: Any) -> None:
    devices = args.num_processes * len(args.learner_device_ids)
    learners = devices // math.gcd(devices, getattr(args, "num_seeds", 1))  # seeds are shared out first
    threads = args.num_processes * len(args.actor_device_ids) * args.num_actor_threads if on_host(args) else 1
    if hasattr(args, "updates_per_step"):
        require_multiple("num_envs", args.num_envs, threads, f"{threads} actor thread(s) share them")
        require_multiple("batch_size", args.batch_size, learners, f"{learners} learner device(s) share it")
        return
    reason = f"{threads} actor thread(s) and " if on_host(args) else ""
    reason += f"{learners} learner device(s) share them"
    require_multiple("num_envs", args.num_envs, math.lcm(threads, learners), reason)
    if minibatches := getattr(args, "num_minibatches", 0):
        shares = minibatches * learners
        if hasattr(args, "cell"):
            reason = f"{minibatches} minibatches of whole sequences on {learners} device(s)"
            require_multiple("num_envs", args.num_envs, math.lcm(threads, shares), reason)
        reason = f"for {args.num_envs} envs to fill {minibatches} minibatches on {learners} device(s)"
        require_multiple("num_steps", args.num_steps, shares // math.gcd(shares, args.num_envs), reason)
        cure = "a minibatch of one step has no spread; lower --num-minibatches, or use --no-norm-adv."
        utils.require(
            args.num_envs * args.num_steps > minibatches or not getattr(args, "norm_adv", False), cure
        )


def require_flags_suit_env(args: Any, spaces: Any) -> None:
    if hasattr(args, "cross_q"):
        utils.require(
            not spaces.pixels or args.preset != "fast", "--preset fast is for vectors; leave it out."
        )
        cure = "--preset strong and --cross-q are for vectors and continuous actions; leave them out."
        utils.require(spaces.kind == "continuous" or not (args.cross_q or args.preset == "strong"), cure)
    if getattr(args, "motion_gain", 0):
        cure = "--preset fast and --motion-gain are for an image with no vector beside it; leave them out."
        utils.require(spaces.pixels and not spaces.packing, cure)
    if spaces.kind == "pixels" and getattr(args, "norm_obs", False):
        packing = getattr(spaces, "packing", None)
        is_alone = hasattr(args, "shared_torso") and not (
            packing and (packing.mask_size or packing.vector_size)
        )
        cure = "--norm-obs is for vectors, or in PPO for an image with no vector or mask; use --no-norm-obs."
        utils.require(is_alone, cure)
    if spaces.discrete and hasattr(args, "target_entropy_scale"):
        flags.require_range(args, "target_entropy_scale", 0, 1)  # no policy has more than the uniform one
    if hasattr(args, "sequence_stride"):
        flags.require_range(args, "sequence_stride", 1, args.sequence_length)  # or steps would be skipped


def on_host(args: Any) -> bool:
    return hasattr(args, "num_actor_threads")


def env_bytes(args: Any) -> float:
    """Of one host env, as measured. What the user's own simulator takes cannot be known."""
    if getattr(args, "env_backend", "") != "envpool":
        return 2e4
    family = utils.extra("env_ids").family(args.env_id)
    return {"atari": 1.2e6, "classic_control": 1e4, "toy_text": 1e4}.get(family, 0.8e6)


def needs(args: Any, spaces: Any, state: Any, batch: int) -> Iterator[tuple[float, str, str]]:
    """Rough bytes, what takes them, and the flags to lower. `batch` counts the steps in one update."""
    shapes, seeds = utils.named_leaves(state), getattr(args, "num_seeds", 1)
    copies = seeds * len(getattr(spaces, "agents", "1"))  # of the network's work for each step
    step_bytes, steps = (
        spaces.blank_obs.nbytes + 64 * copies,
        args.num_envs * args.num_steps / args.num_processes,
    )
    if on_host(args):
        playing = min(args.eval_episodes, getattr(args, "eval_envs", math.inf))
        envs = playing + (0 if args.evaluate else args.num_envs // args.num_processes)
        yield envs * (env_bytes(args) + 8 * step_bytes), "the envs", "--num-envs or --eval-envs"
    else:  # a rollout holds a first state and the network's features for every step
        env_size = sum(x.size for name, x in shapes.items() if name.startswith("actors/")) / args.num_envs
        drawn = utils.extra("jax_envs").open_env(args, True).resets_drawn if "/" in args.env_id else 0
        step_bytes += 4 * env_size * (drawn or args.num_steps) / args.num_steps + 2 * seeds * sum(
            args.hidden_sizes
        )
    if args.evaluate:
        return
    first = "--num-seeds, " if seeds > 1 else ""
    size = steps * (5 * step_bytes + 16 * seeds * getattr(args, "update_epochs", 0))
    yield size, "a rollout and its copies", f"{first}--num-envs or --num-steps"
    if hasattr(args, "updates_per_step"):
        sampled = math.ceil(steps * args.updates_per_step) * batch
        size = sampled * (3 * step_bytes + (0 if hasattr(args, "burn_in") else 64 * args.n_step))
        yield size, "a cycle's batches", "--batch-size, --updates-per-step or --num-steps"
    own = [
        x for name, x in shapes.items() if name.endswith("bias") and not re.search("opt_state|target", name)
    ]
    units = sum(x.shape[-1] for x in own)
    size = 3 * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    widths = "--hidden-sizes or --recurrent-size" if hasattr(args, "recurrent_size") else "--hidden-sizes"
    yield size, "the network", f"{first}{widths}"
    size = batch * (12 * units * copies + 16 * seeds * spaces.blank_obs.size) / args.num_processes
    yield (
        size,
        "an update",
        f"{first}{'--batch-size' if hasattr(args, 'batch_size') else '--num-envs'} or {widths}",
    )


def check(args: Any, spaces: Any, state: Any, batch: int) -> None:
    require_flags_suit_env(args, spaces)
    if not args.evaluate:
        require_even_shares(args)
        if hasattr(args, "buffer_size"):
            require_large_buffer(args)
    if on_host(args):
        flags.require_range(args, "num_envs", 1, MOST_HOST_ENVS * args.num_processes)
    if parts := list(needs(args, spaces, state, batch)):
        _, what, names = max(parts)
        require_memory(sum(size for size, _, _ in parts), f"this run, above all {what},", f"lower {names}")
