"""Takes Gymnasium's normalising wrappers off an env, so that a script's own normalisers can take their place.

Their statistics are in no checkpoint and start anew in each evaluation, and they hide the env's own rewards.
"""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from ...errors import require

PASS_BOTH = (  # these leave observations and rewards as they are
    gym.ActionWrapper,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.TimeLimit,
)
PROBE = np.array([-1e6, -10.5, -9.5, -0.3, 0, 2, 9.5, 10.5, 1e6])


def layers(env: Any) -> Iterator[Any]:
    """Yields an env's wrappers, outermost first."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env


def replacing_flag(wrapper: Any) -> str | None:
    """Returns the flag that replaces this wrapper, if it is a normaliser whose statistics still change."""
    if isinstance(wrapper, wrappers.NormalizeReward | wrappers.vector.NormalizeReward):
        return "norm_reward"
    if isinstance(wrapper, wrappers.NormalizeObservation | wrappers.vector.NormalizeObservation):
        return "norm_obs" if wrapper.update_running_mean else None
    return None


def normalisers_of(env: Any) -> tuple[str, ...]:
    return tuple(flag for flag in map(replacing_flag, layers(env)) if flag)


def clips_as_ours(wrapper: Any) -> bool:
    """Returns whether a wrapper clips at 10, as CleanRL's transforms and our normalisers do."""
    try:
        return all(np.all(wrapper.func(x) == np.clip(x, -10, 10)) for x in PROBE)
    except Exception:
        return False


def without_normalisers(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """Returns the env without its normalising wrappers and the clips that follow them.

    It refuses any other wrapper that works on their output.
    """
    outer = list(layers(env))
    dropped = []
    for depth, normaliser in enumerate(outer):
        if flag := replacing_flag(normaliser):
            dropped.append(normaliser)
            same, other = gym.ObservationWrapper, gym.RewardWrapper
            if flag == "norm_reward":
                same, other = other, same  # type: ignore[assignment]
            for above in outer[:depth]:
                passes = (
                    isinstance(above, (other, *PASS_BOTH))
                    or replacing_flag(above)
                    or type(above).step is gym.Wrapper.step
                )
                if not passes:
                    require(
                        isinstance(above, same) and clips_as_ours(above),
                        f"{type(above).__name__} works on the output of {type(normaliser).__name__}, whose "
                        "statistics cannot be saved, so we cannot take its place; drop that normaliser, as "
                        f"--{flag.replace('_', '-')} does its work.",
                    )
                    dropped.append(above)
    env = outer[-1].env if outer else env
    for wrapper in reversed(outer):
        if wrapper not in dropped:
            wrapper.env = env
            env = wrapper
    return env


def require_no_normaliser(env: gym.vector.VectorEnv[Any, Any, Any]) -> None:
    """Refuses a normalising wrapper around or inside a vector env, where it cannot be taken off."""
    found = [type(wrapper).__name__ for wrapper in layers(env) if replacing_flag(wrapper)]
    if isinstance(env.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
        inside = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}
        found += [name for own, name in inside.items() if env.unwrapped.call("has_wrapper_attr", own)[0]]
    require(
        not found,
        f"the statistics of {' and '.join(found)} cannot be saved, and in a VectorEnv we cannot take their "
        "place; drop them, as --norm-obs and --norm-reward do their work.",
    )
