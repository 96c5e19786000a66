"""Checks that a saved network fits an env, and gives the spaces through which it reads that env."""

import dataclasses
import itertools
from typing import Any, Protocol

import numpy as np

from ...errors import UsageError, require
from ...flags.declared import BaseArgs
from ...flags.saving import env_of, saved_form
from . import actions, observations, summaries
from .single import Spaces
from .team import TeamSpaces

HINT = "give an env with the spaces that the run was trained on"


class Saved(Protocol):
    """Stands for a `Checkpoint`, which this layer may not import."""

    @property
    def spaces(self) -> Any: ...

    @property
    def meta(self) -> dict[str, Any]: ...

    @property
    def is_source(self) -> bool: ...


def accepts(action: dict[str, Any], saved: dict[str, Any]) -> bool:
    """Returns whether an env takes every action of a network that was made for the `saved` action space."""

    def takes(part: dict[str, Any], old: dict[str, Any]) -> bool:
        if "children" in part and "children" in old:
            new, before = (dict(zip(x.get("keys", itertools.count()), x["children"])) for x in (part, old))
            return new.keys() == before.keys() and all(takes(new[key], before[key]) for key in new)
        if "low" in part and "low" in old and np.shape(part["low"]) == np.shape(old["low"]):
            return bool(
                np.all(np.less_equal(part["low"], old["low"]) & np.less_equal(old["high"], part["high"]))
            )
        return part == old

    return takes(action.get("tree", action), saved.get("tree", saved)) and action.get("n") == saved.get("n")


def agent_as_trained(spaces: Spaces, saved: Spaces) -> Spaces:
    now, before = (
        {observations.name_of(part): part | {"scale": None} for part in own.parts} for own in (spaces, saved)
    )
    for name in sorted(now.keys() | before.keys()):
        new, old = (
            summaries.of_observation(x[name], fully=True) if name in x else "absent" for x in (now, before)
        )
        require(now.get(name) == before.get(name), f"{name} is {new}, but was {old}; {HINT}.")
    require(
        spaces.frames == saved.frames, f"the run was trained with --frame-stack {saved.frames}; leave it out."
    )
    new, old = actions.summary(spaces.action), actions.summary(saved.action)
    require(accepts(spaces.action, saved.action), f"the actions are {new}, but were {old}; {HINT}.")
    return dataclasses.replace(spaces, parts=saved.parts, action=saved.action)


def team_as_trained(spaces: TeamSpaces, saved: TeamSpaces) -> TeamSpaces:
    require(
        set(spaces.agents) == set(saved.agents),
        f"the agents are {spaces.agents}, but were {saved.agents}; {HINT}.",
    )
    require(
        (spaces.state_size, spaces.sees_all) == (saved.state_size, saved.sees_all),
        f"the critic would see another state than before; leave out --centralized-critic, or {HINT}.",
    )
    own = dict(zip(spaces.agents, spaces.each))
    members = [agent_as_trained(own[agent], old) for agent, old in zip(saved.agents, saved.each)]
    return dataclasses.replace(spaces, agents=saved.agents, members=list(map(dataclasses.asdict, members)))


def as_trained(spaces: Any, saved: Any) -> Any:
    """Returns an env's spaces with the saved order and bounds. Refuses any other difference."""
    hint = "a team and a single agent cannot share a network; give --init-from a run of this script."
    require(type(spaces) is type(saved), hint)
    return agent_as_trained(spaces, saved) if isinstance(spaces, Spaces) else team_as_trained(spaces, saved)


def evaluation_spaces(spaces: Any, of_training: Any) -> Any:
    """Returns the spaces under --eval-env-kwargs, as the network in training reads them."""
    try:
        return as_trained(spaces, of_training)
    except UsageError as error:
        raise UsageError(f"--eval-env-kwargs changes the env's spaces: {error}") from None


def is_new_env(args: BaseArgs, saved: Saved | None) -> bool:
    """Returns whether the env needs checking. A resumed run's own env has been accepted before."""
    return not saved or saved.is_source or env_of(saved.meta["args"]) != env_of(saved_form(args))


def spaces_for_run(args: BaseArgs, spaces: Any, saved: Saved | None) -> Any:
    """Returns the env's spaces. With a checkpoint, they take its order of parts and its action bounds.

    That network can play within wider action bounds than it was trained with, but cannot train there.
    """
    if not saved:
        return spaces
    trained = as_trained(spaces, saved.spaces)
    if not args.evaluate and is_new_env(args, saved):
        try:
            as_trained(trained, spaces)
        except UsageError:
            raise UsageError(
                "the env's actions have wider bounds than the saved network can reach; give it the old "
                "ones, as gymnasium.wrappers.RescaleAction does, or train from scratch."
            ) from None
    return trained
