"""Gives an env that is written in JAX the observations and actions of a network, and automatic resets."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ...arrays import Array, Tree
from ...errors import require
from ...files import to_json
from ..host.base import numbers_in
from ..spaces.single import Obs, Step
from .plain import PlainEnv

ENDED = "episodes"  # among the sums over episodes: their number


class JaxEnvs(NamedTuple):
    """Holds a batch of envs in the middle of their episodes."""

    env_state: Tree
    obs: Obs  # to act on
    returns: Array  # of the episode so far
    length: Array
    carried: Tree = None  # whatever a script keeps for each env, such as a memory


def has_ended(step: Step) -> Array:
    """Returns whether one env's episode has ended, for all its agents."""
    return (step.terminated | step.truncated).all()


class JaxEnv:
    """Steps a JAX env inside `jit`, with autoreset. It is hashable, so it can be a static argument.

    `start`, `draw` and `advance` are for a batch of envs, and the other methods for one.
    """

    reward_shape: tuple[int, ...] = ()

    def __init__(self, plain: PlainEnv, spaces: Any, cache_key: object) -> None:
        self.plain = plain
        self.spaces = spaces
        self.steps_per_reset = plain.steps_per_reset
        self.time_limit = plain.time_limit
        self.for_evaluation = self
        self.seats: dict[Any, Any] = {}  # of a game: for each agent's evaluation, a mask of its side
        self.identity = cache_key, to_json(dataclasses.asdict(spaces))  # so that a sweep compiles once

    @property
    def kind(self) -> str:
        """Returns the kind of its spaces, or "grid" if they have an array of three axes that is no image."""
        is_grid = not self.spaces.pixels and any(len(part["shape"]) == 3 for part in self.spaces.parts)
        return "grid" if is_grid else self.spaces.kind

    @property
    def is_unit_grid(self) -> bool:
        space = self.plain.observation_space
        is_box = isinstance(space, gym.spaces.Box) and 0 <= space.low.min() <= space.high.max() <= 1
        return bool(is_box and self.kind == "grid")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JaxEnv) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def start(self, key: Array, count: int) -> JaxEnvs:
        obs, state = jax.vmap(self.first_reset)(jax.random.split(key, count))
        return JaxEnvs(state, obs, jnp.zeros((count, *self.reward_shape)), jnp.zeros(count))

    def draw(self, key: Array, steps: int, count: int, share: Callable[[Array], Array] = lambda x: x) -> Tree:
        """Returns the keys and first states that `advance` needs, for each step of `count` envs.

        `share` picks one device's envs from an array [steps, count, ...].
        """
        step_key, reset_key = jax.random.split(key)
        reset_keys = jax.random.split(reset_key, (steps, math.ceil(count / self.steps_per_reset)))
        reset_keys = share(reset_keys) if self.steps_per_reset == 1 else reset_keys
        return share(jax.random.split(step_key, (steps, count))), jax.vmap(jax.vmap(self.reset))(reset_keys)

    def advance(self, drawn: Tree, envs: JaxEnvs, action: Array) -> tuple[JaxEnvs, Step, dict[str, Array]]:
        """Returns the envs after the actions [B, K], the step, and the `sums` of the episodes that ended.

        `drawn` is one step of `draw`. An env whose episode ended has been reset. If `steps_per_reset` > 1,
        several envs share each initial state, because resets are costly.
        """
        keys, firsts = drawn
        if self.steps_per_reset > 1:
            firsts = jax.tree.map(lambda x: x[np.arange(len(keys)) % len(x)], firsts)
        state, step, info = jax.vmap(self.step)(keys, envs.env_state, action, firsts)
        ended = jax.vmap(has_ended)(step)
        returns = envs.returns + step.reward
        length = jnp.where(ended, 0, envs.length + 1)
        after = JaxEnvs(state, step.obs, jnp.where(ended, 0, returns.T).T, length, envs.carried)
        return after, step, self.sums(ended, returns, envs.length + 1, info)

    def scores(self, returns: Array, length: Array, info: dict[str, Array]) -> dict[str, Array]:
        """Returns the scores of episodes by their log tags."""
        return info | {"charts/episodic_return": returns, "charts/episodic_length": length}

    def sums(self, ended: Array, returns: Array, length: Array, info: dict[str, Array]) -> dict[str, Array]:
        """Returns each env's episode `scores` and a count of 1 if it has just ended, and zeros otherwise.

        Nothing is summed here: `repeat_cycle` adds them up, and `end_chunk` divides by the count.
        """
        return {
            tag: jnp.where(ended, x, 0)
            for tag, x in (self.scores(returns, length, info) | {ENDED: 1.0}).items()
        }

    def observe(self, raw: Tree, state: Tree) -> Obs:
        mask = self.plain.action_masks(state) if self.plain.action_masks else None
        return jax.tree.map(lambda x: x[0], self.spaces.observe(raw, mask, xp=jnp))

    def reset(self, key: Array) -> tuple[Obs, Tree]:
        """Returns the first observation and state."""
        raw, state = self.plain.reset(key)
        return self.observe(raw, state), state

    def first_reset(self, key: Array) -> tuple[Obs, Tree]:
        """Resets, and casts the state to the types that a step gives, such as an integer 0 to a float."""
        obs, state = self.reset(key)
        action = jnp.zeros(
            (*self.reward_shape, self.spaces.action_width), int if self.spaces.discrete else float
        )
        stepped, _, _ = jax.eval_shape(self.step, key, state, action, (obs, state))
        return obs, jax.tree.map(lambda x, y: jnp.array(x, jnp.result_type(x, y)), state, stepped)

    def step(
        self, key: Array, state: Tree, action: Array, first: tuple[Obs, Tree]
    ) -> tuple[Tree, Step, dict[str, Array]]:
        """Returns the next state, the step and the numbers in `info`. An ended env resets to `first`."""
        state, step, info = self.transition(key, state, action)
        if self.plain.resets_itself:
            final_obs = self.observe(info["final_observation"], state)
            if self.plain.action_masks and final_obs.mask is not None:  # the state is of the next episode
                final_obs = final_obs._replace(
                    mask=final_obs.mask | has_ended(step) & self.spaces.blank_obs.mask[0]
                )
            step = step._replace(final_obs=final_obs)
        else:
            obs, state = optax.tree.where(has_ended(step), first, (step.obs, state))
            step = step._replace(obs=obs)
        own = numbers_in(info, leave_out=("discount", "terminated", "truncated", "final_observation"))
        return state, step, {tag: jnp.float32(x) for tag, x in own.items()}

    def transition(self, key: Array, state: Tree, action: Array) -> tuple[Tree, Step, dict[str, Any]]:
        action = jax.tree.map(lambda x: x[0], self.spaces.env_actions(action[None], jnp))
        raw, state, reward, terminated, truncated, info = self.plain.step(key, state, action)
        obs = self.observe(raw, state)
        step = Step(
            obs=obs,
            final_obs=obs,
            reward=one_value(reward, "reward", float),
            terminated=one_value(terminated, "terminated", bool),
            truncated=one_value(truncated, "truncated", bool),
        )
        return state, step, info

    def render(self, state: Tree, obs: Obs) -> np.ndarray:
        """Returns the env's own picture, or else one with a colour for each channel of its grid."""
        picture = self.plain.render(jax.device_get(state)) if self.plain.render else None
        if picture is not None:
            require(
                np.shape(picture)[2:] == (3,), f"render gave the shape {np.shape(picture)}, not [H, W, 3]"
            )
            is_unit = np.asarray(picture).dtype.kind in "fb" and np.max(picture) <= 1
            return np.asarray(picture) * (255 if is_unit else 1)
        from matplotlib import colormaps

        require(self.is_unit_grid, "it has no render(state)")
        grid = np.reshape(obs.vector, self.spaces.parts[0]["shape"])
        colours = colormaps["tab10"](grid.argmax(-1) % 10, bytes=True)[..., :3] * grid.any(-1, keepdims=True)
        return colours.repeat(32, 0).repeat(32, 1)


def one_value(x: Any, name: str, kind: type) -> Array:
    x = jnp.asarray(x, kind)
    hint = "make it one number, or train a team with anakin_ippo.py"
    require(x.size == 1, f"the env's step gave its {name} in the shape {x.shape}; {hint}.")
    return x.reshape(())
