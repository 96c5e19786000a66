"""Tells the user where a run computes, why it may not be learning, and where a NaN came from."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping
from typing import NoReturn

import jax
import numpy as np

from ..arrays import Tree, first_not_finite, named_leaves
from ..flags.declared import BaseArgs, CnnArgs, HostArgs, RunArgs


def layout(args: BaseArgs) -> list[str]:
    """Returns the start-up lines about devices and precision, with hints if a GPU goes unused."""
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
        hint = "on Windows it needs WSL2" if sys.platform == "win32" else "try: pip install 'jax[cuda12]'"
        lines.append(f"hint: JAX does not see this machine's NVIDIA GPU; {hint}")
    return lines


class Symptoms:
    """Notices the signs of an env that gives nothing to learn from."""

    def __init__(self) -> None:
        self.returns: set[tuple[float, ...]] = set()  # up to two different outcomes of an episode
        self.told: set[str] = set()

    def see(self, episodes: Iterable[Mapping[str, float]]) -> None:
        for scores in episodes if len(self.returns) < 2 else ():
            if returns := tuple(x for tag, x in scores.items() if re.match("(charts|agent)/.*_return$", tag)):
                self.returns.add(returns)

    def new_notes(self, state: Tree, is_late: bool) -> list[str]:
        """Returns the notes not yet given. `is_late` says that an episode should have ended by now."""
        if len(self.returns) > 1:
            return []
        spreads = [x for name, x in named_leaves(state).items() if name.endswith("obs_moments/var")]
        findings = {
            "every episode has had the same return": self.returns,
            "every observation has been the same": spreads and not np.any(spreads[0]),
            "no episode has ended": is_late and not self.returns,
        }
        new = [text for text, holds in findings.items() if holds and text not in self.told]
        self.told.update(new)
        return [f"note: so far {text}; see docs/troubleshooting.md" for text in new]


def bad_input_in(tree: Tree) -> str | None:
    """Returns the observation or reward that is not finite, in a rollout or in a state's normalisers."""
    for name, x in named_leaves(tree).items():
        if re.search("obs/vector|obs_moments/|return_moments/|reward$", name) and not np.isfinite(x).all():
            return f"observation {np.argwhere(~np.isfinite(x))[0, -1]}" if "obs" in name else "a reward"
    return None


def not_finite(problem: str, step: int, bad_input: str | None = None) -> NoReturn:
    hint = "Look for NaN, inf or huge numbers in the env's observations and rewards, or lower --learning-rate"
    if bad_input:
        hint = f"The env gave NaN, inf or a huge number as {bad_input}; fix that"
    raise FloatingPointError(f"{problem} at step {step}; the checkpoints before it are kept. {hint}.")


def require_finite(tree: Tree, what: str, step: int) -> None:
    if name := first_not_finite(named_leaves(tree)):
        not_finite(f"{what}'s {name} is not finite", step, bad_input_in(tree))
