"""Steps a Gymnasium `VectorEnv` that a function of the user's returns, such as ale-py's."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import vector
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from ...errors import UsageError, require
from .. import ids
from ..spaces.single import MASK, RawSpaces
from . import wrappers
from .gym_envs import RECORDERS

SYNC_AND_ASYNC = vector.SyncVectorEnv, vector.AsyncVectorEnv
UNCLIPPED = {"reward_clipping": False}


def is_vector(env_id: str, kwargs: dict[str, Any]) -> bool:
    function = ids.user_function(env_id)
    return (
        bool(function) and "num_envs" in inspect.signature(function).parameters and "num_envs" not in kwargs
    )


def make_vector(env_id: str, kwargs: dict[str, Any], count: int, stack: contextlib.ExitStack) -> Any:
    env = ids.make_env(env_id, kwargs | {"num_envs": count})
    fits = isinstance(env, vector.VectorEnv) and env.num_envs == count
    require(fits, f"{env_id} takes num_envs, so it must give a VectorEnv of that many envs.")
    ids.own(env_id, env, stack)
    require(  # other classes and wrappers ignore `reset_mask`, or lose track of which envs have ended
        autoreset_mode(env) != vector.AutoresetMode.NEXT_STEP or type(env) in SYNC_AND_ASYNC,
        f"{env_id} resets an env in the step after its end, which would be stored as a real one; "
        'make it with autoreset_mode="SameStep", or as a SyncVectorEnv with no vector wrapper.',
    )
    return env


def clips_rewards(env_id: str, kwargs: dict[str, Any]) -> bool:
    """Returns whether this is ale-py's env with reward clipping on, which would hide the game's score."""
    with contextlib.ExitStack() as stack:
        if type(make_vector(env_id, kwargs, 1, stack).unwrapped).__name__ != "AtariVectorEnv":
            return False
        try:
            make_vector(env_id, kwargs | UNCLIPPED, 1, stack)
        except TypeError:
            hint = "have it take **options for AtariVectorEnv, and give no reward_clipping of its own"
            raise UsageError(
                f"{env_id} may clip its rewards, and so hide the game's score; {hint}."
            ) from None
    return bool(kwargs.get("reward_clipping", True))


def autoreset_mode(env: vector.VectorEnv[Any, Any, Any]) -> vector.AutoresetMode:
    return vector.AutoresetMode(env.metadata.get("autoreset_mode", "NextStep"))


def action_masks(env: Any) -> Any:
    own = env.unwrapped
    return own.action_masks() if hasattr(own, "action_masks") else own.call("action_masks")


def raw_spaces_of(
    env_id: str, kwargs: dict[str, Any], stack: contextlib.ExitStack, strip_normalisers: bool
) -> RawSpaces:
    with ids.making(env_id):
        env = make_vector(env_id, kwargs, 1, stack)
    if strip_normalisers:
        wrappers.require_no_normaliser(env)
    _, info = env.reset(seed=0)
    resets_itself = autoreset_mode(env) == vector.AutoresetMode.SAME_STEP
    declared = RawSpaces(env.single_observation_space, env.single_action_space, resets_itself=resets_itself)
    bare = env.unwrapped
    if (
        hasattr(bare, "action_masks")
        or isinstance(bare, SYNC_AND_ASYNC)
        and bare.call("has_wrapper_attr", "action_masks")[0]
    ):
        return declared._replace(mask_source="action_masks()", mask=action_masks(env)[0])
    return declared._replace(mask_source="info", mask=row_of(info, 0)[MASK]) if MASK in info else declared


def row_of(info: dict[str, Any], env: int) -> dict[str, Any]:
    """Returns one env's part of a vector env's `info`, in which `_key` tells which envs have `key`."""
    row = {}
    for key, x in info.items():
        if key[:1] != "_" and (f"_{key}" not in info or info[f"_{key}"][env]) and hasattr(x, "__len__"):
            row[key] = row_of(x, env) if isinstance(x, dict) else x[env]
    return row


class VectorEnvs:
    """Gives a `VectorEnv` the methods of `SingleEnvs`, whatever its autoreset mode is."""

    def __init__(
        self, env_id: str, kwargs: dict[str, Any], count: int, stack: contextlib.ExitStack, clips: bool
    ) -> None:
        """Makes the env. If `clips`, this clips the rewards for ale-py, so that the score is the game's."""
        self.env = make_vector(env_id, kwargs | (UNCLIPPED if clips else {}), count, stack)
        self.clips = clips
        self.metadata = self.env.metadata
        self.resets_itself = autoreset_mode(self.env) == vector.AutoresetMode.SAME_STEP
        self.firsts: dict[int, Any] = {}  # the observation and info of each env that has just reset itself
        bare = self.env.unwrapped
        self.takes_a_list = isinstance(bare, SYNC_AND_ASYNC)
        self.is_recorded = self.takes_a_list and any(bare.call("has_wrapper_attr", x)[0] for x in RECORDERS)
        self.recorded: Any = None  # the last rewards that reached the innermost recorder
        for wrapper in wrappers.layers(self.env):
            if isinstance(wrapper, RecordEpisodeStatistics):  # whose sums are wrong in the modes that we use
                wrapper.step = functools.partial(self.record, wrapper.env)  # type: ignore[method-assign]

    def record(self, env: Any, actions: Any) -> Any:
        outcome = env.step(actions)
        self.recorded = np.array(outcome[1]).ravel() if self.recorded is None else self.recorded
        return outcome

    def rows(self, raw: Any, info: dict[str, Any]) -> list[Any]:
        raws = vector.utils.iterate(self.env.observation_space, raw)
        return [(own, row_of(info, row)) for row, own in enumerate(raws)]

    def reset(self, seeds: Sequence[int]) -> list[Any]:
        # Other classes add each env's index to one seed, which must stay under 2^31.
        return self.rows(*self.env.reset(seed=list(seeds) if self.takes_a_list else seeds[0] // 2))

    def restart(self, rows: list[int]) -> list[Any]:
        if self.resets_itself:
            return [self.firsts.pop(row) for row in rows]
        firsts = self.rows(*self.env.reset(options={"reset_mask": np.isin(range(self.env.num_envs), rows)}))
        return [firsts[row] for row in rows]

    def step(self, actions: Any, playing: np.ndarray) -> tuple[dict[int, Any], Any]:
        """Returns the five values of each env, and the rewards that count for the score, if they differ."""
        self.recorded = None
        raws, reward, terminated, truncated, infos = self.env.step(actions)
        learned = np.clip(reward, -1, 1) if self.clips else reward
        outcomes = {}
        for row, (raw, info) in enumerate(self.rows(raws, infos)):
            if self.resets_itself and (terminated[row] or truncated[row]):
                require("final_obs" in info, "the VectorEnv ended an episode with no final_obs in its info.")
                self.firsts[row] = raw, info
                raw, info = info["final_obs"], info | {MASK: None} | info.get("final_info", {})
            outcomes[row] = raw, learned[row], terminated[row], truncated[row], info
        return outcomes, reward if self.clips and self.recorded is None else self.recorded

    def action_masks(self, rows: Sequence[int]) -> list[Any]:
        """Returns the masks.

        An env that has just reset itself gets None, as its mask is the new episode's.
        """
        masks = action_masks(self.env)
        return [None if row in self.firsts else masks[row] for row in rows]

    def render(self) -> np.ndarray:
        return self.env.render()[0]
