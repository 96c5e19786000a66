"""Gymnasium envs whose right answers are known."""

import signal
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple


class Toy(gym.Env):
    """`t` counts this episode's steps, `age` all of them."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float32)
    action_space = Discrete(2)
    limit = 7
    age = 0

    def observe(self):
        return np.float32([self.t])

    def outcome(self, action):
        return 1.0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t, self.age = self.t + 1, self.age + 1
        reward, terminated = self.outcome(action)
        return self.observe(), reward, terminated, self.t >= self.limit, {"age": self.age, "note": "text"}


class Pension(Toy):
    """1 a step, or 5 at once and the end. At gamma 0.9 staying is worth 10, if the limit bootstraps."""

    limit = 4

    def observe(self):
        return np.float32([1])

    def outcome(self, action):
        return (5.0, True) if action else (1.0, False)


class Darts(Toy):
    """One throw at (7, -2.5), within bounds far from [-1, 1]."""

    action_space = Box(np.float32([2, -3]), np.float32([10, -1]))

    def outcome(self, action):
        return -float(np.abs((action - [7, -2.5]) / [4, 1]).sum()), True


class FarAway(Toy):
    """Pays for naming the side of 1000 that the observation is on."""

    def observe(self):
        self.side = self.np_random.integers(2)
        return np.float32([999.5 + self.side])

    def outcome(self, action):
        return float(action == self.side), False


class ShortOrLong(Toy):
    """Episodes of 1 or 100 steps, evenly."""

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.limit = self.np_random.choice([1, 100])
        return first


class Recall(Toy):
    """A cue, 10 blank steps, then 1 for naming the cue and -1 for the other. Guessing scores 0."""

    observation_space = Box(0, 1, (3,), np.float32)
    limit = 99

    def observe(self):
        if self.t == 0:
            self.cue = self.np_random.integers(2)
        return np.float32([self.t == 0 and self.cue == 0, self.t == 0 and self.cue == 1, self.t == 11])

    def outcome(self, action):
        return (1.0 if action == self.cue else -1.0, True) if self.t == 12 else (0.0, False)


class Boundless(Toy):
    action_space = Box(np.float32([0, -np.inf]), np.float32([1, np.inf]))


class Faulty(Toy):
    def __init__(self, fault):
        self.fault = fault

    def observe(self):
        if self.age < 100:
            return super().observe()
        Path("fault").touch()
        if self.fault == "raise":
            raise ConnectionError("the simulator went away")
        if self.fault == "hang":
            time.sleep(1000)
        return np.float32([np.nan])


class Stuck(Toy):
    """Hangs at its 100th step; or, in an evaluation after training has begun, hangs or exits."""

    trained = False

    def __init__(self, where):
        self.where = where

    def outcome(self, action):
        Stuck.trained |= self.age > 2 * self.limit  # which is longer than an evaluation
        if self.age == 100 if self.where == "training" else Stuck.trained and self.age == 1:
            Path("fault").touch()
            if self.where == "exit":
                sys.exit(0)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # as inside a simulator's own code
            time.sleep(1000)
        return 1.0, False


class Spike(FarAway):
    """One reward, at this step of its life, is `reward`."""

    def __init__(self, reward, age=100):
        self.spike = age, reward

    def outcome(self, action):
        return (self.spike[1], False) if self.age == self.spike[0] else super().outcome(action)


class Chatty(Toy):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"a\rb": 1, 'c,"d"\ne': 2}


class Uneven(FarAway):
    """While the file `slow` exists, the envs of one thread dawdle."""

    def outcome(self, action):
        if Path("slow").exists() and threading.current_thread() is threading.enumerate()[-1]:
            time.sleep(0.002)
        return super().outcome(action)


OBSERVATIONS = {
    "discrete": Discrete(4, start=-1),
    "float64": Box(-1, 1, (2, 3), np.float64),
    "scalar": Box(-1, 1, ()),
    "dict": Dict(a=Box(-1, 1, (2,)), b=Tuple([Discrete(3), MultiBinary(2), MultiDiscrete([2, 3])])),
    "hwc": Box(0, 255, (40, 50, 3), np.uint8),
    "chw": Box(0, 1, (2, 20, 20), np.float32),
    "grey": Box(0, 255, (37, 37), np.uint8),
    "stacked": Box(0, 255, (2, 36, 36, 3), np.uint8),
    "text": Text(4),
}


class Shaped(Toy):
    def __init__(self, obs="float64"):
        self.observation_space = OBSERVATIONS[obs]
        self.action_space = Discrete(3, start=5)

    def observe(self):
        return self.observation_space.sample()


def make_env():
    return gym.wrappers.TransformReward(Toy(), lambda reward: 2 * reward)


def make_cartpole():
    return gym.make("CartPole-v1")


for env in (
    Stuck,
    Spike,
    Chatty,
    Toy,
    Pension,
    Darts,
    FarAway,
    ShortOrLong,
    Recall,
    Boundless,
    Faulty,
    Uneven,
    Shaped,
):
    gym.register(f"{env.__name__}-v0", env, disable_env_checker=True)


class Gamble(Toy):
    """A sure loss of 1, or one of 300 once in 100 times, which is three times as bad."""

    def outcome(self, action):
        return -300.0 * (self.np_random.random() < 0.01) if action else -1.0, True


class Combination(Toy):
    """Pays 1 for eight actions that take turns. Any other ends the episode."""

    observation_space = Discrete(9)
    limit = 99

    def observe(self):
        return self.t

    def outcome(self, action):
        is_right = action == self.t % 2
        return float(is_right and self.t == 8), self.t == 8 or not is_right


class Dull(gym.Env):
    """Shows and pays nothing, and never ends. With `poison`, its number 3 is NaN from step 70 on."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (5,)), Discrete(2)

    def __init__(self, poison=False):
        self.poison, self.t = poison, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(5, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.float32([0, 0, 0, np.nan if self.poison and self.t > 70 else 0, 0]), 0.0, False, False, {}
