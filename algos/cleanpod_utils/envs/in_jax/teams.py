"""Steps a team's env that is written in JAX. Observations, actions and rewards have an axis of agents."""

from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...arrays import Array, Tree
from ...errors import require
from .. import zero_sum
from ..spaces.single import Obs, Step
from ..spaces.team import TeamSpaces, with_masks
from .base import JaxEnv
from .plain import Outcome, PlainEnv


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
        self.is_builtin = env.is_builtin
        self.resets_itself = env.resets_itself
        self.clock_limit = env.clock_limit
        if masks := env.action_masks:
            self.action_masks = lambda state: (masks(state),)

    def check(self) -> None:
        self.env.check()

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
    """Steps a team. An agent that has left has no legal action, and the last to leave ends the episode."""

    def __init__(self, plain: PlainEnv, spaces: TeamSpaces, cache_key: object) -> None:
        super().__init__(plain, spaces, cache_key)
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
        hint = f"give one for the team, or one for each of its {len(self.scored)} agents"
        require(
            x.shape in ((), self.reward_shape),
            f"the env's step gave its {name} in the shape {x.shape}; {hint}.",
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
        """Returns each agent's return in some episodes of random play, [episodes, agents]."""

        def step(game: Tree) -> Tree:
            key, obs, state, returns, length = game
            key, step_key, noise_key = jax.random.split(key, 3)
            obs = jax.tree.map(lambda x: x[None], obs)
            action = self.spaces.actions_from_noise(obs, jax.random.uniform(noise_key, obs.mask.shape))[0]
            state, outcome, _ = self.transition(step_key, state, action)
            return key, outcome.obs, state, returns + outcome.reward, length + 1

        def goes_on(game: Tree) -> Array:
            _, _, state, _, length = game
            return state.present.any() & (length < zero_sum.STEPS)

        def play(key: Array) -> Array:
            key, reset_key = jax.random.split(key)
            game = key, *self.first_reset(reset_key), jnp.zeros(self.reward_shape), 0
            *_, returns, _ = lax.while_loop(goes_on, step, game)
            return returns

        return jax.vmap(play)(jax.random.split(jax.random.PRNGKey(0), zero_sum.EPISODES))
