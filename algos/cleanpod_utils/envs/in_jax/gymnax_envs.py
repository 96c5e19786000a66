"""Adapts gymnax's envs to `PlainEnv`."""

import importlib
import sys
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...arrays import Array, Tree
from ...errors import require
from .plain import Outcome, PlainEnv

# These show the agent their clock, so the end of their time is the end of the task.
FINITE_HORIZON = {"DiscountingChain", "BernoulliBandit", "GaussianBandit", "MetaMaze", "PointRobot"}
OLD_STEP = (
    "since gymnax 1.0, step gives six values: obs, state, reward, terminated, truncated, and an info with "
    "the final_observation. Have the env's wrappers take and give those."
)


def import_gymnax() -> Any:
    """Imports gymnax, but puts off its import of seaborn, which takes a second and only draws Pong."""
    later: Any = types.ModuleType("seaborn")
    later.color_palette = lambda *inputs: importlib.import_module("seaborn").color_palette(*inputs)
    is_put_off = sys.modules.setdefault("seaborn", later) is later
    try:
        return importlib.import_module("gymnax")
    finally:
        if is_put_off:
            del sys.modules["seaborn"]


class Gymnax(PlainEnv):
    def __init__(self, made: Any, fields: dict[str, Any], is_users: bool) -> None:
        """Takes an env, or an env and its parameters, in which `fields` replace some."""
        from gymnax.environments import environment, spaces

        self.env, params = made if isinstance(made, tuple) else (made, made.default_params)
        self.params = params.replace(**fields)
        self.observation_space = spaces.gymnax_space_to_gym_space(self.env.observation_space(self.params))
        self.action_space = spaces.gymnax_space_to_gym_space(self.env.action_space(self.params))
        # We skip the stock `step`, as it draws a reset every time. A wrapper's has to run.
        self.resets_itself = getattr(type(self.env), "step", None) is not environment.Environment.step
        self.is_builtin = not is_users and type(self.env).__module__.startswith("gymnax.environments.")
        self.limit = None if self.is_builtin else getattr(self.params, "max_steps_in_episode", None)
        self.may_lack_a_limit = self.limit == 1 and "max_steps_in_episode" not in fields
        bare = self.env
        while hasattr(bare, "_env"):  # a wrapper's
            bare = bare._env
        self.shows_clock = any(kind.__name__ in FINITE_HORIZON for kind in type(bare).__mro__)
        if hasattr(self.env, "action_masks"):
            self.action_masks = self.masks_of
        self.render = self.picture

    def masks_of(self, state: Tree) -> Array:
        while hasattr(state, "env_state"):  # a wrapper's
            state = state.env_state
        return self.env.action_masks(state, self.params)

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        return self.env.reset(key, self.params)

    def step_under(self, key: Array, state: Tree, action: Tree, params: Any) -> Outcome:
        if not self.resets_itself:
            raw, state, reward, terminated, info = self.env.step_env(key, state, action, params)
            return Outcome(raw, state, reward, terminated, self.env.is_truncated(state, params), info)
        try:
            outcome = self.env.step(key, state, action, params)
        except ValueError as error:
            require("values to unpack" not in str(error), f"the env's step failed ({error}); {OLD_STEP}")
            raise
        is_whole = len(outcome) == 6 and "final_observation" in outcome[-1]
        require(is_whole, f"the env's step leaves something out; {OLD_STEP}")
        return Outcome(*outcome)

    def step(self, key: Array, state: Tree, action: Tree) -> Outcome:
        """Steps the env. A termination that a longer time limit would remove is a truncation.

        To tell, it steps a user's env again under a longer limit. XLA computes the shared work only once.
        """
        outcome = self.step_under(key, state, action, self.params)
        if self.shows_clock:
            return outcome._replace(terminated=outcome.terminated | outcome.truncated, truncated=False)
        if self.limit is None:
            return outcome
        later = self.params.replace(max_steps_in_episode=min(2 * self.limit + 1, 2**31 - 1))
        terminated = jnp.logical_and(
            outcome.terminated, self.step_under(key, state, action, later).terminated
        )
        at_limit = jnp.logical_xor(outcome.terminated, terminated)
        return outcome._replace(terminated=terminated, truncated=jnp.logical_or(outcome.truncated, at_limit))

    def check(self) -> None:
        def first_step(key: Array) -> Outcome:
            return self.step(key, self.reset(key)[1], self.env.action_space(self.params).sample(key))

        if not (self.resets_itself or self.may_lack_a_limit):
            return
        tried = jax.device_get(jax.jit(jax.vmap(first_step))(jax.random.split(jax.random.PRNGKey(0), 8)))
        require(
            not (self.may_lack_a_limit and (tried.truncated & ~tried.terminated).any()),
            "the env's max_steps_in_episode is gymnax's default, which ends each episode after one step; "
            "set it in its default_params, or in --env-kwargs.",
        )
        if self.resets_itself:
            goes_on = ~(tried.terminated | tried.truncated)
            seen, final = (jax.tree.leaves(x) for x in (tried.raw, tried.info["final_observation"]))
            require(
                len(seen) == len(final)
                and all(
                    x.shape == y.shape and np.allclose(x[goes_on], y[goes_on]) for x, y in zip(seen, final)
                ),
                "a wrapper changes the observation but not info['final_observation'], which a time limit "
                "bootstraps from; have it change both alike.",
            )

    def picture(self, state: Tree) -> np.ndarray | None:
        """Returns the env's own picture, or Gymnasium's for classic control."""
        from gymnax.visualize import vis_gym
        from matplotlib import pyplot
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        if not hasattr(self.env, "render"):
            is_classic = self.env.name in vis_gym.SUPPORTED_GYM_ENVS
            return vis_gym.render_gym_frame(self.env.name, state, self.params) if is_classic else None
        picture = self.env.render(state, self.params)
        figure = picture[0] if isinstance(picture, tuple) else getattr(picture, "figure", None)
        if figure is None:
            return np.asarray(picture)
        pyplot.close(figure)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())[..., :3]
