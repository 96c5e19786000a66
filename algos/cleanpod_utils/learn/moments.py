"""Keeps running means and variances, and standardises observations by them.

The functions that take batches run on the learner's devices, and cover all of those.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..arrays import Array, Tree, merge_axes
from ..envs.spaces.single import Obs


class Moments(NamedTuple):
    mean: Array
    var: Array
    total: Array  # how many samples they are of
    active: Array  # the share of those that count for the scale: all, or those that are not zero


def no_moments(shape: tuple[int, ...] = ()) -> Moments:
    return Moments(jnp.zeros(shape), jnp.zeros(shape), jnp.zeros(shape), jnp.zeros(shape))


def batch_moments(x: Array, present: Array = None) -> Moments:
    """Returns the moments over the first axis. Of a team, only the rows whose agent is `present` count."""
    x = jnp.float32(x)
    where = None if present is None else jnp.expand_dims(present, range(present.ndim, x.ndim))
    total = lax.psum(jnp.float32(len(x) if where is None else where.sum(0)), "learner")
    mean = lax.psum(x.sum(0, where=where), "learner") / jnp.maximum(total, 1)
    var = lax.psum(((x - mean) ** 2).sum(0, where=where), "learner") / jnp.maximum(total, 1)
    return Moments(mean, var, total, active=1.0)


def merge_moments(a: Moments, b: Moments) -> Moments:
    """Returns the moments of both sets of samples together (Chan et al. 1979)."""
    share = b.total / jnp.maximum(a.total + b.total, 1)
    shift = b.mean - a.mean
    var = (1 - share) * a.var + share * b.var + share * (1 - share) * shift**2
    active = (1 - share) * a.active + share * b.active
    return Moments(a.mean + share * shift, var, a.total + b.total, active)


def update_moments(old: Moments, new: Moments) -> Moments:
    """Merges a batch's moments in. Moments that came from another task have no count, until a batch varies.

    They then count as 100 batches if they fit it, within a factor of 30 in the deviation, and else as none.
    Always dropping them cut a warm start on Hopper from 1,893 to 325 on one seed of three. Always keeping
    them left a task of another scale unlearned on all three.
    """
    inherited = (old.total == 0) & (old.var > 0)
    fits = (old.var + (new.mean - old.mean) ** 2 < 30**2 * new.var) & (new.var < 30**2 * old.var)
    old = old._replace(total=jnp.where(inherited & fits, 100 * new.total, old.total))
    new = new._replace(total=jnp.where(inherited & (new.var == 0), 0, new.total))
    return merge_moments(old, new)


def forget_counts(state: Tree) -> Tree:
    """Sets the count of all the moments in a state to 0, which marks them as those of another task."""

    def forget(x: Tree) -> Tree:
        return x._replace(total=0 * x.total) if isinstance(x, Moments) else x

    return jax.tree.map(forget, state, is_leaf=lambda x: isinstance(x, Moments))


def standardise(x: Array, moments: Moments) -> Array:
    """Subtracts the mean and divides by the deviation. An input that has never been active stays as it is."""
    var = jnp.where(moments.active > 0, moments.var / moments.active, 1)
    return (x - moments.mean) * lax.rsqrt(var + 1e-8)


def no_obs_moments(obs: Obs) -> Moments:
    """Returns empty moments for a batch's vector, or if it has none, for its image."""
    return no_moments((obs.image if obs.vector is None else obs.vector).shape[1:])


def update_obs_moments(old: Moments, obs: Obs, present: Array = None, magnify_rare: bool = False) -> Moments:
    """Merges in observations [T, B, ...].

    Dividing by its deviation would blow up an input that is mostly zero, as a contact force or a one-hot code
    is. So its variance counts as if all samples were like those that are not zero, unless `magnify_rare`.
    """
    if obs.vector is None:  # step by step, as all the images in float32 would take much time and memory

        def add(merged: Moments, images: Array) -> tuple[Moments, None]:
            return merge_moments(merged, batch_moments(images)), None

        return update_moments(old, lax.scan(add, no_moments(old.mean.shape), obs.image)[0])
    vector, present = merge_axes((obs.vector, present))
    new = batch_moments(vector, present)
    if not magnify_rare:
        new = new._replace(active=batch_moments(vector != 0, present).mean)
    return update_moments(old, new)


def channels_last(obs: Obs) -> Obs:
    """Turns an env's images [..., C, H, W] into a network's [..., H, W, C]."""
    return obs if obs.image is None else obs._replace(image=jnp.moveaxis(obs.image, -3, -1))


def normalised(obs: Obs, moments: Moments | None) -> Obs:
    """Standardises the vector, or else an image whose channels are last, and clips it at 10."""
    if moments is None:
        return obs
    if obs.vector is not None:
        return obs._replace(vector=jnp.clip(standardise(obs.vector, moments), -10, 10))
    moments = jax.tree.map(lambda x: jnp.moveaxis(x, -3, -1), moments)
    return obs._replace(image=255 * jnp.clip(standardise(obs.image, moments), -10, 10))  # a network divides


def prepare(obs: Obs, moments: Moments | None) -> Obs:
    """Returns what a network sees of an env's observations."""
    return normalised(channels_last(obs), moments)


@jax.jit
def returns_so_far(carried: Array, reward: Array, ended: Array, gamma: float) -> tuple[Array, Array]:
    """Returns what to carry to the next rollout, and each step's discounted return so far, [T, B]."""

    def add(carried: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, ended = now
        total = gamma * carried + reward
        return jnp.where(ended, 0, total), total

    return lax.scan(add, jnp.zeros_like(reward[0]) + carried, (reward, ended))
