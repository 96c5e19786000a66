"""gymnax envs whose right answers are known."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import FlattenObservationWrapper, GymnaxWrapper


@struct.dataclass
class State(environment.EnvState):
    luck: jax.Array  # uniform in [0, 1), drawn at each reset


class Toy(environment.Environment):
    """Observes the step count, and pays 1 a step for 7 steps."""

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=7)

    def observation_space(self, params):
        return spaces.Box(0, 10, (1,))

    def action_space(self, params):
        return spaces.Discrete(2)

    def get_obs(self, state, params=None, key=None):
        return jnp.float32([state.time])

    def outcome(self, state, action):
        return 1.0, False

    def reset_env(self, key, params):
        state = State(time=0, luck=jax.random.uniform(key))
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        info = {"time": state.time, "costs": {"holding": 2}}
        return self.get_obs(state), state, *self.outcome(state, action), info


class Doubled(Toy):
    """Has a `step` of its own, as a wrapper does."""

    def step(self, key, state, action, params=None):
        obs, state, reward, *rest = super().step(key, state, action, params)
        return obs, state, 2 * reward, *rest


class Pension(Toy):
    """1 a step, or 6 at once and the end. At gamma 0.9 staying is worth 10, if the limit bootstraps."""

    def get_obs(self, state, params=None, key=None):
        return jnp.ones(1)

    def outcome(self, state, action):
        return jnp.where(action, 6.0, 1.0), action == 1


class Darts(Toy):
    """One throw at (7, -2.5). Outside its bounds the reward is NaN."""

    def action_space(self, params):
        return spaces.Box(jnp.array([2.0, -3.0]), jnp.array([10.0, -1.0]), (2,))

    def outcome(self, state, action):
        miss = jnp.abs((action - jnp.array([7, -2.5])) / jnp.array([4, 1])).sum()
        return jnp.where(self.action_space(None).contains(action), -miss, jnp.nan), True


class Cursed(Toy):
    """A share of the episodes has NaN rewards."""

    def __init__(self, share):
        self.share = share

    def outcome(self, state, action):
        return jnp.where(state.luck < self.share, jnp.nan, 1.0), False


class Mixed(Toy):
    def observation_space(self, params):
        return spaces.Dict({"time": spaces.Discrete(8), "luck": spaces.Box(0, 1, ())})

    def get_obs(self, state, params=None, key=None):
        return {"time": jnp.int32(state.time), "luck": state.luck}


class Picture(Toy):
    def observation_space(self, params):
        return spaces.Box(0, 1, (36, 36, 3))

    def get_obs(self, state, params=None, key=None):
        return jnp.full((36, 36, 3), state.luck)


class MixedCue(Mixed):
    """Pays 1 a step for saying whether the luck, which it shows, is above a half."""

    def outcome(self, state, action):
        return jnp.float32(action == (state.luck > 0.5)), False


class PictureCue(Picture):
    outcome = MixedCue.outcome


class Lavish(Toy):
    def outcome(self, state, action):
        return jnp.where(state.luck < 0.01, 1e25, 1.0), False


class Doors(Toy):
    """1 for the highest door that is open, and NaN for a locked one."""

    def action_space(self, params):
        return spaces.Discrete(3)

    def action_masks(self, state, params):
        return jnp.arange(3) <= 3 * state.luck

    def outcome(self, state, action):
        highest = jnp.floor(3 * state.luck)
        return jnp.where(action > highest, jnp.nan, action == highest), True


def wrapped_doors():
    return FlattenObservationWrapper(Doors())


class Cockpit(Doors):
    """The same doors, and an image beside a vector."""

    def observation_space(self, params):
        return spaces.Dict({"dial": spaces.Box(0, 1, (1,)), "window": spaces.Box(0, 1, (20, 20, 1))})

    def get_obs(self, state, params=None, key=None):
        return {"dial": state.luck[None], "window": jnp.full((20, 20, 1), state.luck)}


class TwoAims(Toy):
    def outcome(self, state, action):
        return jnp.ones(2), False


class Additive(Doors):
    def action_masks(self, state, params):
        return jnp.array([0, 0, -jnp.inf])


class Wage(Toy):
    """Pays `pay` a step, or the `pay` of an object. With no pay, NaN."""

    def __init__(self, pay=1):
        self.pay = getattr(pay, "pay", pay)

    def outcome(self, state, action):
        return jnp.nan if self.pay is None else self.pay, False


PAY = 1


def global_wage():
    return Wage(PAY)


class Arm(Toy):
    def __init__(self, reach=1):
        self.reach = reach

    def action_space(self, params):
        return spaces.Box(-self.reach, self.reach, (1,))

    def outcome(self, state, action):
        return action[0], False


class Dated(Pension):
    """As before gymnax 1.0: its one flag also tells of the time limit."""

    def step_env(self, key, state, action, params):
        obs, state, reward, done, info = super().step_env(key, state, action, params)
        return obs, state, reward, done | (state.time >= params.max_steps_in_episode), info


def wrapped_dated():
    return FlattenObservationWrapper(Dated())


class Unlimited(Toy):
    default_params = environment.EnvParams()


class OneThrow(Darts):
    default_params = environment.EnvParams()


class Careless(GymnaxWrapper):
    def __init__(self, fault):
        super().__init__(Toy())
        self.fault = fault

    def step(self, key, state, action, params):
        outcome = self._env.step(key, state, action, params)
        if self.fault == "takes five":
            obs, state, reward, done, info = outcome
        obs, state, reward, terminated, truncated, info = outcome
        if self.fault == "gives five":
            return obs, state, reward, terminated | truncated, info
        return 2 * obs, *outcome[1:]


def careless(fault):
    return Careless(fault)


class OneDoor(Doors):
    """It never terminates, and at an episode's start only the first door is open."""

    def action_masks(self, state, params):
        return jnp.arange(3) <= 3 * state.time

    def outcome(self, state, action):
        return 0.0, False


@struct.dataclass
class Tally:
    env_state: object
    episodes: jax.Array


def tallied():
    """`OneDoor` under a wrapper that counts its episodes, as a curriculum would."""

    class Tallying(GymnaxWrapper):
        def reset(self, key, params=None):
            obs, state = self._env.reset(key, params)
            return obs, Tally(state, jnp.float32(0))

        def step(self, key, state, action, params=None):
            obs, own, reward, terminated, truncated, info = self._env.step(
                key, state.env_state, action, params
            )
            episodes = state.episodes + (terminated | truncated)
            return obs, Tally(own, episodes), reward, terminated, truncated, info | {"tally": episodes}

    return Tallying(OneDoor())
