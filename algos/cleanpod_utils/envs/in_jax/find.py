"""Finds the JAX env that the flags name, and refuses what could not work."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

from ...arrays import Array, Tree
from ...errors import UsageError, require
from ...flags.declared import BaseArgs, OpponentArgs
from ...flags.saving import is_plain
from ...machine.rngs import seeded_global_rngs
from .. import ids, zero_sum
from ..spaces.matching import Saved, evaluation_spaces, is_new_env, spaces_for_run
from ..spaces.single import MASK, RawSpaces, Spaces
from ..spaces.team import TeamSpaces
from .base import JaxEnv
from .gymnax_envs import Gymnax, import_gymnax
from .plain import PlainEnv, UsersEnv, takes_a_key
from .suites import SUITES
from .team_suites import TEAM_SUITES, JaxMarl, jaxmarl_classes
from .teams import JaxTeam, TeamOfOne, is_team

SUPPORTED = (
    f"Anakin runs gymnax's envs, those of {'/, '.join(SUITES | TEAM_SUITES)}/, and your own as "
    "my_module:MyEnv; docs/envs.md shows how to write one, or to wrap another library's."
)


def make_plain(args: BaseArgs, kwargs: dict[str, Any], suites: Mapping[str, Any]) -> PlainEnv:
    env_id = args.env_id
    prefix = env_id.partition("/")[0]
    require(
        prefix in suites or prefix not in TEAM_SUITES, f"{env_id} is a team; train it with anakin_ippo.py."
    )
    try:
        with seeded_global_rngs(args.seed):  # a constructor may draw its layout
            return (
                suites[prefix](env_id, kwargs) if prefix in suites else own_or_gymnax(env_id, kwargs, suites)
            )
    except UsageError:
        raise
    except (TypeError, ValueError, KeyError, NotImplementedError, AssertionError) as error:
        raise UsageError(f"cannot make {env_id}: {error}. Check --env-kwargs.") from None


def own_or_gymnax(env_id: str, kwargs: dict[str, Any], suites: Mapping[str, Any]) -> PlainEnv:
    module, _, name = env_id.rpartition(":")
    try:
        user = ids.import_user_module(module) if module else None  # which may also register an id
    except UsageError as error:
        raise UsageError(f"{error} {SUPPORTED}") from None
    on_host = f"{env_id} is not written in JAX; train envs on the host with sebulba_ppo.py. {SUPPORTED}"
    make: Any = getattr(user, name, None)
    if make is None:
        gymnax = import_gymnax()
        if name not in gymnax.registered_envs:
            require(not ids.is_host_env(name), on_host)
            raise ids.unknown_env(name, [*gymnax.registered_envs, *(dir(user) if user else [])], SUPPORTED)
        make = functools.partial(gymnax.make, name)
    require(
        callable(make),
        f"{env_id} is a {type(make).__name__}; name a class, or a function that makes the env.",
    )
    taken = inspect.signature(make if hasattr(user, name) else type(make()[0])).parameters
    own = {key: value for key, value in kwargs.items() if key in taken}
    made = make(**own)
    env = made[0] if isinstance(made, tuple) else made
    if hasattr(env, "step_env") and hasattr(env, "default_params"):
        return Gymnax(made, {key: kwargs[key] for key in kwargs.keys() - own}, is_users=bool(module))
    if "MultiAgentEnv" in jaxmarl_classes(env):
        require("jaxmarl" in suites, f"{env_id} is a team; train it with anakin_ippo.py.")
        return JaxMarl(env_id, made if len(own) == len(kwargs) else make(**kwargs), is_builtin=False)
    is_of_the_host = isinstance(env, gym.Env | gym.vector.VectorEnv) or hasattr(env, "possible_agents")
    require(takes_a_key(env) or not is_of_the_host, on_host)
    return UsersEnv(made if len(own) == len(kwargs) else make(**kwargs))


def cache_key(env_id: str, kwargs: dict[str, Any], plain: PlainEnv) -> object:
    """Returns a key that is equal for two envs only if they are sure to compile to the same program."""
    return (env_id, repr(kwargs)) if plain.is_builtin and is_plain(kwargs) else object()


def first_masks(plain: PlainEnv, masks_of: Callable[[Tree, Tree], Tree]) -> Tree:
    """Returns the first action masks for checking, as compiled code cannot refuse a later one's values."""

    def masks(key: Array) -> Tree:
        return masks_of(*plain.reset(key))

    shapes = jax.eval_shape(masks, jax.random.PRNGKey(0))
    if all(x.dtype == bool for x in jax.tree.leaves(shapes)):
        return jax.tree.map(lambda x: np.ones(x.shape, bool), shapes)
    return jax.device_get(jax.jit(masks)(jax.random.PRNGKey(0)))


def read_spaces(
    args: BaseArgs, plain: PlainEnv, factored: bool, strict: bool, agent: int | None = None
) -> Spaces:
    """Returns the spaces of the env, or of one agent of a team."""

    def own(x: Any) -> Any:
        return x if agent is None else x[agent]

    declared = RawSpaces(own(plain.observation_space), own(plain.action_space))
    mask = None
    if MASK in getattr(declared.observation, "spaces", ()):
        mask = first_masks(plain, lambda raw, _: own(raw)[MASK])
    elif masks := plain.action_masks:
        mask = first_masks(plain, lambda _, state: own(masks(state)))
        declared = declared._replace(mask_source="action_masks()", mask=mask)
    spaces = Spaces.of(declared, args.obs_layout, 1, args.action_mask is not False, factored, strict)
    if spaces.mask:
        spaces.flags(mask)
    for part in spaces.parts:
        if part["path"] == ["step_count"] and plain.clock_limit:
            part["scale"] = plain.clock_limit
    return spaces


def build_jax_env[Args: BaseArgs, Env: JaxEnv](
    args: Args,
    saved: Saved | None,
    suites: Mapping[str, Any],
    read: Callable[[PlainEnv, bool], tuple[PlainEnv, Any]],
    kind: type[Env],
) -> Env:
    """Makes and checks the env. `read(plain, strict)` returns the env to step and its spaces."""
    plain = make_plain(args, args.env_kwargs, suites)
    if is_new_env(args, saved):
        plain.check()
    plain, spaces = read(plain, not saved)
    env = kind(plain, spaces_for_run(args, spaces, saved), cache_key(args.env_id, args.env_kwargs, plain))
    if args.eval_env_kwargs:
        kwargs = args.env_kwargs | args.eval_env_kwargs
        plain, spaces = read(make_plain(args, kwargs, suites), False)
        env.for_evaluation = kind(
            plain, evaluation_spaces(spaces, env.spaces), cache_key(args.env_id, kwargs, plain)
        )
    if args.capture_video:
        try:
            obs, state = env.reset(jax.random.PRNGKey(0))
            env.render(state, obs)
        except Exception as error:
            raise UsageError(
                f"{args.env_id} cannot render here ({error}); leave out --capture-video."
            ) from None
    return env


def with_mask[Args: BaseArgs](args: Args, is_masked: bool) -> Args:
    hint = "--action-mask needs action_masks(state), or action_mask in the observation; leave it out."
    require(is_masked or not args.action_mask, hint)
    return dataclasses.replace(args, action_mask=is_masked)


def find_jax_env[Args: BaseArgs](
    args: Args, saved: Saved | None, factored: bool = True
) -> tuple[Args, JaxEnv]:
    """Returns a copy of `args` with what was found out about the env, and the env.

    An action of several choices is one choice among their combinations, unless `factored`.
    """
    env = build_jax_env(
        args, saved, SUITES, lambda x, strict: (x, read_spaces(args, x, factored, strict)), JaxEnv
    )
    return with_mask(args, bool(env.spaces.mask)), env


def find_jax_team[Team: OpponentArgs](
    args: Team, saved: Saved | None, centralized: bool
) -> tuple[Team, JaxTeam]:
    """Does what `find_jax_env` does, for any number of agents. A `centralized` critic gets more inputs."""

    def read(plain: Any, strict: bool) -> tuple[PlainEnv, TeamSpaces]:
        plain = plain if is_team(plain) else TeamOfOne(plain)
        numbers = range(len(plain.action_space))
        each = [read_spaces(args, plain, True, strict, n) for n in numbers]
        has_masks = any(own.mask for own in each)
        each = [dataclasses.replace(own, mask="") for own in each]  # the team has it

        def first_step(key: Array) -> tuple[Array, Array]:
            _, state = plain.reset(key)
            reward = plain.step(key, state, jax.tree.map(jnp.asarray, plain.action_space.sample())).reward
            return jnp.asarray(reward), jnp.asarray(plain.global_state(state) if plain.global_state else [])

        reward, whole = jax.eval_shape(first_step, jax.random.PRNGKey(0))
        return plain, TeamSpaces.of(
            list(plain.agents or numbers),
            each,
            centralized,
            whole.size,
            masked=has_masks,
            has_masks=has_masks,
            cooperative=plain.cooperative or reward.size == 1,
            turn_based=plain.turn_based,
        )

    env = build_jax_env(args, saved, SUITES | TEAM_SUITES, read, JaxTeam)
    hint = "an illegal move ends a game of Pgx; leave out --no-action-mask."
    require(env.spaces.masked or not env.spaces.turn_based, hint)
    if env.plain.scripted:
        args = dataclasses.replace(args, opponents=tuple(sorted({*args.opponents, *env.plain.scripted})))

    def random_play() -> np.ndarray | None:  # Pgx's games, the only turn-based ones, are all zero-sum
        return None if env.spaces.turn_based else np.asarray(jax.jit(env.random_returns)())

    args = zero_sum.with_zero_sum(args, env.spaces, random_play)
    return with_mask(args, env.spaces.masked), env
