"""Converts what earlier formats stored, as it is read. The files stay as they are.

Format 1 had dense kernels as [out, in] and biases as [out, 1], named the torso Torso, and gave a strided
convolution a 2 x 2 kernel over blocks of pixels. Formats 1 and 2 packed each observation into one array: its
frames, oldest first, and then its mask. Beside an image, a vector and a mask were the bytes of more planes.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import named_leaves
from ..envs.spaces.single import Obs, Spaces

Arrays = dict[str, np.ndarray]
AS_BEFORE: dict[str, Any] = {  # for flags that came later, the values under which an older run acts as it did
    "obs_layout": "format-1",
    "preset": "textbook",
    "frame_stack": 1,
    "init_std": 1.0,
    "cross_q": False,
    "motion_gain": 0.0,
    "norm_obs": False,
    "keep_normalisers": True,
    "policy_per_agent": False,
    "opponents": [],
    "opponent_policy": "random",
    "eval_opponent_policy": "self",
    "zero_sum": False,
    "sources": {},
}
MAY_BE_BLANK = {"rows/is_random"}  # arrays of replay that an older file may lack
STRIDES = {"Conv_0": 4, "Conv_1": 2}


def upgrade_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Fills in the flags that a run is too old to have. Teams always had masks."""
    flags = AS_BEFORE | {"action_mask": "team_reward" in flags} | flags
    if flags.get("eval_envs") == 100 and "eval_envs" not in flags.get("given", ()):
        flags["eval_envs"] = None  # that was the default for every env
    if isinstance(flags["opponents"], list):  # which were saved in the order that they were given in
        flags["opponents"] = sorted(set(map(str, flags["opponents"])))
    return flags


def upgrade(meta: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Converts a checkpoint of any earlier format."""
    if meta["format"] < 3:
        # The shapes decide, not the format: a forked format-1 script could write into a format-2 folder.
        if any(
            x.ndim == np.ndim(arrays.get(k.removesuffix("kernel") + "bias", 0)) for k, x in kernels(arrays)
        ):
            arrays = convert_layers(arrays, to_flax_layout)
        arrays = convert_layers(arrays, to_one_encoder)
        arrays.pop("policy/mean_reward", None)  # R2D2's stand-in for a reward that was not given
        if "actors/obs" in arrays:  # of Anakin's envs
            obs = unpack(arrays.pop("actors/obs"), Spaces(**meta["spaces"]))
            arrays |= {f"actors/obs/{name}": x for name, x in named_leaves(obs).items()}
    if meta["format"] < 4:  # these saved no task changes, so each is dated by its first evaluation
        earlier = meta.setdefault("earlier_tasks", [])
        later = [*earlier, meta["evaluations"]][1:]
        meta["task_changes"] = [{"step": task[0][0] if task else meta["step"]} for task in later]
        meta["called_off"] = False
        has_a_past = meta["args"].get("init_from") or earlier
        meta["args"]["untrained"] = [] if has_a_past else meta["args"].get("opponents", [])
    return meta | {"args": upgrade_flags(meta["args"])}, arrays


def upgrade_moments(arrays: Arrays, wanted: Arrays) -> Arrays:
    """Converts normalisers from before format 4, which had one count for a whole team and no "active".

    It goes by `wanted` and not by the format, because a fork of an older script keeps the old layout.
    """
    arrays = dict(arrays)
    for group in (name.removesuffix("active") for name in wanted if name.endswith("_moments/active")):
        shape = wanted[group + "active"].shape
        if group + "var" in arrays and group + "active" not in arrays:
            mean, var, total = (arrays[group + name] for name in ("mean", "var", "total"))
            total = np.broadcast_to(total.T, var.T.shape).T  # its own axis, of seeds or agents, is the first
            old = {"mean": mean, "var": var, "total": total, "active": np.ones_like(var)}
            if var.ndim < len(shape):  # each agent gets a copy
                old = {name: np.stack([x] * shape[0]) for name, x in old.items()}
            arrays |= {group + name: np.array(x) for name, x in old.items()}
        elif group + "var" not in arrays and group.endswith("advantage_moments/"):
            arrays |= {
                group + name: np.zeros(shape, np.float32) for name in ("mean", "var", "total", "active")
            }
    return arrays


def upgrade_actors(arrays: Arrays, wanted: Arrays) -> Arrays:
    """Converts the envs of the Anakin PPO scripts from before format 5, when each env had a key."""
    if "actors/key" not in arrays or "actors/key" in wanted:
        return arrays
    arrays = {name: x for name, x in arrays.items() if name != "actors/key"}
    if "actors/sums" in arrays:
        so_far, arrays["actors/returns"], arrays["actors/length"] = np.moveaxis(
            arrays.pop("actors/sums"), -1, 0
        )
        return arrays | {"actors/carried": so_far}
    arrays["actors/length"] = arrays["actors/length"].astype(np.float32)
    arrays["actors/carried/return_so_far"] = arrays.pop("actors/carried_return")
    if "actors/memory" in arrays:
        arrays["actors/carried/memory"] = arrays.pop("actors/memory")
    return arrays


def kernels(arrays: Arrays) -> list[tuple[str, np.ndarray]]:
    return [(name, x) for name, x in arrays.items() if name.endswith("/kernel")]


def to_flax_layout(name: str, x: np.ndarray) -> tuple[str, np.ndarray]:
    """Converts a layer of format 1. Leading axes, which are Anakin's seeds, stay as they are."""
    *_, layer, leaf = ["", *name.split("/")]
    if layer in STRIDES and leaf == "kernel":
        stride = STRIDES[layer]
        *seeds, _, _, _, features = x.shape
        x = x.reshape(*seeds, 2, 2, stride, stride, -1, features).swapaxes(-5, -4)
        x = x.reshape(*seeds, 2 * stride, 2 * stride, -1, features)
    elif leaf == "recurrent_kernel" or leaf == "kernel" and not layer.startswith("Conv"):
        x = x.swapaxes(-1, -2)
    elif leaf == "bias" and not layer.startswith(("Conv", "LayerNorm")):
        x = x[..., 0]
    return name.replace("Torso_", "Encoder_"), x


def to_one_encoder(name: str, x: np.ndarray) -> tuple[str, np.ndarray]:
    """Renames the layers of formats 1 and 2, in which an image and its vector had an Encoder each."""
    name = re.sub(r"(Encoder_\d+)/Encoder_0/", r"\1/", name)
    return re.sub(r"(Encoder_\d+)/Encoder_1/Dense_(\d+)", lambda m: f"{m[1]}/Dense_{int(m[2]) + 1}", name), x


def convert_layers(arrays: Arrays, convert: Callable[[str, np.ndarray], tuple[str, np.ndarray]]) -> Arrays:
    """Converts each layer, also in PPO's Adam, which has all parameters in one vector, sorted by path."""
    params = sorted((name for name in arrays if "policy/params/" in name), key=lambda name: name.split("/"))

    def convert_flat(flat: np.ndarray) -> np.ndarray:
        seeds = flat.shape[:-1]
        ends = np.cumsum([arrays[name].size // math.prod(seeds) for name in params])
        pieces = [
            convert(k, x.reshape(arrays[k].shape)) for k, x in zip(params, np.split(flat, ends[:-1], -1))
        ]
        pieces.sort(key=lambda piece: piece[0].split("/"))
        return np.concatenate([x.reshape(*seeds, -1) for _, x in pieces], -1)

    new = {}
    for name, x in arrays.items():
        if re.fullmatch(r"(learner/)?opt_state/.*(mu|nu)", name):
            x = convert_flat(x)
        elif not name.startswith("actors/"):
            name, x = convert(name, x)
        new[name] = x
    return new


def unpack(packed: np.ndarray, spaces: Spaces) -> Obs:
    """Unpacks observations of formats 1 and 2, with any leading axes."""
    blank = spaces.blank_obs
    vector: np.ndarray | None
    if blank.image is None:
        lead = packed.shape[:-1]
        vector, tail = np.split(packed, [blank.vector.size], axis=-1)
        image = None
    else:
        lead = packed.shape[:-3]
        octets = 0 if blank.vector is None else blank.vector.nbytes // spaces.frames
        area = blank.image[0, 0].size
        pixels = blank.image.size // spaces.frames
        frame = pixels + math.ceil(octets / area) * area
        frames, tail = np.split(packed.reshape(*lead, -1), [spaces.frames * frame], axis=-1)
        frames = frames.reshape(*lead, spaces.frames, frame)
        image = frames[..., :pixels].reshape(*lead, *blank.image.shape[1:])
        vector = frames[..., pixels : pixels + octets].reshape(*lead, -1).copy().view("f") if octets else None
    mask = None if blank.mask is None else np.broadcast_to(blank.mask[0], (*lead, *blank.mask.shape[1:]))
    if spaces.mask:
        mask = blank.mask[0] & (tail[..., : blank.mask.size].reshape(*lead, *blank.mask.shape[1:]) > 0)
    return Obs(vector, image, mask)


def upgrade_replay(old: Arrays, new: Arrays, spaces: Spaces) -> None:
    """Fills `new` from a replay of formats 1 and 2, which stored each observation as an index into a ring."""
    table = "steps" if "steps" in old else "rows"
    records = old.pop(table)
    planes = old.pop("planes")
    written = old.pop("planes_written" if table == "rows" else "written")
    columns = {name.replace("/inputs/", "/"): x for name, x in new.items()}
    windows = [field for field in records.dtype.names or () if field.endswith("obs")]
    for name, x in old.items():
        new[name][:] = x
    for field in set(records.dtype.names or ()) - set(windows):
        columns[f"{table}/{field}"][:] = records[field]

    if not spaces.pixels:
        for field in windows:
            columns[f"{table}/{field}/vector"][:] = planes[
                records[field] % len(planes), np.arange(len(written))
            ]
    elif spaces.blank_obs.vector is None and planes.shape == new["planes"].shape:
        new["planes"][:] = planes
        new["planes_written"][:] = written
        for field in windows:
            columns[f"{table}/{field}/image"][:] = records[field]
    else:
        for env, count in enumerate(written):
            positions = np.unique([records[field][:, env] for field in windows])
            positions = positions[positions >= count - len(planes)]
            moved = unpack_windows(planes[:, env], positions, new["planes"][:, env], spaces)
            new["planes_written"][env] = moved.image[-1] + spaces.blank_obs.image.shape[1]
            for field in windows:
                index = np.searchsorted(positions, records[field][:, env])
                for part, x in named_leaves(moved).items():
                    columns[f"{table}/{field}/{part}"][:, env] = x[index]


def unpack_windows(old_ring: np.ndarray, positions: np.ndarray, ring: np.ndarray, spaces: Spaces) -> Obs:
    """Writes one env's images into `ring`, sharing planes. Returns the vectors, and the images' positions."""
    blank = spaces.blank_obs
    depth, *size = blank.image.shape[1:]
    octets = 0 if blank.vector is None else blank.vector.nbytes // spaces.frames
    old_depth = depth + spaces.frames * math.ceil(octets / math.prod(size))
    vectors, starts = [], []
    end = 0
    for position in positions:
        obs = unpack(old_ring[(position + np.arange(old_depth)) % len(old_ring)].reshape(-1, *size), spaces)
        planes = obs.image.reshape(depth, -1)
        shared = min(depth - 1, end)
        while shared and not np.array_equal(ring[np.arange(end - shared, end) % len(ring)], planes[:shared]):
            shared -= 1
        starts.append(end - shared)
        end += depth - shared
        ring[np.arange(end - depth, end) % len(ring)] = planes
        vectors.append(obs.vector)
    return Obs(np.array(vectors) if octets else None, np.array(starts))
