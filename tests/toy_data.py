"""Envs whose scores are easy to get wrong."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv


class Pages(gym.Env):
    """Reads a book of 20 pages in turn, whatever the seed. An episode is one page, and pays its number."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)
    page = 0

    def reset(self, *, seed=None, options=None):
        self.page = self.page % 20 + 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(self.page), True, False, {}


def pages(num_envs):
    return gym.vector.SyncVectorEnv([Pages] * num_envs)


class Readers(ParallelEnv):
    """`Pages` for a team, in which each agent is paid its `share`."""

    def __init__(self, shares=None):
        self.shares = shares or {"a": 0.5, "b": 0.5}
        self.possible_agents = list(self.shares)
        self.book = Pages()

    def observation_space(self, agent):
        return Pages.observation_space

    def action_space(self, agent):
        return Pages.action_space

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents
        return dict.fromkeys(self.agents, self.book.reset()[0]), {}

    def step(self, actions):
        obs, page, *_ = self.book.step(0)
        self.agents = []
        rewards = {agent: share * page for agent, share in self.shares.items()}
        return (
            dict.fromkeys(actions, obs),
            rewards,
            dict.fromkeys(actions, True),
            dict.fromkeys(actions, False),
            {},
        )


class Arcade(Pages):
    """Each step pays 1 and costs a life, but a reset starts a new game, as under AtariPreprocessing."""

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {"lives": 3}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, False, False, {"lives": 2}


class EndAtEachStep(gym.Wrapper):
    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        return obs, reward, True, truncated, info


def arcade():
    return EndAtEachStep(gym.wrappers.RecordEpisodeStatistics(Arcade()))


class Draw(AECEnv):
    """A game that is drawn after one move. Unless they `leave`, its players stay for ever."""

    possible_agents = ["white", "black"]

    def __init__(self, leave=True):
        self.leave = leave

    def observation_space(self, agent):
        return Discrete(2)

    action_space = observation_space

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.agent_selection = "white"
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if action is None and self.leave:
            self._was_dead_step(action)
        else:
            self.terminations = dict.fromkeys(self.agents, True)
