"""Gymnasium envs with composite spaces, masks and faults. Each shows a cue, and pays for answering it."""

import copy
import os
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple, flatten

from toy_envs import Toy


class Cue(Toy):
    """1 a step for naming the cue, so 7 at best."""

    observation_space = Box(0, 1, (2,))

    def draw(self):
        return int(self.np_random.integers(2))

    def show(self):
        return np.eye(2, dtype=np.float32)[self.cue]

    def observe(self):
        self.cue = self.draw()
        return self.show()

    def pay(self, action):
        return float(action == self.cue)

    def step(self, action):
        assert self.action_space.contains(action), action
        reward, self.t = self.pay(action), self.t + 1
        return self.observe(), reward, self.t == self.limit, False, {}


ACTIONS = {
    "multi": MultiDiscrete([[3, 2], [2, 2]], start=[[1, -1], [0, 5]]),
    "binary": MultiBinary(3),
    "integers": Box(-1, 1, (2,), np.int32),
    "nested": Dict(a=Discrete(3, start=2), b=Tuple([MultiBinary(2), Discrete(2)])),
    "floats": Dict(arm=Box(2, 4, (2,)), grip=Tuple([Box(-3, -1, ())])),
    "mixed": Tuple([Discrete(2), Box(0, 1)]),
    "vast": MultiBinary(11),
}


class Aim(Cue):
    """Each cue has its own target in the action space. 0 at best."""

    def __init__(self, action):
        (space := copy.deepcopy(ACTIONS[action])).seed(1)
        self.action_space, self.targets = space, [flatten(space, space.sample()) for _ in range(2)]

    def pay(self, action):
        return -float(abs(np.float32(flatten(self.action_space, action)) - self.targets[self.cue]).sum())


class Jobs(Cue):
    """Picks a machine and a speed. The busy machine raises, and at the end all are busy. 7 at best."""

    action_space = MultiDiscrete([3, 2])

    def __init__(self, mask):
        self.where = mask
        if mask == "method":
            self.action_masks = self.free
        if mask == "observation":
            self.observation_space = Dict(cue=Cue.observation_space, action_mask=MultiBinary(5))

    def free(self):
        return np.int8([self.busy != 0, self.busy != 1, self.busy != 2, 1, 1]) * (self.t < self.limit)

    def show(self):
        self.busy, cue = self.np_random.integers(3), super().show()
        return {"cue": cue, "action_mask": self.free()} if self.where == "observation" else cue

    def pay(self, action):
        assert action[0] != self.busy, "that machine is busy"
        return float(action[0] == (self.busy == 0) and action[1] == self.cue)

    def info(self):
        return {"action_mask": self.free()} if self.where == "info" else {}

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()


class Camera(Cue):
    """Asks for two cues, one in an image and one in a vector. 7 at best."""

    observation_space = Dict(camera=Box(0, 10, (20, 20, 1)), joints=Box(-1, 1, (1,)), task=Text(5))
    action_space = Discrete(4)

    def draw(self):
        return int(self.np_random.integers(4))

    def show(self):
        depth = np.full((20, 20, 1), 9 * (self.cue // 2), np.float32)
        return {"camera": depth, "joints": np.float32([self.cue % 2 * 2 - 1]), "task": "reach"}


class MaskedCamera(Camera):
    """The answer after the right one is forbidden."""

    def action_masks(self):
        return np.arange(4) != (self.cue + 1) % 4


class Screen(Cue):
    """The cue is the bright half of a colour image, over noise."""

    observation_space = Box(0, 255, (20, 24, 3), np.uint8)

    def show(self):
        image = np.tile(self.np_random.integers(60, size=(1, 24, 3), dtype=np.uint8), (20, 1, 1))
        image[10 * self.cue :][:10] += 150
        return image


class Echo(Cue):
    """Asks for the cue of the step before, which at the start is the first. 7 at best; 4 with one frame."""

    def observe(self):
        before, shown = getattr(self, "cue", 0), super().observe()
        self.before = before if self.t else self.cue
        return shown

    def pay(self, action):
        return float(action == self.before)


class Dice(Cue):
    def draw(self):
        return (np.random.randint(2) + random.randrange(2)) % 2


class Level(Cue):
    """Pays `level` a step, and notes the most of its kind that were open at once."""

    open_now = most_open = 0

    def __init__(self, level=1, most=99):
        assert Level.open_now < most, "the licence is in use"
        self.level, Level.open_now = level, Level.open_now + 1
        Level.most_open = max(Level.most_open, Level.open_now)

    def pay(self, action):
        return self.level

    def close(self):
        Level.open_now -= 1


class Rough(Cue):
    SPACES = {"category": Discrete(2), "bright": Box(0, 1, (36, 36, 1)), "faint": Box(0, 255, (36, 36, 1))}

    def __init__(self, fault):
        self.fault, self.observation_space = fault, Dict(eye=self.SPACES.get(fault, Cue.observation_space))
        if fault == "no seed":
            self.reset = lambda: Cue.reset(self)

    def show(self):
        pixels = np.linspace(*((30, 200) if self.fault == "bright" else (0.1, 0.4)), 36 * 36).reshape(
            36, 36, 1
        )
        shown = {"category": 2, "bright": pixels, "faint": pixels}.get(self.fault, super().show())
        return {"eye": shown * np.nan if self.fault == "nan" and self.t == self.limit else shown}

    def step(self, action):
        obs, reward, ended, _, info = outcome = super().step(action)
        changed = {"four values": (obs, reward, ended, info), "no info": (*outcome[:4], None)}
        return changed.get(self.fault, outcome)


class Traced(Cue):
    def pay(self, action):
        Path(f"worker-{os.getpid()}").touch()
        return super().pay(action)


def clipped():
    return gym.wrappers.ClipReward(gym.wrappers.RecordEpisodeStatistics(Level()), 0, 0.1)


def make_envs(num_envs, mode="NextStep", name="Cue", **options):
    one = {"Toy": Toy}.get(name) or globals()[name]
    return gym.vector.SyncVectorEnv([lambda: one(**options)] * num_envs, autoreset_mode=mode)


def wrapped_envs(num_envs):
    return gym.wrappers.vector.RecordEpisodeStatistics(make_envs(num_envs))
