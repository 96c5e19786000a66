"""Converts between a team's observations and actions and those of a network with a row for each agent."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from ...arrays import Array, with_rows
from ...errors import require
from . import actions
from .actions import by_row
from .single import MASK, Obs, Spaces


class View(NamedTuple):
    """Holds what one env shows at one moment. The dicts are by agent."""

    obs: dict[Any, Any]
    infos: dict[Any, Any]
    acting: list[Any]
    state: Array  # for a centralised critic, or None


def padded(rows: Array, width: int, xp: Any) -> Array:
    """Pads each row with zeros. The converter to ONNX fails on `pad`, and on an empty array."""
    padding = np.zeros((len(rows), width - rows.shape[1]), rows.dtype)
    return xp.hstack([rows, padding]) if padding.size else rows


def split_info(info: dict[str, Any], agents: Sequence[int]) -> dict[int, dict[str, Any]]:
    """Splits Gymnasium's one `info` into one per agent."""
    return with_masks(dict.fromkeys(agents, info), info.get(MASK), agents)


def with_masks(infos: dict[Any, Any], masks: Any, agents: Any) -> dict[Any, Any]:
    """Adds each agent's mask, as `action_masks()` gives them, to its info. `masks` may be None."""
    if masks is None:
        return infos
    return infos | {agent: infos.get(agent, {}) | {MASK: masks[agent]} for agent in agents}


@dataclasses.dataclass
class TeamSpaces:
    """Encodes a team's observations for a network, and decodes the network's actions for the env.

    The fields are plain data, saved in checkpoints. `Obs` is [B, N, ...], and each row joins the parts below:

    vector  the agent's own, padded to the widest | its one-hot id | what only the critic sees
    image   the agent's own channels | what only the critic sees
    mask    its legal actions, or if continuous the dimensions that it uses. All False if it is absent
    """

    agents: list[Any]
    members: list[dict[str, Any]]  # each agent's `Spaces`
    state_size: int  # of the env's state(), if the critic sees that
    sees_all: bool  # whether the critic sees every agent's observation instead of a state()
    masked: bool = True  # whether the env's action masks are obeyed
    has_masks: bool | None = None  # whether its first step had any; a run of format 1 does not tell
    cooperative: bool = False  # whether the game is known to be cooperative, even with per-agent rewards
    turn_based: bool = False  # an agent that waits has one legal action, which does nothing

    def __post_init__(self) -> None:
        self.is_solo = len(self.agents) == 1  # then a saved policy takes and gives bare values, not tuples
        self.each = [Spaces(**member) for member in self.members]
        first = self.each[0]
        self.discrete = first.discrete
        self.pixels = first.pixels
        self.kind = first.kind
        self.frames = first.frames
        self.num_actions = max(own.num_actions for own in self.each)
        self.action_width = max(own.action_width for own in self.each)
        self.mask_shape = first.all_legal.shape[1:] if first.sizes else (self.num_actions,)
        self.width = 0 if self.pixels else max(own.blank_obs.vector.size for own in self.each)
        self.own_size = self.width + len(self.agents)  # the part of a vector that the policy sees
        self.own_channels = first.blank_obs.image.shape[1] if self.pixels else 0  # and of an image
        self.blank_obs = self.join([own.blank_obs._replace(mask=own.all_legal) for own in self.each])

    @classmethod
    def of(
        cls, agents: list[Any], each: list[Spaces], centralized: bool, state_size: int, **known: bool
    ) -> Self:
        """Joins the agents' spaces. A `centralized` critic sees the env's state, or else all observations."""
        require(
            len({(own.discrete, own.sizes) for own in each}) == 1,
            f"the agents' action spaces differ ({', '.join(actions.summary(own.action) for own in each)}); "
            "they must all be Discrete, all continuous, or all alike.",
        )
        if any(own.pixels for own in each):
            shapes = {None if own.blank_obs.vector is not None else own.blank_obs.image.shape for own in each}
            hint = "resize or filter them with a wrapper, or use --obs-layout vector"
            require(
                len(shapes) == 1 and None not in shapes,
                f"if one agent sees an image, all must see only images of one shape; {hint}.",
            )
            state_size = 0
        members = [dataclasses.asdict(own) for own in each]
        return cls(agents, members, state_size if centralized else 0, centralized and not state_size, **known)

    def __hash__(self) -> int:  # so that `jit` can take it as a constant
        return hash(repr(self))

    def join(self, members: list[Obs], state: Array = None, xp: Any = np) -> Obs:
        """Joins each agent's observations into the team's. `state` is [B, state_size], by default zeros."""
        count, agents = len(members[0].mask), len(members)

        def for_all(x: Array) -> Array:
            return xp.broadcast_to(x[:, None], (count, agents, *x.shape[1:]))

        masks = [padded(own.mask.reshape(count, -1), self.num_actions, xp) for own in members]
        mask = xp.stack(masks, axis=1).reshape(count, agents, *self.mask_shape)
        ids = np.tile(np.eye(agents, dtype=np.float32), (count, 1, 1))
        if self.pixels:
            image = xp.stack([own.image for own in members], axis=1)
            if self.sees_all:
                image = xp.concatenate([image, for_all(image.reshape(count, -1, *image.shape[3:]))], axis=2)
            return Obs(ids, image, mask)
        columns = [xp.stack([padded(own.vector, self.width, xp) for own in members], axis=1), ids]
        if self.sees_all:
            columns.append(for_all(columns[0].reshape(count, -1)))
        elif self.state_size:
            columns.append(
                for_all(np.zeros((count, self.state_size), np.float32) if state is None else state)
            )
        return Obs(xp.concatenate(columns, axis=2), None, mask)

    def member(self, team: Obs, n: int) -> Obs:
        """Returns one agent's own part of what `join` gave."""
        if self.pixels:
            return Obs(None, team.image[:, n, : self.own_channels], team.mask[:, n])
        return Obs(team.vector[:, n, : self.each[n].blank_obs.vector.size], None, team.mask[:, n])

    def follow(self, before: Obs, obs: Obs, xp: Any = np) -> Obs:
        """Stacks each agent's frames: drops the oldest of `before`, and appends the newest of `obs`."""
        before = before._replace(mask=obs.mask)
        members = [
            own.follow(self.member(before, n), self.member(obs, n), xp) for n, own in enumerate(self.each)
        ]
        return self.join(members, obs.vector[:, 0, self.own_size :], xp)

    def mask_of(self, raw: Any, info: dict[str, Any]) -> Any:
        """Returns an agent's action mask as the env gave it, if there is one to obey."""
        source = raw if isinstance(raw, dict) and MASK in raw else info
        return source.get(MASK) if self.masked and self.discrete else None

    def observe_each(self, views: Sequence[View], over: np.ndarray | None = None) -> Obs:
        """Encodes a view from each env. `over` [B, N] marks the observations that follow a termination."""
        members = [self.observe_agent(n, views, over) for n in range(len(self.agents))]
        return self.join(members, np.array([view.state for view in views]) if self.state_size else None)

    def observe_agent(self, n: int, views: Sequence[View], over: np.ndarray | None) -> Obs:
        agent, own = self.agents[n], self.each[n]
        seen = jax.tree.map(lambda x: x.repeat(len(views), axis=0), own.blank_obs)
        if rows := [row for row, view in enumerate(views) if agent in view.obs]:
            raws = [views[row].obs[agent] for row in rows]
            shown = own.observe_each(raws, over=None if over is None else over[rows, n])
            seen = shown if len(rows) == len(views) else with_rows(seen, rows, shown)
        mask = own.all_legal.repeat(len(views), axis=0)
        for row, view in enumerate(views):
            if agent not in view.acting:
                mask[row] = False
            elif (given := self.mask_of(view.obs.get(agent), view.infos.get(agent, {}))) is not None:
                mask[row] = own.flags(given)[0]
        return seen._replace(mask=mask)

    def actions_from_noise(self, obs: Obs, uniform: Array) -> Array:
        """Returns a random legal action for each agent, from `uniform` noise in the mask's shape."""
        if not self.discrete:
            return 2 * uniform - 1
        return (obs.mask + uniform).argmax(-1).reshape(*obs.mask.shape[:2], -1)

    def random_actions(self, obs: Obs, rng: np.random.Generator) -> np.ndarray:
        return self.actions_from_noise(obs, rng.random(obs.mask.shape))

    def env_actions(self, chosen: np.ndarray) -> list[dict[Any, Any]]:
        """Turns a network's actions [B, N, ...] into a dict by agent for each env."""
        columns = [by_row(column, len(chosen)) for column in self.columns(chosen)]
        return [dict(zip(self.agents, row)) for row in zip(*columns)]

    def columns(self, chosen: Array, xp: Any = np) -> list[Any]:
        return [own.env_actions(chosen[:, n, : own.action_width], xp) for n, own in enumerate(self.each)]

    # ------------------------------------------------------------------------------- For a saved policy

    def is_one_array(self, obs: Any) -> bool:
        """Returns whether `obs` is one array for all envs and agents, [B, N, ...]."""
        return np.ndim(obs) == len(self.each[0].parts[0]["shape"]) + 2 if hasattr(obs, "ndim") else False

    def observe(self, obs: Any, info: Any, masks: Any, xp: Any = np) -> tuple[Obs, int | None]:
        """Encodes a dict by agent, a tuple or one array, and returns the batch's size too."""
        infos = info or {}
        if self.is_solo:
            obs, masks = {self.agents[0]: obs}, {self.agents[0]: infos.get(MASK) if masks is None else masks}
            infos = {}
        if self.is_one_array(obs):
            masks = infos.get(MASK) if masks is None else masks
            masks = None if masks is None else xp.asarray(masks).swapaxes(0, 1)
            obs, infos = obs.swapaxes(0, 1), {}
        hint = (
            f"give a tuple of all their observations, or a dict by name: {', '.join(map(str, self.agents))}"
        )
        if not isinstance(obs, dict):
            require(len(obs) == len(self.agents), f"the team has {len(self.agents)} agents; {hint}.")
            masks = infos.get(MASK) if masks is None else masks
            masks = masks if masks is None or isinstance(masks, dict) else dict(zip(self.agents, masks))
            obs = dict(zip(self.agents, obs))
        require(
            not obs or obs.keys() & self.agents, f"these observations are of no agent of the team; {hint}."
        )
        infos = with_masks(infos, masks, obs)
        is_missing = obs and all(
            self.mask_of(raw, infos.get(agent, {})) is None for agent, raw in obs.items()
        )
        hint = "an action mask is missing; pass the env's info, or its masks as mask=."
        require(not (is_missing and self.has_masks and self.masked and self.discrete), hint)
        return self.observe_named(obs, infos, None, xp)

    def observe_named(self, obs: dict[Any, Any], infos: Any, state: Array, xp: Any) -> tuple[Obs, int | None]:
        batch = next(
            (own.batch_size(obs[agent]) for agent, own in zip(self.agents, self.each) if agent in obs), None
        )
        members = []
        for agent, own in zip(self.agents, self.each):
            if agent in obs:
                given = self.mask_of(obs[agent], infos.get(agent, {}))
                mask = (
                    own.all_legal.repeat(batch or 1, axis=0) if given is None else own.flags(given, batch, xp)
                )
                members.append(own.observe(obs[agent], None, batch, xp)._replace(mask=mask))
            else:
                absent = own.blank_obs._replace(mask=own.all_legal & False)
                members.append(jax.tree.map(lambda x: x.repeat(batch or 1, axis=0), absent))
        return self.join(members, state, xp), batch

    def in_the_form_of(self, obs: Any, chosen: Array, batch: int | None, xp: Any = np) -> Any:
        """Returns the actions [B, N, ...] as a dict, a tuple or one array, whichever `obs` is."""
        columns = [by_row(x, 1)[0] if batch is None else x for x in self.columns(chosen, xp)]
        if self.is_solo:
            return columns[0]
        if isinstance(obs, dict):
            return {agent: x for agent, x in zip(self.agents, columns) if agent in obs}
        return (
            jax.tree.map(lambda *x: xp.stack(x, axis=1), *columns)
            if self.is_one_array(obs)
            else tuple(columns)
        )
