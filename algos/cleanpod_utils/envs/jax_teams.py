"""A team's env that is written in JAX. Its `Obs`, actions, rewards and flags have an axis of agents."""

from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..arrays import Array, Tree
from ..errors import require
from . import rivalry
from .jax_envs import JaxEnv
from .jax_plain import Outcome, PlainEnv
from .spaces import Obs, Step
from .team_spaces import TeamSpaces, with_masks


def is_team(plain: PlainEnv) -> bool:
    both: Any = plain.observation_space, plain.action_space
    return all(isinstance(x, gym.spaces.Tuple) and len(x) == len(both[0]) for x in both)


class TeamOfOne(PlainEnv):
    def __init__(self, env: PlainEnv) -> None:
        self.env = env
        self.observation_space = gym.spaces.Tuple([env.observation_space])
        self.action_space = gym.spaces.Tuple([env.action_space])
        self.render = env.render
        self.steps_per_reset = env.steps_per_reset
        self.is_stock = env.is_stock
        self.resets_itself = env.resets_itself
        self.clock_limit = env.clock_limit
        if masks := env.action_masks:
            self.action_masks = lambda state: (masks(state),)

    def try_a_step(self) -> None:
        self.env.try_a_step()

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        raw, state = self.env.reset(key)
        return (raw,), state

    def step(self, key: Array, state: Tree, action: Tree) -> Outcome:
        outcome = self.env.step(key, state, action[0])
        if self.resets_itself:
            outcome.info["final_observation"] = (outcome.info["final_observation"],)
        return outcome._replace(raw=(outcome.raw,))


class TeamState(NamedTuple):
    own: Tree  # the env's
    present: Array  # [N]: the agents that are still in the episode


class JaxTeam(JaxEnv):
    """An agent that has left has no legal action, and counts as terminated. The last ends the episode."""

    def __init__(self, plain: PlainEnv, spaces: TeamSpaces, recipe: object) -> None:
        super().__init__(plain, spaces, recipe)
        self.reward_shape = (len(spaces.agents),)
        self.scored = np.ones(self.reward_shape, bool)

    def scores(self, returns: Array, length: Array, info: dict[str, Array]) -> dict[str, Array]:
        each = {
            f"agent/{agent}/episodic_return": returns[..., n]
            for n, agent in enumerate(self.spaces.agents)
            if self.scored[n] and not self.spaces.is_solo
        }
        return super().scores(returns.sum(-1), length, info) | each

    def observe(self, raw: Tree, state: Tree) -> Obs:
        agents = self.spaces.agents
        masks = dict(zip(agents, self.plain.action_masks(state.own))) if self.plain.action_masks else None
        whole = None
        if self.plain.global_state and self.spaces.state_size:
            whole = jnp.float32(self.plain.global_state(state.own)).reshape(1, -1)
        obs, _ = self.spaces.observe_named(dict(zip(agents, raw)), with_masks({}, masks, agents), whole, jnp)
        obs = jax.tree.map(lambda x: x[0], obs)
        return obs._replace(mask=(obs.mask.T & state.present).T)

    def reset(self, key: Array) -> tuple[Obs, Tree]:
        raw, own = self.plain.reset(key)
        state = TeamState(own, jnp.ones(self.reward_shape, bool))
        return self.observe(raw, state), state

    def for_each(self, x: Any, name: str, kind: type) -> Array:
        x = jnp.asarray(x, kind).squeeze()
        cure = f"give one for the team, or one for each of its {len(self.scored)} agents"
        require(
            x.shape in ((), self.reward_shape),
            f"the env's step gave its {name} in the shape {x.shape}; {cure}.",
        )
        return x

    def transition(self, key: Array, state: Tree, action: Array) -> tuple[Tree, Step, dict[str, Any]]:
        actions = jax.tree.map(lambda x: x[0], tuple(self.spaces.columns(action[None], jnp)))
        raw, own, reward, terminated, truncated, info = self.plain.step(key, state.own, actions)
        reward = self.for_each(reward, "reward", float)
        if not reward.shape:  # the team's, so it is shared out
            reward = jnp.full(self.reward_shape, reward / len(self.scored))
        terminated = self.for_each(terminated, "terminated", bool) | ~state.present
        truncated = self.for_each(truncated, "truncated", bool) & state.present
        state = TeamState(own, ~(terminated | truncated) | self.plain.resets_itself)
        obs = self.observe(raw, state)
        return state, Step(obs, obs, reward, terminated, truncated), info

    def render(self, state: Tree, obs: Obs) -> np.ndarray:
        return super().render(state.own, obs)

    def random_returns(self) -> Array:
        """[episodes, agents]"""

        def step(game: Tree) -> Tree:
            key, obs, state, returns, length = game
            key, step_key, noise_key = jax.random.split(key, 3)
            obs = jax.tree.map(lambda x: x[None], obs)
            action = self.spaces.random_actions(obs, jax.random.uniform(noise_key, obs.mask.shape))[0]
            state, outcome, _ = self.transition(step_key, state, action)
            return key, outcome.obs, state, returns + outcome.reward, length + 1

        def play(key: Array) -> Array:
            key, reset_key = jax.random.split(key)
            game = key, *self.first_reset(reset_key), jnp.zeros(self.reward_shape), 0
            return lax.while_loop(lambda game: game[2].present.any() & (game[4] < rivalry.STEPS), step, game)[
                3
            ]

        return jax.vmap(play)(jax.random.split(jax.random.PRNGKey(0), rivalry.EPISODES))
