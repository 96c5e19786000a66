"""Adapts the libraries whose envs are named as `suite/name` to `PlainEnv`."""

import dataclasses
import importlib
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from ...arrays import Array, Tree
from ...errors import UsageError, require
from .. import ids
from .plain import Outcome, PlainEnv


def package(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(
            f"cannot import {name} ({error}); in cleanpod's folder, run: pip install '.[{extra}]'"
        ) from None


def task_of(env_id: str, known: Any) -> str:
    suite, _, name = env_id.partition("/")
    if name not in known:
        raise ids.unknown_env(env_id, [f"{suite}/{other}" for other in known])
    return name


class Playground(PlainEnv):
    """Adapts MuJoCo Playground, and applies the time limit that its settings call `episode_length`."""

    steps_per_reset = 16  # a first state costs as much as a step

    def __init__(self, env_id: str, kwargs: dict[str, Any]) -> None:
        registry = package("mujoco_playground", "playground").registry
        hint = "Anakin needs a batch axis, which Warp's data lacks; leave impl out of --env-kwargs."
        require(kwargs.get("impl", "jax") == "jax", hint)
        print(f"{env_id} runs with impl=jax, not Playground's default of warp")
        options = {"impl": "jax"} | kwargs
        if not jax.config.values["jax_default_matmul_precision"]:  # Playground's advice for Ampere and later
            jax.config.update("jax_default_matmul_precision", "highest")
        self.env = registry.load(task_of(env_id, registry.ALL_ENVS), config_overrides=options)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.first_raw().shape)
        self.action_space = gym.spaces.Box(-1, 1, (self.env.action_size,))

    def seen(self, state: Tree) -> Array:
        return state.obs["state"] if isinstance(state.obs, dict) else state.obs  # the rest is privileged

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        state = self.env.reset(key)
        return self.seen(state), (state, jnp.int32(0))

    def step(self, key: Array, state: Tree, action: Tree) -> Outcome:
        own, steps = jax.tree.map(jnp.asarray, state)  # a copy: a step writes into its dicts
        reward = 0
        for _ in range(self.env._config.action_repeat):
            own = self.env.step(own, action)
            reward += own.reward
            steps += 1
        at_limit = steps >= self.env._config.episode_length
        return Outcome(self.seen(own), (own, steps), reward, own.done > 0, at_limit, own.metrics)


class Craftax(PlainEnv):
    """Adapts Craftax, whose one `done` covers both death and the time limit."""

    steps_per_reset = 32  # a world takes far longer to make than a step, and an episode lasts over 100

    def __init__(self, env_id: str, kwargs: dict[str, Any]) -> None:
        names = [f"Craftax-{game}{view}-v1" for game in ("", "Classic-") for view in ("Symbolic", "Pixels")]
        name = task_of(env_id, names)
        self.env = package("craftax.craftax_env", "craftax").make_craftax_env_from_name(
            name, auto_reset=False
        )
        self.params = self.env.default_params.replace(**kwargs)
        self.observation_space = gym.spaces.Box(0, 1, self.first_raw().shape)
        self.action_space = gym.spaces.Discrete(self.env.action_space(self.params).n)

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        return self.env.reset(key, self.params)

    def step(self, key: Array, state: Tree, action: Tree) -> Outcome:
        raw, state, reward, _, info = self.env.step_env(key, state, action, self.params)
        terminated = self.env.is_terminal(state.replace(timestep=0), self.params)
        return Outcome(raw, state, reward, terminated, state.timestep >= self.params.max_timesteps, info)


def as_dicts(x: Any) -> Any:
    fields = x._asdict() if hasattr(x, "_asdict") else vars(x) if dataclasses.is_dataclass(x) else None
    return x if fields is None else {name: as_dicts(value) for name, value in fields.items()}


def space_of(raw: Tree) -> gym.Space[Any]:
    """Returns a space of Boxes for an observation. As a Discrete, a count of steps would be 4,000 inputs."""
    if isinstance(raw, dict):
        return gym.spaces.Dict({key: space_of(value) for key, value in raw.items()})
    if isinstance(raw, tuple):
        return gym.spaces.Tuple(map(space_of, raw))
    return gym.spaces.Box(-np.inf, np.inf, raw.shape)


class Jumanji(PlainEnv):
    """Adapts Jumanji. Its time limit stays a termination only if the agent sees the clock.

    A team's rewards are summed.
    """

    def __init__(self, env_id: str, kwargs: dict[str, Any]) -> None:
        jumanji = package("jumanji", "jumanji")
        self.env = jumanji.make(task_of(env_id, jumanji.registered_environments()), **kwargs)
        self.limit = getattr(self.env, "time_limit", None)
        self.clock_limit = self.limit if hasattr(self.env.observation_spec, "step_count") else None
        self.observation_space = space_of(self.first_raw())
        self.action_space = jumanji.specs.jumanji_specs_to_gym_spaces(self.env.action_spec)

    def seen(self, observation: Any) -> Tree:
        return as_dicts(observation)

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        state, timestep = self.env.reset(key)
        return self.seen(timestep.observation), (state, jnp.int32(0))

    def advance(self, state: Tree, action: Tree) -> tuple[Outcome, Any]:
        own, steps = jax.tree.map(jnp.asarray, state)  # a copy: some steps write into their state
        own, timestep = self.env.step(own, action)
        at_limit = steps + 1 >= (self.limit if self.limit and not self.clock_limit else np.inf)
        terminated = timestep.last() & ~at_limit
        truncated = timestep.last() & at_limit
        raw = self.seen(timestep.observation)
        info = timestep.extras or {}
        return Outcome(raw, (own, steps + 1), timestep.reward.sum(), terminated, truncated, info), timestep

    def step(self, key: Array, state: Tree, action: Tree) -> Outcome:
        return self.advance(state, action)[0]


def make_pgx(env_id: str, kwargs: dict[str, Any]) -> Any:
    pgx = package("pgx", "pgx")
    return pgx.make(task_of(env_id, pgx.available_envs()), **kwargs)


class Pgx(PlainEnv):
    """Adapts Pgx's games for one player."""

    def __init__(self, env_id: str, kwargs: dict[str, Any]) -> None:
        self.env = make_pgx(env_id, kwargs)
        require(self.env.num_players == 1, f"{env_id} has several players; train it with anakin_ippo.py.")
        first = self.first_raw()
        self.observation_space = gym.spaces.Box(0, 1 if first.dtype == bool else np.inf, first.shape)
        self.action_space = gym.spaces.Discrete(self.env.num_actions)
        self.action_masks = lambda state: state.legal_action_mask

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        state = self.env.init(key)
        return state.observation, state

    def step(self, key: Array, state: Tree, action: Tree) -> Outcome:
        state = self.env.step(state, action, key)
        return Outcome(state.observation, state, state.rewards[0], state.terminated, state.truncated, {})


SUITES = {"playground": Playground, "craftax": Craftax, "jumanji": Jumanji, "pgx": Pgx}
