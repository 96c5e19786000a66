"""Adapts the multi-agent envs of JaxMARL, Jumanji and Pgx to `PlainEnv`."""

import contextlib
import sys
import warnings
from typing import Any

import gymnasium as gym
import jax.numpy as jnp
import numpy as np

from ...arrays import Array, Tree
from ...errors import require
from ..spaces.single import MASK
from .plain import Outcome, PlainEnv
from .suites import Jumanji, Pgx, as_dicts, make_pgx, package, space_of, task_of

SMAX = {"see_enemy_actions": True, "walls_cause_death": True, "attack_mode": "closest"}  # as its baseline has
ONLY_TIME_LIMITS = {"SimpleMPE", "Overcooked", "OvercookedV2", "CoinGame"}  # JaxMARL's classes
ONLY_TERMINATIONS = {"HanabiEnv", "SwitchRiddle"}


def jaxmarl_classes(env: Any) -> set[str]:
    """Returns the names of JaxMARL's classes that an env is an instance of."""
    return {kind.__name__ for kind in type(env).__mro__ if kind.__module__.startswith("jaxmarl.")}


def from_jaxmarl(env_id: str, kwargs: dict[str, Any]) -> PlainEnv:
    # Its import resets both streams, which would silence a notebook.
    with contextlib.redirect_stdout(sys.stdout), contextlib.redirect_stderr(sys.stderr):
        jaxmarl = package("jaxmarl", "jaxmarl")
    maps = jaxmarl.environments.smax.smax_env.MAP_NAME_TO_SCENARIO
    name = task_of(env_id, [*jaxmarl.registered_envs, *(f"smax_{name}" for name in maps)])
    if name.startswith("smax_"):
        kwargs = SMAX | {"scenario": maps[name.removeprefix("smax_")]} | kwargs
        name = "HeuristicEnemySMAX"
    hint = "an id such as jaxmarl/smax_2s3z has a scripted one"
    require(
        "SMAX" not in name or name == "HeuristicEnemySMAX", f"{env_id} needs a policy for the enemy; {hint}."
    )
    if name == "overcooked" and isinstance(kwargs.get("layout"), str):
        layouts = jaxmarl.environments.overcooked.overcooked_layouts
        require(kwargs["layout"] in layouts, f"there is no such layout; give one of {', '.join(layouts)}.")
        kwargs = kwargs | {"layout": layouts[kwargs["layout"]]}
    return JaxMarl(
        env_id,
        jaxmarl.make(name, **kwargs),
        is_builtin=True,
        shares_rewards=kwargs.get("shared_rewards", False),
    )


class JaxMarl(PlainEnv):
    """Adapts JaxMARL, whose `step` loses the final observation and has one `done` for both kinds of end."""

    def __init__(self, env_id: str, env: Any, is_builtin: bool, shares_rewards: bool = False) -> None:
        families = jaxmarl_classes(env)
        self.is_smax = "EnemySMAX" in families
        self.only_time_limits = bool(families & ONLY_TIME_LIMITS)
        require(
            self.is_smax or self.only_time_limits or families & ONLY_TERMINATIONS,
            f"the `done` of {env_id} does not tell a time limit from a termination, and we know that only of "
            "MPE, SMAX, Overcooked, Hanabi, coin_game and switch_riddle; wrap it as docs/envs.md shows.",
        )
        self.env = env
        self.is_builtin = is_builtin
        self.agents = list(env.agents)
        self.has_one_reward = not families & {"SimpleMPE", "CoinGame"} or shares_rewards
        self.observation_space = space_of(self.first_raw())  # some declare other shapes
        self.action_space = gym.spaces.Tuple(self.space_for(env.action_space(x)) for x in self.agents)
        self.steps_per_reset = 1 if families & ONLY_TERMINATIONS else 16  # 1, as those can end early
        if "SimpleMPE" in families:
            self.time_limit = env.max_steps + 1
        if "SimpleFacmacMPE" in families:
            self.scripted = env.good_agents
        if "HanabiEnv" in families:
            self.action_masks = lambda state: self.each(env.get_legal_moves(state), bool)
        if self.is_smax:
            self.global_state = env.get_world_state
        if self.is_smax and env.action_type == "discrete":
            self.action_masks = lambda state: self.each(env.get_avail_actions(state), bool)

    def space_for(self, space: Any) -> gym.Space[Any]:
        if hasattr(space, "n"):
            return gym.spaces.Discrete(int(space.n))
        low, high = (np.full(space.shape, x, np.float32) for x in (space.low, space.high))
        return gym.spaces.Box(low, high)

    def each(self, by_agent: dict[str, Array], kind: type) -> tuple[Array, ...]:
        return tuple(jnp.asarray(by_agent[agent], kind) for agent in self.agents)

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        obs, state = self.env.reset(key)
        return self.each(obs, float), state

    def step(self, key: Array, state: Tree, action: Tree) -> Outcome:
        obs, state, rewards, dones, _ = self.env.step_env(key, state, dict(zip(self.agents, action)))
        reward = jnp.array(self.each(rewards, float))
        terminated = dones["__all__"] & (not self.only_time_limits)
        info = {}
        if self.is_smax:
            allies, enemies = jnp.split(state.state.unit_alive, [len(self.agents)])
            terminated = ~allies | ~enemies.any()
            info["won"] = allies.any() & ~enemies.any()
        reward = reward[0] if self.has_one_reward else reward
        return Outcome(self.each(obs, float), state, reward, terminated, dones["__all__"] & ~terminated, info)


class JumanjiTeam(Jumanji):
    """Adapts Jumanji's teams. An agent sees its own row of the per-agent arrays, and all the others whole."""

    steps_per_reset = 16

    def __init__(self, env_id: str, kwargs: dict[str, Any]) -> None:
        super().__init__(env_id, kwargs)
        self.cooperative = True
        whole: Any = self.action_space
        if isinstance(whole, gym.spaces.Box):
            self.action_space = gym.spaces.Tuple(map(gym.spaces.Box, whole.low, whole.high))
        else:
            self.action_space = gym.spaces.Tuple(map(gym.spaces.Discrete, whole.nvec))

    def seen(self, observation: Any) -> Tree:
        parts = as_dicts(observation)
        return tuple(
            {
                name: x[n] if name in ("agents_view", "searcher_views", MASK) else x
                for name, x in parts.items()
            }
            for n in range(self.env.num_agents)
        )

    def step(self, key: Array, state: Tree, action: Tree) -> Outcome:
        outcome, timestep = self.advance(state, jnp.stack(action))
        has_left = (timestep.discount == 0) & ~outcome.truncated  # as in Connector, at its target
        return outcome._replace(reward=timestep.reward, terminated=outcome.terminated | has_left)


class PgxGame(PlainEnv):
    """Adapts Pgx's games for several players. A step is one move, and player_0 always moves first."""

    turn_based = True

    def __init__(self, game: Any) -> None:
        self.game = game
        self.agents = [f"player_{n}" for n in range(game.num_players)]
        self.observation_space = space_of(self.first_raw())
        self.action_space = gym.spaces.Tuple([gym.spaces.Discrete(game.num_actions)] * game.num_players)
        self.action_masks = self.masks_of

    def seen(self, own: Tree, ids: Array) -> Tree:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of the second argument
            return tuple(self.game.observe(own, player) for player in ids)

    def masks_of(self, state: Tree) -> Array:
        own, ids = state
        waiting = jnp.arange(self.game.num_actions) == 0
        return jnp.where(ids[:, None] == own.current_player, own.legal_action_mask, waiting)

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        own = self.game.init(key)
        ids = (own.current_player + jnp.arange(len(self.agents))) % len(self.agents)  # Pgx's, by seat
        return self.seen(own, ids), (own, ids)

    def step(self, key: Array, state: Tree, action: Tree) -> Outcome:
        own, ids = state
        own = self.game.step(own, jnp.stack(action)[jnp.argmax(ids == own.current_player)], key)
        return Outcome(self.seen(own, ids), (own, ids), own.rewards[ids], own.terminated, own.truncated, {})


def from_jumanji(env_id: str, kwargs: dict[str, Any]) -> PlainEnv:
    single = Jumanji(env_id, kwargs)
    return JumanjiTeam(env_id, kwargs) if hasattr(single.env, "num_agents") else single


def from_pgx(env_id: str, kwargs: dict[str, Any]) -> PlainEnv:
    game = make_pgx(env_id, kwargs)
    return PgxGame(game) if game.num_players > 1 else Pgx(env_id, kwargs)


TEAM_SUITES = {"jaxmarl": from_jaxmarl, "jumanji": from_jumanji, "pgx": from_pgx}
