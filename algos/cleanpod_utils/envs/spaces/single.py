"""Converts between one agent's observations and actions and a network's."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import gymnasium as gym
import jax
import numpy as np

from ...arrays import Array
from ...errors import require
from . import actions, observations

MASK = "action_mask"


class Obs(NamedTuple):
    """Holds a batch of observations, with None for what the env lacks. Stacked frames are oldest first."""

    vector: Array = None  # float32 [B, D]
    image: Array = None  # uint8 [B, C, H, W]
    mask: Array = None  # the actions that are legal: bool [B, A], or [B, K, A] for K choices at once


class Step(NamedTuple):
    """Holds one real transition in each env, never the filler step of an autoreset."""

    obs: Obs  # to act on next: where an episode has ended, the first of a new one
    final_obs: Obs  # what the action led to
    reward: Array
    terminated: Array
    truncated: Array


class RawSpaces(NamedTuple):
    """Holds an env's spaces and its mask, as the env itself declares them."""

    observation: gym.Space[Any]
    action: gym.Space[Any]
    mask_source: str = ""  # if it has an action mask outside its observation: "info" or "action_masks()"
    mask: Any = None  # an example of that
    normalisers: tuple[str, ...] = ()  # "norm_obs" or "norm_reward", for each such wrapper that was removed
    resets_itself: bool = False  # whether it is a VectorEnv that does so in the step that ends an episode


@dataclasses.dataclass
class Spaces:
    """Encodes one agent's observations for a network, and decodes the network's actions for the env.

    A network gives indices from 0, or numbers in [-1, 1]. The fields are plain data, saved in checkpoints.
    """

    parts: list[dict[str, Any]]  # of an observation: see observations.py
    action: dict[str, Any]  # see actions.py
    mask: str = ""  # where the env has its action mask: "observation", "info" or "action_masks()"
    frames: int = 1
    normalised: bool = False  # whether the env has a NormalizeObservation, which was taken off

    @classmethod
    def of(
        cls,
        declared: RawSpaces,
        layout: str = "auto",
        frames: int = 1,
        masked: bool = True,
        factored: bool = True,
        strict: bool = True,
    ) -> Self:
        """Reads an env's spaces. Unless `factored`, several choices become one among their combinations.

        If `strict`, it refuses a mask whose shape could mean one entry per option or one per combination.
        A saved run is read without `strict`, as that was settled when it began.
        """
        observation, action, source, mask, normalisers, _ = declared
        if masked and isinstance(observation, gym.spaces.Dict) and MASK in observation.spaces:
            source, mask = "observation", observation[MASK].sample()
            if len(observation) > 1:
                observation = gym.spaces.Dict([(key, x) for key, x in observation.items() if key != MASK])
        parts = observations.describe(observation, [], layout)
        require(parts, f"the observation space {observation} is empty; the agent needs something to see.")
        require(
            len({tuple(part["image"]) for part in parts if "image" in part}) < 2,
            f"the images of {observation} differ in size; keep one size, with "
            "gymnasium.wrappers.FilterObservation or TransformObservation.",
        )
        described = actions.describe(action, factored, mask if masked else None, strict)
        return cls(
            parts, described, source if masked and "n" in described else "", frames, "norm_obs" in normalisers
        )

    def __post_init__(self) -> None:
        self.pixels = any("image" in part for part in self.parts)
        self.discrete = "n" in self.action
        self.kind = "pixels" if self.pixels else "discrete" if self.discrete else "continuous"
        self.num_actions: int = self.action["n"] if self.discrete else np.size(self.action["low"])  # outputs
        self.sizes = () if self.action.get("joint", True) else tuple(self.action["sizes"])  # if factored
        self.action_width = (len(self.sizes) or 1) if self.discrete else self.num_actions  # in columns
        self.bounded = True
        if self.action.get("joint"):
            self.combinations = np.array(list(np.ndindex(*self.action["sizes"])))
        if not self.discrete:
            self.low = np.array(self.action["low"], self.action["dtype"])
            self.high = np.array(self.action["high"], self.action["dtype"])
            bounded = np.maximum(abs(self.low), abs(self.high)) < np.float64(1e30)
            low, high = np.where(bounded, self.low, -1), np.where(bounded, self.high, 1)
            self.centre = (high + low) / 2
            self.scale = (high - low) / 2
            self.bounded = bool(bounded.all())
        self.all_legal = (
            actions.within(self.sizes)[None] if self.sizes else np.ones((1, self.num_actions), bool)
        )
        is_vector = (
            self.parts[0] == {"path": [], "shape": self.parts[0]["shape"][:1]} and self.parts[0]["shape"]
        )
        # Whether the observation is one flat Box that needs no encoding, for the fast path in `observe`.
        self.is_plain = bool(is_vector and self.frames == 1 and not self.mask and not self.sizes)
        shape = tuple(self.parts[0]["shape"])
        is_alone = self.parts[0].keys() == {"path", "shape"} and len(self.parts) == self.frames == 1
        # [H, W, C], to which a vector can be reshaped if the observation is one grid, as in MinAtar.
        self.grid_shape = shape if is_alone and len(shape) == 3 and min(shape[:2]) >= 3 else None
        zeros = [np.zeros((1, *part["shape"]), np.uint8) for part in self.parts]
        self.blank_obs = self.encode(zeros, self.all_legal if self.mask else None)
        self.blank_obs = jax.tree.map(lambda x: x if x.dtype == bool else 0 * x, self.blank_obs)

    def __hash__(self) -> int:  # so that `jit` can take it as a constant
        return hash(repr(self))

    # -------------------------------------------------------------------------------------- Observations

    def batch_size(self, raw: Any) -> int | None:
        """Returns the length of the leading axis, if a raw observation has one that its space lacks."""
        shape = np.shape(observations.pick(raw, self.parts[0]))
        is_batch = shape and list(shape[1:]) == self.parts[0]["shape"]
        require(not is_batch or shape[0], "the batch of observations is empty; give at least one.")
        return shape[0] if is_batch else None

    def observe(
        self, raw: Any, mask: Any = None, batch: int | None = None, xp: Any = np, over: Any = None
    ) -> Obs:
        """Encodes one raw observation, or `batch` of them stacked on a leading axis.

        `xp` is numpy or jax.numpy. `over` [B] marks terminal observations, which may hold NaN or junk.
        """
        if self.is_plain and batch:  # a short cut, which saves a tenth of a small env's step
            vector = xp.array(raw, np.float32)
            if vector.shape == (batch, *self.parts[0]["shape"]) and (
                over is None or np.isfinite(vector).all()
            ):
                return Obs(vector)
        arrays = [xp.array(observations.pick(raw, part)) for part in self.parts]
        if self.mask:
            mask = self.legal(raw[MASK] if self.mask == "observation" and mask is None else mask, batch, xp)
        return self.read(
            [x[None] if batch is None else x for x in arrays], mask if self.mask else None, xp, over
        )

    def observe_each(self, raws: Sequence[Any], masks: Any = None, over: Any = None) -> Obs:
        """Encodes a raw observation from each env. `masks` are from `legal`."""
        if self.is_plain:
            return self.observe(raws, None, len(raws), np, over)
        arrays = [
            np.array([observations.pick(raw, part) for raw in raws] if part["path"] else raws)
            for part in self.parts
        ]
        return self.read(arrays, np.concatenate(masks) if self.mask else None, np, over)

    def read(self, arrays: list[Array], mask: Array, xp: Any, over: Any) -> Obs:
        """Checks and encodes the parts. Rows that are `over` follow a termination, and may hold anything."""
        arrays = [observations.shaped(part, x) for part, x in zip(self.parts, arrays)]
        if xp is np:
            for part, x in zip(self.parts, arrays):
                if "sizes" in part or "image" in part:
                    observations.require_readable(part, x if over is None else x[~over])
                if over is not None and x.dtype.kind == "f" and not np.isfinite(x).all():
                    x[over] = np.nan_to_num(x[over], posinf=0, neginf=0)
        return self.encode(arrays, mask, xp)

    def encode(self, arrays: list[Array], mask: Array, xp: Any = np) -> Obs:
        """Encodes the parts as at the start of an episode, with all frames alike."""

        def join(pieces: list[Array]) -> Array:
            pieces *= self.frames
            return xp.concatenate(pieces, axis=1) if len(pieces) > 1 else pieces[0] if pieces else None

        encoded = [observations.encode(part, x, xp) for part, x in zip(self.parts, arrays)]
        if mask is None and self.sizes:
            mask = self.all_legal.repeat(len(arrays[0]), axis=0)
        return Obs(join([x for x in encoded if x.ndim == 2]), join([x for x in encoded if x.ndim == 4]), mask)

    def follow(self, before: Obs, obs: Obs, xp: Any = np) -> Obs:
        """Stacks frames: drops the oldest frame of `before`, and appends the newest of `obs`."""

        def push(old: Array, new: Array) -> Array:
            size = new.shape[1] // self.frames
            return xp.concatenate([old[:, size:], new[:, -size:]], axis=1)

        return jax.tree.map(push, before._replace(mask=None), obs._replace(mask=None))._replace(mask=obs.mask)

    # ------------------------------------------------------------------------------------------- Actions

    def legal(self, mask: Any, batch: int | None = None, xp: Any = np) -> Array:
        """Returns the env's mask as `Obs` has it. Where it allows nothing, the first action is allowed."""
        flags = self.flags(mask, batch, xp)
        return flags | (~flags.any(-1, keepdims=True) & (np.arange(flags.shape[-1]) == 0))

    def flags(self, mask: Any, batch: int | None = None, xp: Any = np) -> Array:
        """Returns the env's action mask as bool [B, A] or [B, K, A]. Unlike `legal`, it may allow nothing."""
        require(
            mask is not None,
            f"an action mask is missing from the env's {self.mask}; a saved policy takes it as mask=.",
        )
        flags = actions.flat_mask(mask, self.action.get("tree", {}), batch, xp)
        sizes = self.action.get("sizes", [self.num_actions])
        if flags.shape[1] == sum(sizes) and self.sizes:
            flags = flags[:, actions.within(sizes).cumsum() - 1]
        elif flags.shape[1] == sum(sizes) and len(sizes) > 1:  # a combination is legal if all its choices are
            flags = flags[:, np.cumsum([0, *sizes[:-1]]) + self.combinations].all(-1)
        require(
            flags.shape[1] == self.num_actions,
            f"the action mask has {flags.shape[1]} flags, not one for each of {sum(sizes)} choices; mend it, "
            "or use --no-action-mask.",
        )
        return flags.reshape(-1, *self.all_legal.shape[1:]) & self.all_legal

    def random_actions(self, obs: Obs, rng: np.random.Generator) -> np.ndarray:
        """Returns a random legal action for each observation, as a network would give it."""
        count = len(jax.tree.leaves(obs)[0])
        if not self.discrete:
            return rng.uniform(-1, 1, (count, self.num_actions))
        legal = self.all_legal.repeat(count, axis=0) if obs.mask is None else obs.mask
        return np.argmax(legal + rng.random(legal.shape), axis=-1).reshape(count, -1)

    def env_actions(self, chosen: Array, xp: Any = np) -> Any:
        """Turns a network's actions [B, K] into the env's, with the batch first in each array."""
        if not self.discrete:
            scaled = self.centre + self.scale * chosen.reshape(-1, *self.low.shape)
            chosen = xp.minimum(xp.maximum(scaled, self.low), self.high)
            chosen = chosen.astype(self.low.dtype, copy=False) if xp is np else chosen
        elif "tree" not in self.action:
            return chosen[:, 0].astype(np.int64 if xp is np else np.int32) + self.action["start"]
        elif self.action["joint"]:
            chosen = xp.asarray(self.combinations)[chosen[:, 0].astype(np.int32)]
        else:
            chosen = chosen.astype(np.int32)
        return actions.assemble(self.action["tree"], chosen, xp) if "tree" in self.action else chosen
