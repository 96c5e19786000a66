"""Loads the policy of a saved run, given the two functions of its script that say what a policy is.

init_state(args, spaces, key) -> the learner's first state, whose field `policy` has all that acting needs
player(args, spaces, policy, deterministic) -> a Player
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from ..arrays import Tree
from ..envs.spaces.single import Spaces
from ..flags.declared import BaseArgs, JaxArgs
from ..flags.tracing import traced
from ..play.policy import MakePlayer, SavedPolicy, SavedTeamPolicy
from .checkpoints import Checkpoint, load_checkpoint
from .chunks import policy_of_seed

InitState = Callable[[Any, Any, Any], Tree]


def state_shapes(init_state: InitState, args: BaseArgs, spaces: Any) -> Tree:
    """Returns the shapes of the learner's state, and computes nothing."""
    return jax.eval_shape(lambda: init_state(traced(args), spaces, jax.random.PRNGKey(0)))


def saved_policy(
    saved: Checkpoint, init_state: InitState, args: BaseArgs, spaces: Any, seed: int | None = None
) -> Tree:
    """Returns the policy in a checkpoint. Of a run in JAX envs, it is that of one `seed`."""
    shapes = state_shapes(init_state, args, spaces).policy
    if isinstance(args, JaxArgs):
        return policy_of_seed(args, saved, shapes, seed)
    return jax.device_put(saved.restore(shapes, "policy/"))


def load_policy(
    script: str,
    cls: type[BaseArgs],
    init_state: InitState,
    player: MakePlayer,
    run_dir: str | Path,
    best: bool,
    deterministic: bool,
    seed: int | None = None,
) -> SavedPolicy:
    """Does all of a script's `load_policy`. `script` is its file, and `cls` its Args."""
    saved = load_checkpoint(run_dir, script, best)
    args = saved.args(cls)
    spaces = saved.spaces
    policy = saved_policy(saved, init_state, args, spaces, seed)
    kind = SavedPolicy if isinstance(spaces, Spaces) else SavedTeamPolicy
    return kind(spaces, player(args, spaces, policy, deterministic), args.seed)
