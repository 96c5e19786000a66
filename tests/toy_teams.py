"""Multi-agent envs whose right answers are known."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from pettingzoo import ParallelEnv

import toy_envs
import toy_wrapped

BLANK = Box(0, 9, (1,), np.float32)


class Differ(gym.Env):
    """Two agents see the same, and the first is paid only if their actions differ."""

    observation_space, action_space = Tuple([BLANK] * 2), Tuple([Discrete(2)] * 2)

    def __init__(self, fault=None):
        self.fault, self.age = fault, 0
        print("an env may print")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return (np.float32([0]),) * 2, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t, self.age = self.t + 1, self.age + 1
        if self.fault and self.age > 40:
            Path(f"worker-{os.getpid()}").touch()
            if self.fault == "raise":
                raise ConnectionError("the simulator went away")
            time.sleep(1000)
        return (
            (np.float32([0]),) * 2,
            [float(action[0] != action[1]), 0.0],
            False,
            self.t >= 20,
            {"t": self.t},
        )


class Doors(ParallelEnv):
    """Higher doors pay more, but a random half is locked, and trying one raises. Agents differ in size."""

    possible_agents = ["small", "large"]
    metadata = {"name": "doors"}
    render_mode = None

    def __init__(self, mask_in="obs"):
        self.mask_in, self.sizes = mask_in, {"small": 3, "large": 5}

    def observation_space(self, agent):
        seen = Box(0, 1, (self.sizes[agent],))
        masked = Dict(observation=seen, action_mask=MultiBinary(self.sizes[agent]))
        return masked if self.mask_in == "obs" else seen

    def action_space(self, agent):
        return Discrete(self.sizes[agent])

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents = self.possible_agents[:]
        self.open = {a: np.int8([1, *self.rng.integers(2, size=n - 1)]) for a, n in self.sizes.items()}
        obs = {agent: np.zeros(n, np.float32) for agent, n in self.sizes.items()}
        if self.mask_in == "obs":
            return {a: {"observation": obs[a], "action_mask": self.open[a]} for a in obs}, {}
        return obs, {agent: {"action_mask": self.open[agent]} for agent in obs}

    def step(self, actions):
        assert all(self.open[agent][action] for agent, action in actions.items()), "a locked door"
        rewards = {agent: float(not self.open[agent][door + 1 :].any()) for agent, door in actions.items()}
        obs, infos = self.reset()
        self.agents = []
        return obs, rewards, dict.fromkeys(obs, True), dict.fromkeys(obs, False), infos


class Relay(ParallelEnv):
    """Agent 0 leaves after 2 steps; agent 1 meets a time limit after 4. They earn 1 and 2 a step."""

    possible_agents = [0, 1]

    def __init__(self, actions=("box", "box")):
        self.spaces = [Box(2, 10, (1,)) if kind == "box" else Discrete(2) for kind in actions]

    def observation_space(self, agent):
        return BLANK

    def action_space(self, agent):
        return self.spaces[agent]

    def state(self):
        return np.float32([[-self.t, 7]])

    def reset(self, seed=None, options=None):
        self.agents, self.t = [0, 1], 0
        return {agent: np.float32([0]) for agent in self.agents}, {}

    def step(self, actions):
        assert list(actions) == self.agents and all(self.spaces[a].contains(x) for a, x in actions.items())
        self.t += 1
        ended = {a: (a, self.t) == (0, 2) for a in actions}, {a: self.t == 4 for a in actions}
        self.agents = [agent for agent in actions if not any(flags[agent] for flags in ended)]
        return {a: np.float32([self.t]) for a in actions}, {a: a + 1 for a in actions}, *ended, {}


class TwoPoles(gym.Env):
    """CartPole, with the agents taking turns at the controls and sharing its reward."""

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode=None):
        self.env, self.render_mode = gym.make("CartPole-v1", render_mode=render_mode), render_mode
        self.observation_space = Tuple([self.env.observation_space] * 2)
        self.action_space = Tuple([self.env.action_space] * 2)
        self.render = self.env.render

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return (self.env.reset(seed=seed)[0],) * 2, {}

    def step(self, action):
        self.turn = 1 - self.turn
        obs, *rest = self.env.step(action[self.turn])
        return (obs, obs), *rest


gym.register("Differ-v0", Differ)
gym.register("TwoPoles-v0", TwoPoles)


class Lookouts(ParallelEnv):
    """Each agent sees a dark or a bright picture, and earns 1 for saying which in both of its choices."""

    possible_agents = ["north", "south"]

    def observation_space(self, agent):
        return Box(0, 255, (20, 20), np.uint8)

    def action_space(self, agent):
        return MultiBinary(2)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents = self.possible_agents
        self.cues = dict(zip(self.agents, self.rng.integers(2, size=2)))
        return {agent: np.full((20, 20), 255 * cue, np.uint8) for agent, cue in self.cues.items()}, {}

    def step(self, actions):
        rewards = {agent: float((actions[agent] == cue).all()) for agent, cue in self.cues.items()}
        obs, self.agents = self.reset()[0], []
        return obs, rewards, dict.fromkeys(obs, True), dict.fromkeys(obs, False), {}


class Legacy(Relay):
    """At the last step, agent 0 is paid 10 although it has left."""

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        return obs, rewards | ({0: 10} if self.t == 4 else {}), *rest


class Pair(gym.Env):
    """Two agents with a game each."""

    def __init__(self, *games):
        self.games = games
        self.observation_space = Tuple(game.observation_space for game in games)
        self.action_space = Tuple(game.action_space for game in games)

    def reset(self, *, seed=None, options=None):
        return tuple(game.reset(seed=seed)[0] for game in self.games), {}

    def step(self, action):
        return *zip(*(game.step(own)[:4] for game, own in zip(self.games, action))), {}


def pensions():
    return Pair(toy_envs.Pension(), toy_envs.Pension())


def darts():
    return Pair(toy_envs.Darts(), toy_envs.Darts())


THE_ONLY = Doors()


def always_the_same():
    return THE_ONLY


def two_aims():
    return Pair(toy_wrapped.TwoAims(), toy_wrapped.TwoAims())


class Duel(ParallelEnv):
    """Action 1 takes a point from the other, so rewards sum to 0. Each should learn to play it."""

    possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return BLANK

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.t = ["a", "b"], 0
        return {agent: np.float32([0]) for agent in self.agents}, {}

    def finish(self, rewards, leaving):
        acting, self.agents = self.agents, [agent for agent in self.agents if agent not in leaving]
        obs = {agent: np.float32([self.t]) for agent in acting}
        return obs, rewards, {agent: agent in leaving for agent in acting}, dict.fromkeys(acting, False), {}

    def step(self, actions):
        edge = float(actions["a"] - actions["b"])
        return self.finish({"a": edge, "b": -edge}, "ab")


class Sacrifice(Duel):
    """`a` stays and earns 1, or leaves at once, so that `b` earns 10 two steps later."""

    def step(self, actions):
        self.t += 1
        if self.t < 3:
            return self.finish({}, "a" if self.t == 1 and actions["a"] else "")
        return self.finish({"a": 1.0} if "a" in self.agents else {"b": 10.0}, "ab")


class Standoff(Duel):
    """Both load, fire or block at once. A shot hits one who loads, and a third round goes through a block."""

    def observation_space(self, agent):
        return Box(0, 3, (2,))

    def action_space(self, agent):
        return Discrete(3)

    def action_masks(self):
        return {agent: [1, ammo > 0, 1] for agent, ammo in zip("ab", self.ammo)}

    def seen(self):
        return {"a": self.ammo, "b": self.ammo[::-1]}

    def reset(self, seed=None, options=None):
        self.agents, self.t, self.ammo = ["a", "b"], 0, np.zeros(2)
        return self.seen(), {}

    def step(self, actions):
        moves = np.array([actions["a"], actions["b"]])
        hits = 1.0 * ((moves == 1) & ((moves[::-1] == 0) | (self.ammo == 3)))
        self.t, self.ammo = self.t + 1, np.minimum(3, self.ammo + (moves == 0) - (moves == 1))
        won = hits - hits[::-1]
        ends = dict.fromkeys("ab", won.any()), dict.fromkeys("ab", self.t == 30)
        return self.seen(), dict(zip("ab", won)), *ends, {}


class Thirds(gym.Env):
    """Each of three is paid its action less their mean, so returns sum to 0 but for rounding."""

    observation_space, action_space = Tuple([BLANK] * 3), Tuple([Discrete(3)] * 3)

    def reset(self, *, seed=None, options=None):
        return (np.float32([0]),) * 3, {}

    def step(self, action):
        return self.reset()[0], action - np.mean(action), True, False, {}


class Limbs(Duel):
    """`a` should raise its one number, and `b` lower its three."""

    def action_space(self, agent):
        return Box(-1, 1, (1 if agent == "a" else 3,))

    def step(self, actions):
        assert all(self.action_space(agent).contains(x) for agent, x in actions.items())
        return self.finish({"a": actions["a"].mean(), "b": -actions["b"].mean()}, "ab")


class Wages(Pair):
    """One reward for the team: `pay` a step, for 7 steps."""

    def __init__(self, pay=1):
        super().__init__(toy_wrapped.Wage(pay), toy_wrapped.Wage(pay))

    def step(self, action):
        obs, rewards, terminated, truncated, info = super().step(action)
        return obs, rewards[0], terminated[0], truncated[0], info


def normalised_wages():
    return gym.wrappers.NormalizeReward(Wages())


def clipped_wages():
    return gym.wrappers.ClipReward(gym.wrappers.RecordEpisodeStatistics(Wages()), 0, 0.1)


def arms(reach=1):
    return Pair(toy_wrapped.Arm(reach=reach), toy_wrapped.Arm(reach=reach))


class Gauges(Pair):
    """One agent's cue lies near 1,000, and the other's near 0. 14 at best."""

    def __init__(self):
        super().__init__(toy_wrapped.Gauge(offset=1000), toy_wrapped.Gauge())
