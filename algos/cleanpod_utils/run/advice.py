"""What a run tells of its layout at the start, of what is wrong with it, and of what limited it."""

import math
import os
import shutil
import sys
from typing import NoReturn

import jax

from ..arrays import Tree, first_not_finite, named_leaves
from ..envs import watch
from ..flags.declared import BaseArgs, CnnArgs, HostArgs, RunArgs


def layout(args: BaseArgs) -> list[str]:
    lines = []
    if isinstance(args, RunArgs) and args.learner_device_ids:
        lines.append(f"learner: {[jax.local_devices()[i] for i in args.learner_device_ids]}")
    if isinstance(args, HostArgs) and args.actor_device_ids:
        homes = [
            jax.local_devices(backend="cpu" if args.cpu_actors else None)[i] for i in args.actor_device_ids
        ]
        threads = f"{args.num_actor_threads} thread(s) on each of {homes}"
        lines.append(f"actors: {args.num_envs} envs, {threads}, policy lag {args.policy_lag}")
    if isinstance(args, CnnArgs) and args.bfloat16 is not None:
        lines.append(f"the CNN trains in {'bfloat16' if args.bfloat16 else 'float32'}")
    is_default = isinstance(args, RunArgs) and args.preset == type(args).preset
    if jax.default_backend() == "gpu" and is_default and not args.resume:
        lines.append("hint: the defaults are sized for a CPU, and may leave this GPU idle; try --preset gpu")
    if jax.default_backend() == "cpu" and shutil.which("nvidia-smi") and "JAX_PLATFORMS" not in os.environ:
        cure = "on Windows it needs WSL2" if sys.platform == "win32" else "try: pip install 'jax[cuda12]'"
        lines.append(f"hint: JAX does not see this machine's NVIDIA GPU; {cure}")
    return lines


def bottleneck(args: HostArgs, actors_waited: float, learner_waited: float) -> str:
    """One line on which side limited the run, and what to try."""
    cures = ["--policy-lag 1"] if args.policy_lag == 0 else []
    if actors_waited > learner_waited:
        side = "the learner"
        cures += ["more --learner-device-ids", "fewer updates"]
    else:
        side = "the actors"
        cures += ["more --num-envs", "more --num-actor-threads"]
        if args.env_backend == "gymnasium" and not args.worker_processes:  # such envs hold the GIL
            threads = math.gcd(args.num_envs, os.cpu_count() or 1)
            cures.insert(0, f"--worker-processes --num-actor-threads {threads}")
    waits = f"each cycle, actors waited {actors_waited:.3f} s and the learner {learner_waited:.3f} s"
    if max(actors_waited, learner_waited) < 1.5 * min(actors_waited, learner_waited):
        side = "the actors and the learner alike"
        cures = ["separate devices for them"] if args.policy_lag else ["--policy-lag 1"]
    return f"limited by {side} ({waits}): try {' or '.join(cures[:2])}"


def why_no_learning(episodes_ended: bool, is_late: bool) -> list[str]:
    """By what the envs have given so far. `is_late` says that an episode should have ended by now."""
    seen = watch.WATCH
    findings = {
        "every reward has been the same, or every episode's sum of them": seen.is_constant(
            "reward", "return"
        ),
        "every observation has been the same": seen.is_constant("vector", "image"),
        "no episode has ended": is_late and not episodes_ended,
    }
    return [f"note: so far {text}; see docs/troubleshooting.md" for text, holds in findings.items() if holds]


def not_finite(problem: str, step: int) -> NoReturn:
    cause = (
        "Look for NaN, inf or huge numbers in the env's observations and rewards, or lower --learning-rate"
    )
    if watch.WATCH.culprit:
        cause = "Mend the env: it must give no NaN, inf or huge numbers"
        problem = f"the env gave {watch.WATCH.culprit}, so {problem}"
    raise FloatingPointError(f"{problem} at step {step}; the checkpoints before it are kept. {cause}.")


def require_finite(tree: Tree, what: str, step: int) -> None:
    if name := first_not_finite(named_leaves(tree)):
        not_finite(f"{what}'s {name} is not finite", step)
