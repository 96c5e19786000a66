"""Finds what an --env-id names, and says what is wrong if it names nothing."""

import contextlib
import difflib
import importlib
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym

from ..errors import UsageError, require

ALE_ID = "^ALE/|NoFrameskip"
ENV_PACKAGES = {
    "ale_py",
    "lbforaging",
    "rware",
    "pettingzoo",
    "mpe2",
}  # on PyPI under the names of their modules
OPEN: set[int] = set()  # the identities of the envs that are in use


def import_envpool() -> Any:
    return importlib.import_module("envpool")  # late: a saved policy loads where no simulator is installed


def family(env_id: str) -> str:
    """Returns the family of an envpool id, such as atari or mujoco."""
    return import_envpool().registration.registry.specs[env_id][0].split(".")[1]


def in_envpool(env_id: str) -> tuple[str, dict[str, Any]] | None:
    """Returns envpool's task for an id of ale-py or dm_control, and the options that the id implies."""
    name = ""
    sticky = {}
    if atari := re.fullmatch(r"ALE/(\w+)-v5|(\w+?)(NoFrameskip|Deterministic)?-v([04])", env_id):
        name = f"{atari[1] or atari[2]}-v5"
        sticky = {"repeat_action_probability": 0.0 if atari[4] == "4" else 0.25}
    elif control := re.fullmatch(r"dm_control/(\w+)-(\w+)-v0", env_id):
        name = "".join(word[0].upper() + word[1:] for word in f"{control[1]}_{control[2]}".split("_")) + "-v1"
    found = name in import_envpool().list_all_envs() and family(name) == ("atari" if sticky else "mujoco")
    return (name, sticky) if found else None


def is_host_env(name: str) -> bool:
    atari = re.search(ALE_ID, name)
    return bool(atari) or name in gym.registry or name in import_envpool().list_all_envs()


def can_run(backend: str, env_id: str) -> bool:
    if backend == "envpool":
        return env_id in import_envpool().list_all_envs() or bool(in_envpool(env_id))
    return ":" in env_id or env_id in gym.registry or bool(re.search(ALE_ID, env_id))


def unknown_env(
    env_id: str, known: Iterable[str], hint: str = "For an env of your own, write module:name."
) -> UsageError:
    def stem(name: str) -> str:  # ALE/Pong-v5, PongNoFrameskip-v4 and pong are all the same game
        return re.sub(r"^ale/|noframeskip|deterministic|-ram|-v\d+$|[\W_]", "", name.lower())

    by_stem = {
        stem(name): name for name in sorted(known, key=lambda x: (x not in gym.registry, x))
    }  # of ids with the same stem, envpool's is suggested
    near = [by_stem[s] for s in difflib.get_close_matches(stem(env_id), by_stem, 3, 0.7)]
    if ":" not in env_id and os.path.exists(env_id.rpartition(".")[0] + ".py"):
        near = [":".join(env_id.rsplit(".", 1))]
    if near:
        hint = f"Did you mean {' or '.join(near)}?"
    return UsageError(f"unknown --env-id {env_id!r}. {hint}")


def import_user_module(name: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    require(all(map(str.isidentifier, name.split("."))), f"{name!r} in --env-id must be a module's name.")
    require(not os.path.isfile(name), f"{name!r} in --env-id must be a module's name; leave out .py.")
    try:
        return importlib.import_module(name)
    except ImportError as error:
        hint = "Put the module in the working folder or on PYTHONPATH, and install what it needs."
        parent, _, child = (error.name or "").rpartition(".")
        if error.name in ENV_PACKAGES and isinstance(error, ModuleNotFoundError):
            hint = f"Install it with: pip install {error.name}"
        elif parent in sys.modules and name.startswith(error.name or ""):
            known = [
                module.name for module in pkgutil.iter_modules(getattr(sys.modules[parent], "__path__", []))
            ]
            near = difflib.get_close_matches(child, known, 3, 0.5)
            hint = f"{parent} is installed, but has no {child}." + (
                f" Did you mean {' or '.join(near)}?" if near else ""
            )
        raise UsageError(f"cannot import {name!r} for --env-id: {error}. {hint}") from None


def user_function(env_id: str) -> Any:
    """Returns the function that `module:name` names, or None for a registered id."""
    module, _, name = env_id.rpartition(":")
    function = getattr(import_user_module(module), name, None) if module else None
    return function if callable(function) else None


def require_known(env_id: str, others: Iterable[str] = ()) -> None:
    module, _, name = env_id.rpartition(":")
    if not user_function(env_id) and name not in gym.registry:
        own = [name for name in dir(sys.modules[module]) if name[0] != "_"] if module else []
        if module:
            raise unknown_env(
                name,
                [*others, *gym.registry, *own],
                f"{module} has no such function, and registers no such id.",
            )
        raise unknown_env(name, [*others, *gym.registry])


def rendering_options(env_id: str) -> dict[str, Any]:
    """Returns the options that turn rendering on, or none if the user's function does not take them."""
    if function := user_function(env_id):
        taken = inspect.signature(function).parameters
        if "render_mode" not in taken and all(option.kind != option.VAR_KEYWORD for option in taken.values()):
            return {}
    return {"render_mode": "rgb_array"}


def make_env(env_id: str, kwargs: dict[str, Any], **make_options: Any) -> Any:
    """Makes an env with the user's function, or else with `gymnasium.make` and `make_options`."""
    require_known(env_id)
    function = user_function(env_id)
    return function(**kwargs) if function else gym.make(env_id.rpartition(":")[2], **make_options, **kwargs)


def own(env_id: str, env: Any, stack: contextlib.ExitStack) -> None:
    """Registers `env` to close with `stack`. Refuses an open one, which two batch rows would share."""
    bare = getattr(env, "unwrapped", env)
    inside = bare.envs if isinstance(bare, gym.vector.SyncVectorEnv) else []
    for one in [bare, *(x.unwrapped for x in inside)]:
        require(
            id(one) not in OPEN, f"{env_id} gave the same env twice; it must make a new one at each call."
        )
        OPEN.add(id(one))
        stack.callback(OPEN.discard, id(one))
    stack.callback(env.close)


@contextlib.contextmanager
def making(env_id: str) -> Iterator[None]:
    """Turns the errors that bad options cause in an env's constructor into a message."""
    try:
        yield
    except UsageError:
        raise
    except (TypeError, ValueError, ImportError, gym.error.Error) as error:
        raise UsageError(f"cannot make {env_id}: {error}\nCheck --env-id and --env-kwargs.") from None
