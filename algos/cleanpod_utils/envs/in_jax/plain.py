"""Defines the interface that a user's JAX env has, and that each library's envs are adapted to."""

import inspect
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from ...arrays import Array, Tree
from ...errors import require


class Outcome(NamedTuple):
    """Holds what `PlainEnv.step` returns."""

    raw: Tree  # the observation
    state: Tree
    reward: Array
    terminated: Array
    truncated: Array
    info: dict[str, Any]


def takes_a_key(env: Any) -> bool:
    """Returns whether `step` takes a key and a state, which tells an env in JAX from one on the host."""
    return hasattr(env, "step") and len(inspect.signature(env.step).parameters) >= 3


class PlainEnv:
    """The interface of one unbatched JAX env, in its raw spaces. Only gymnax's wrappers autoreset."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    action_masks: Callable[[Tree], Tree] | None = None  # of a state, if the mask is not in the observation
    render: Callable[[Tree], Array] | None = None  # an RGB picture of a state

    agents: Sequence[str] = ()  # of a team, if they have names
    scripted: Sequence[str] = ()  # agents that the env moves itself, whatever their actions are
    global_state: Callable[[Tree], Array] | None = None  # of a team, for a centralised critic
    cooperative = False  # whether the game is known to be cooperative, even with per-agent rewards
    turn_based = False
    time_limit: int | None = None  # in steps, if it is known to end every episode
    clock_limit: int | None = None  # the highest value of a step_count in the observation
    steps_per_reset = 1  # if resets are costly: this many envs share each step's new initial state
    is_builtin = True  # its library's own, with no code of the user's
    resets_itself = False  # True for wrapped gymnax envs, which autoreset and put the final obs in `info`

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        """Returns the first observation and state."""
        raise NotImplementedError

    def step(self, key: Array, state: Tree, action: Tree) -> Outcome:
        raise NotImplementedError

    def check(self) -> None:
        """Refuses an env that would be learned wrongly."""

    def first_raw(self) -> Tree:
        """Returns the shapes of the first observation."""
        return jax.eval_shape(self.reset, jax.random.PRNGKey(0))[0]


class UsersEnv(PlainEnv):
    """Wraps an env that the user wrote, and refuses the mistakes that would pass silently."""

    is_builtin = False

    def __init__(self, env: Any) -> None:
        self.env = env
        self.name = type(env).__name__
        for member in ("observation_space", "action_space", "reset", "step"):
            require(hasattr(env, member), f"{self.name} has no {member}; docs/envs.md shows what it needs.")
        is_gymnasium = all(isinstance(x, gym.Space) for x in (env.observation_space, env.action_space))
        require(is_gymnasium, f"the spaces of {self.name} must be gymnasium.spaces, as Discrete(2) is.")
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.render = getattr(env, "render", None)
        self.global_state = getattr(env, "global_state", None)
        self.action_masks = getattr(env, "action_masks", None)
        hint = f"{self.name}.action_mask would be ignored; name it action_masks(state)."
        require(self.action_masks or not callable(getattr(env, "action_mask", None)), hint)

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        values = self.env.reset(key)
        require(isinstance(values, tuple | list), f"{self.name}.reset gave one value; return obs, state.")
        raw, state = values
        return raw, jax.tree.map(jnp.asarray, state)

    def step(self, key: Array, state: Tree, action: Tree) -> Outcome:
        values = self.env.step(key, jax.tree.map(jnp.asarray, state), action)  # a copy, to write into
        hint = "return obs, state, reward, terminated, truncated, info"
        require(len(values) == 6, f"{self.name}.step gave {len(values)} values; {hint}.")
        is_float = any(jnp.issubdtype(jnp.asarray(x).dtype, jnp.floating) for x in values[3:5])
        require(not is_float, f"{self.name}.step gave a float as terminated or truncated; {hint}.")
        return Outcome(*values)

    def check(self) -> None:
        """Refuses an env that keeps its state in `self`, or that draws random numbers outside JAX."""

        def trace() -> str:
            def first_step(key: Array) -> Tree:
                raw, state = self.reset(key)
                return raw, self.step(key, state, action)[:-1]

            return jax.jit(first_step).lower(jax.random.PRNGKey(0)).as_text()

        def global_rngs() -> str:
            return repr((random.getstate(), np.random.get_state()))

        action = jax.tree.map(jnp.asarray, self.action_space.sample())
        fields = dict(getattr(self.env, "__dict__", {}))
        rngs = global_rngs()
        program = trace()
        for name, x in getattr(self.env, "__dict__", {}).items():
            hint = "compiled code runs that only once. Keep what changes in the state"
            is_cached = name not in fields and hasattr(type(self.env), name)
            require(x is fields.get(name) or is_cached, f"{self.name} sets self.{name}, but {hint}.")
        tries = 0 if global_rngs() == rngs else 16  # another thread may have drawn, so compare the programs
        hint = "compiled code draws that only once. Use jax.random with the key"
        require(
            all(trace() == program for _ in range(tries)),
            f"{self.name} draws from random or np.random, but {hint}.",
        )
