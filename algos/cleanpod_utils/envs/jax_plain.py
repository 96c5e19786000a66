"""The plain form of an env that is written in JAX. A user's own has it, and each library is adapted to it."""

import contextlib
import inspect
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Array, Tree
from ..errors import UsageError, require

NO_VALUES = (
    "compiled code does not know an array's values. Use jax.numpy, jnp.where in the place of `if`, & | ~ for "
    "and, or and not, and jnp.array(table)[index]."
)


class Outcome(NamedTuple):
    """What `step` gives."""

    raw: Tree  # the observation
    state: Tree
    reward: Array
    terminated: Array
    truncated: Array
    info: dict[str, Any]


def takes_a_key(env: Any) -> bool:
    """As an env in JAX does, and none on the host."""
    return hasattr(env, "step") and len(inspect.signature(env.step).parameters) >= 3


class PlainEnv:
    """One env, with its own observations, states and actions. It never resets itself."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    action_masks: Callable[[Tree], Tree] | None = None  # of a state, if the mask is not in the observation
    render: Callable[[Tree], Array] | None = None  # an RGB picture of a state

    agents: Sequence[str] = ()  # of a team, if they have names
    scripted: Sequence[str] = ()  # agents that the env moves itself, whatever their actions are
    global_state: Callable[[Tree], Array] | None = None  # of a team, for a centralised critic
    cooperative = False  # whether a team is known to be, though it is paid agent by agent
    turn_based = False
    time_limit: int | None = None  # in steps, if it is known to end every episode
    clock_limit: int | None = None  # the highest value of a step_count in the observation
    steps_per_reset = 1  # one first state is drawn for each this many steps
    is_stock = True  # its library's own, with no code of the user's
    resets_itself = False  # gymnax's wrappers do after all, and have the final observation in `info`

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        """The first observation and state."""
        raise NotImplementedError

    def step(self, key: Array, state: Tree, action: Tree) -> Outcome:
        raise NotImplementedError

    def try_a_step(self) -> None:
        """Refuses an env that would be learned wrongly."""

    def first_raw(self) -> Tree:
        """Its shapes."""
        return jax.eval_shape(self.reset, jax.random.PRNGKey(0))[0]


class UsersEnv(PlainEnv):
    """Each member is checked as JAX traces it, which costs the compiled code nothing."""

    is_stock = False

    def __init__(self, env: Any) -> None:
        self.env = env
        self.name = type(env).__name__
        for member in ("observation_space", "action_space"):
            space = getattr(env, member, None)
            cure = "set it to one of gymnasium.spaces, as Box(-1, 1, (3,)) or Discrete(2)"
            require(
                isinstance(space, gym.Space),
                f"{self.name}.{member} is {space!r}, of {type(space).__module__}; {cure}.",
            )
            setattr(self, member, space)
        self.render = getattr(env, "render", None)
        self.global_state = getattr(env, "global_state", None)
        cure = f"{self.name}.action_mask would be ignored; name it action_masks(state)."
        require(hasattr(env, "action_masks") or not callable(getattr(env, "action_mask", None)), cure)
        if hasattr(env, "action_masks"):
            self.action_masks = self.masks_of

    @contextlib.contextmanager
    def calling(self, member: str) -> Iterator[None]:
        """`member` is its name and arguments."""
        require(hasattr(self.env, member.split("(")[0]), f"{self.name} has no method {member}; add it.")
        fields = dict(getattr(self.env, "__dict__", {}))
        try:
            yield
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[2:]
            require(frames, f"{error}; write it as {self.name}.{member}.")
            where = f"{self.name}.{member} failed in line {frames[0].lineno} of {frames[0].filename}"
            if isinstance(error, jax.errors.JAXTypeError):
                raise UsageError(f"{where}: {NO_VALUES}") from None
            raise RuntimeError(f"{where}; check that it takes its arguments in this order") from error
        for name, x in getattr(self.env, "__dict__", {}).items():
            cure = "compiled code runs that only once. Keep what changes in the state"
            is_cached = name not in fields and hasattr(type(self.env), name)
            require(x is fields.get(name) or is_cached, f"{self.name}.{member} sets self.{name}, but {cure}.")

    def try_a_step(self) -> None:
        """Refuses an env that draws outside JAX, which shows in programs that differ from trace to trace."""

        def trace() -> str:
            def first_step(key: Array) -> Tree:
                raw, state = self.reset(key)
                return raw, self.step(key, state, action)[:-1]

            return jax.jit(first_step).lower(jax.random.PRNGKey(0)).as_text()

        def global_rngs() -> str:
            return repr((random.getstate(), np.random.get_state()))

        action = jax.tree.map(jnp.asarray, self.action_space.sample())
        before = global_rngs()
        program = trace()
        tries = 0 if global_rngs() == before else 16  # it may have been another thread that drew
        cure = "compiled code draws that only once. Use jax.random with the key"
        require(
            all(trace() == program for _ in range(tries)),
            f"{self.name} draws from random or np.random, but {cure}.",
        )

    def require_values(self, member: str, values: Any, names: str) -> None:
        count = len(values) if isinstance(values, tuple | list) else 1
        require(count == len(names.split()), f"{self.name}.{member} gave {count} value(s); return {names}.")
        self.require_within(f"{self.name}.{member} gave an observation", values[0], self.observation_space)
        for x in jax.tree.leaves(values[1]):
            cure = "make it arrays, or a tuple, dict, NamedTuple or flax.struct.dataclass of arrays"
            is_array = isinstance(x, jax.Array | np.ndarray | np.generic | int | float)
            require(is_array, f"{self.name}.{member} gave a state with a {type(x).__name__} in it; {cure}.")

    def require_within(self, what: str, x: Any, space: Any) -> None:
        cure = f"but its observation_space has {space}; mend one, and return obs before state."
        if isinstance(space, gym.spaces.Dict):
            require(isinstance(x, dict) and x.keys() >= space.keys(), f"{what} without those keys, {cure}")
            for key in space:
                self.require_within(what, x[key], space[key])
        elif isinstance(space, gym.spaces.Tuple):
            has_parts = isinstance(x, tuple | list) or np.ndim(x)
            require(has_parts and len(x) == len(space), f"{what} without {len(space)} parts, {cure}")
            for part, own in zip(x, space):
                self.require_within(what, part, own)
        else:
            require(not isinstance(x, dict | str | None), f"{what} that is a {type(x).__name__}, {cure}")
            shape = jnp.asarray(x).shape
            fits = [n for n in shape if n != 1] == [n for n in space.shape or () if n != 1]
            require(fits, f"{what} of the shape {shape}, {cure}")

    def masks_of(self, state: Tree) -> Tree:
        with self.calling("action_masks(state)"):
            return self.env.action_masks(state)

    def reset(self, key: Array) -> tuple[Tree, Tree]:
        with self.calling("reset(key)"):
            values = self.env.reset(key)
        self.require_values("reset", values, "obs, state")
        return values[0], jax.tree.map(jnp.asarray, values[1])

    def step(self, key: Array, state: Tree, action: Tree) -> Outcome:
        with self.calling("step(key, state, action)"):
            values = self.env.step(key, jax.tree.map(jnp.asarray, state), action)  # a copy, to write into
        self.require_values("step", values, "obs, state, reward, terminated, truncated, info")
        outcome = Outcome(*values)
        before, after = (jax.tree.map(jnp.shape, x) for x in (state, outcome.state))
        require(
            repr(before) == repr(after),
            f"{self.name}.step gave a state of the shapes {after}, but reset {before}; make them alike.",
        )
        require(isinstance(outcome.info, dict), f"{self.name}.step gave no dict as its info; give {{}}.")
        for name in ("reward", "terminated", "truncated"):
            x = getattr(outcome, name)
            cure = "give a number" if name == "reward" else "give True or False"
            require(
                not isinstance(x, dict | str | None), f"{self.name}.step gave {x!r:.20} as {name}; {cure}."
            )
            is_float = jnp.issubdtype(jnp.asarray(x).dtype, jnp.floating)
            require(name == "reward" or not is_float, f"{self.name}.step gave a float as {name}; {cure}.")
        return outcome
