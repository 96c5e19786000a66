"""Envs that only the benchmarks need. Name one as in `--env-id tasks:blind_cartpole`."""

import time
from typing import Any

import gymnasium as gym
import numpy as np


def blind_cartpole() -> gym.Env:
    """CartPole without its two velocities, which an agent has to infer from its memory."""
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[::2], space)


def breakout(num_envs: int) -> gym.vector.VectorEnv:
    """ale-py's, for a machine that has no envpool."""
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("breakout", num_envs, autoreset_mode="SameStep")


def pendulum(num_envs: int) -> gym.vector.VectorEnv:
    return gym.make_vec("Pendulum-v1", num_envs, "sync", {"autoreset_mode": "SameStep"})


class Recall(gym.Env):
    """One of two cues, ten steps without it, then 1 for naming it and -1 for the other. Guessing scores 0."""

    observation_space, action_space = gym.spaces.Box(0, 1, (3,)), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(2), 11
        return np.array([self.cue == 0, self.cue == 1, False], np.float32), {}

    def step(self, action: Any) -> Any:
        self.left -= 1
        reward = 0.0 if self.left else 1.0 if action == self.cue else -1.0
        return np.array([0, 0, self.left == 1], np.float32), reward, not self.left, False, {}


class Catch(gym.Env):
    """A ball falls down a 6 x 6 grid of 36 x 36 pixels: 1 if the paddle is under it, else -1."""

    observation_space, action_space = gym.spaces.Box(0, 255, (36, 36), np.uint8), gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.row, (self.column, self.paddle) = 0, self.np_random.integers(6, size=2)
        return self.picture(), {}

    def step(self, action: Any) -> Any:
        self.row, self.paddle = self.row + 1, np.clip(self.paddle + action - 1, 0, 5)
        reward = 0.0 if self.row < 5 else 1.0 if self.paddle == self.column else -1.0
        return self.picture(), reward, self.row == 5, False, {}

    def picture(self) -> np.ndarray:
        grid = np.zeros((6, 6), np.uint8)
        grid[self.row, self.column] = grid[5, self.paddle] = 255
        return grid.repeat(6, 0).repeat(6, 1)


class Pair(gym.Env):
    """A team of two, with a game each. The games must end at the same step."""

    def __init__(self, *games: gym.Env) -> None:
        self.games = games
        self.observation_space = gym.spaces.Tuple(game.observation_space for game in games)
        self.action_space = gym.spaces.Tuple(game.action_space for game in games)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        for game in self.games:
            game.np_random = self.np_random
        return tuple(game.reset()[0] for game in self.games), {}

    def step(self, action: Any) -> Any:
        obs, rewards, terminated, truncated, _ = zip(*(game.step(a) for game, a in zip(self.games, action)))
        return obs, rewards, all(terminated), all(truncated), {}


def catch_pair() -> gym.Env:
    return Pair(Catch(), Catch())


def pendulum_pair() -> gym.Env:
    return Pair(gym.make("Pendulum-v1"), gym.make("Pendulum-v1"))


def jax_catch() -> Any:
    """gymnax's Catch, drawn like the one above."""
    from gymnax.environments import spaces
    from gymnax.environments.bsuite import catch

    class Drawn(catch.Catch):
        def observation_space(self, params: Any) -> Any:
            return spaces.Box(0, 255, (36, 36), np.uint8)

        def get_obs(self, state: Any, params: Any = None, key: Any = None) -> Any:
            return (255 * super().get_obs(state)).astype(np.uint8).repeat(6, 0).repeat(6, 1)

    return Drawn(rows=6, columns=6)


def remote_cartpole(latency: float = 0.001) -> gym.Env:
    """CartPole that waits `latency` seconds at each step, as for a simulator on another machine."""

    def wait(action: Any) -> Any:
        time.sleep(latency)
        return action

    return gym.wrappers.TransformAction(gym.make("CartPole-v1"), wait, None)


def busy_cartpole(seconds: float = 0.002) -> gym.Env:
    """CartPole that computes in Python for `seconds` of its thread's time at each step."""

    def compute(action: Any) -> Any:
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            sum(range(500))
        return action

    return gym.wrappers.TransformAction(gym.make("CartPole-v1"), compute, None)


class BlindCartPole:
    """gymnax's CartPole without its velocities, as a plain JAX env."""

    observation_space = gym.spaces.Box(-5, 5, (2,))
    action_space: Any = gym.spaces.Discrete(2)

    def __init__(self) -> None:
        import gymnax

        self.env, self.params = gymnax.make("CartPole-v1")

    def reset(self, key: Any) -> Any:
        obs, state = self.env.reset(key, self.params)
        return obs[::2], state

    def step(self, key: Any, state: Any, action: Any) -> Any:
        obs, state, reward, terminated, _ = self.env.step_env(key, state, action, self.params)
        return obs[::2], state, reward, terminated, self.env.is_truncated(state, self.params), {}


class JaxTable:
    """A zero-sum game: for 10 steps, each player who names a coin's side takes an equal share from all."""

    def __init__(self, seats: int = 20) -> None:
        self.observation_space = gym.spaces.Tuple([gym.spaces.Box(0, 1, (1,))] * seats)
        self.action_space = gym.spaces.Tuple([gym.spaces.Discrete(2)] * seats)

    def toss(self, key: Any) -> Any:
        import jax

        return jax.random.bernoulli(key, shape=(len(self.action_space), 1)).astype(np.float32)

    def reset(self, key: Any) -> Any:
        coins = self.toss(key)
        return coins, (coins, 0)

    def step(self, key: Any, state: Any, action: Any) -> Any:
        import jax.numpy as jnp

        coins, steps = state
        right = jnp.float32(jnp.stack(action) == coins[:, 0])
        coins = self.toss(key)
        return coins, (coins, steps + 1), right - right.mean(), steps == 9, False, {}


class Table(gym.Env):
    """The same game on the host."""

    def __init__(self, seats: int = 20) -> None:
        self.seats = seats
        self.observation_space = gym.spaces.Tuple([gym.spaces.Box(0, 1, (1,))] * seats)
        self.action_space = gym.spaces.Tuple([gym.spaces.Discrete(2)] * seats)

    def toss(self) -> Any:
        self.coins = self.np_random.integers(2, size=(self.seats, 1)).astype(np.float32)
        return tuple(self.coins)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.steps = 0
        return self.toss(), {}

    def step(self, action: Any) -> Any:
        right = np.float32(np.array(action) == self.coins[:, 0])
        self.steps += 1
        return self.toss(), right - right.mean(), self.steps == 10, False, {}
