"""Plain JAX envs whose right answers are known."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete


class Walk:
    """Observes its steps, and pays `pay` for each. Action 1 ends it; else time is up after 3."""

    observation_space = Box(0, 3, (1,))
    action_space = Discrete(2)

    def __init__(self, pay=1):
        self.pay = pay

    def reset(self, key):
        return jnp.zeros(1), 0

    def step(self, key, time, action):
        return jnp.float32([time + 1]), time + 1, self.pay, action == 1, time == 2, {"time": time + 1}


def walk(**options):
    return Walk(**options)


class Open(NamedTuple):
    doors: jax.Array


class Doors:
    """Two choices. Each pays the number of its door, or NaN for a locked one."""

    observation_space = Dict(light=Discrete(2), dial=Box(0, 1, ()))
    action_space = MultiDiscrete([3, 3])

    def reset(self, key):
        return {"light": 1, "dial": 0.5}, Open(jax.random.randint(key, (2,), 0, 3))

    def action_masks(self, state):
        return jnp.arange(3) <= state.doors[:, None]

    def step(self, key, state, action):
        reward = jnp.where(action > state.doors, jnp.nan, action).sum()
        return {"light": 0, "dial": 0.5}, state, reward, True, False, {}

    def render(self, state):
        return np.full((16, 16, 3), 0.8)


class Faulty(Walk):
    def __init__(self, fault):
        self.pay = 1
        self.fault = fault
        wrong = {
            "space": {"action_space": 2},
            "reset": {"reset": lambda key: jnp.zeros(1)},
            "singular": {"action_mask": lambda state: jnp.ones(2, bool)},
            "mask": {"action_masks": lambda state: jnp.ones(3, bool)},
        }
        vars(self).update(wrong.get(fault, {}))

    def step(self, key, time, action):
        values = list(super().step(key, time, action))
        if self.fault == "self":
            self.pay += 1
        if self.fault == "dice":
            values[2] = np.random.normal()
        if self.fault == "five":
            del values[4]
        if self.fault == "flag":
            values[3] = 1.0
        return values


class Resetless:
    observation_space = action_space = Discrete(2)
    step = Walk.step


class Dull:
    """Shows and pays nothing, and never ends. With `poison`, its number 3 is NaN from step 70 on."""

    observation_space = Box(-1, 1, (5,))
    action_space = Discrete(2)

    def __init__(self, poison=False):
        self.poison = poison

    def reset(self, key):
        return jnp.zeros(5), 0

    def step(self, key, time, action):
        obs = jnp.zeros(5).at[3].set(jnp.where(self.poison & (time >= 70), jnp.nan, 0))
        return obs, time + 1, 0.0, False, False, {}
