"""`cleanpod export`: a run's policy as an ONNX file, traced from the very code that `load_policy` runs."""

import functools
import importlib
import importlib.util
import inspect
import logging
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from cleanpod_utils import SavedPolicy, Spaces, TeamSpaces
from cleanpod_utils.envs.spaces.single import MASK
from cleanpod_utils.errors import UsageError, require, warn
from cleanpod_utils.files import read_json, write_file

from .fork import SCRIPTS

OPSET = 21
Arrays = dict[str, Any]


def open_script(folder: Path, script: Path | None) -> ModuleType:
    """Imports one of our scripts, or the file that the user names. It never runs the folder's copy."""
    if script:
        require(script.is_file() and script.suffix == ".py", f"{script} is no .py file; give the script.")
        sys.path.insert(0, str(script.parent))
        if (script.parent / "cleanpod_utils").is_dir():  # a fork with its own shared code
            for name in [name for name in sys.modules if name.startswith("cleanpod_utils")]:
                del sys.modules[name]
        spec: Any = importlib.util.spec_from_file_location(script.stem, script)
        module = sys.modules[script.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        hint = "bring it up to date as CHANGELOG.md says"
        require(hasattr(module, "player"), f"{script} has no player(), as a script of cleanpod 0.1; {hint}.")
        return module
    name = str(read_json(folder / "run.json").get("script"))
    require(name in SCRIPTS, f"{folder} is a run of {name}.py; give that file with --script.")
    kept = folder / f"{name}.py.txt"
    if kept.exists() and kept.read_bytes() != SCRIPTS[name].read_bytes():
        warn(f"another {name}.py trained this run; if a fork, give it with --script.")
    return importlib.import_module(f"cleanpod.{name}")


def blank(part: dict[str, Any]) -> np.ndarray:
    """Returns a batch of one blank part, in the type that the file takes."""
    dtype = np.int32 if "sizes" in part else np.uint8 if part.get("range") == [0, 255] else np.float32
    return np.zeros((1, *part["shape"]), dtype)


def blank_mask(spaces: Spaces) -> np.ndarray:
    return np.ones((1, spaces.action.get("flags") or sum(spaces.sizes) or spaces.num_actions), bool)


def blank_obs(spaces: Spaces) -> Any:
    """Returns a blank observation. A Dict or a Tuple becomes nested dicts, which index alike."""
    root: dict[Any, Any] = {}
    for part in spaces.parts:
        path = ["obs", *part["path"]]
        functools.reduce(lambda node, key: node.setdefault(key, {}), path[:-1], root)[path[-1]] = blank(part)
    return root["obs"] | {MASK: blank_mask(spaces)} if spaces.mask == "observation" else root["obs"]


def blank_team(team: TeamSpaces) -> Arrays:
    """Returns a team's blank inputs. Numbered agents that are all alike share one array, [B, N, ...]."""
    inputs: Arrays = {"obs": dict(zip(team.agents, map(blank_obs, team.each)))}
    if team.masked and team.has_masks is not False and team.discrete:
        inputs["mask"] = dict(zip(team.agents, map(blank_mask, team.each)))
    if team.is_solo:
        return {name: by_agent[team.agents[0]] for name, by_agent in inputs.items()}
    alike = all(member == team.members[0] for member in team.members) and not team.each[0].parts[0]["path"]
    if alike and team.agents == list(range(len(team.agents))):
        return {name: np.stack(list(by_agent.values()), axis=1) for name, by_agent in inputs.items()}
    return inputs


def as_function(policy: SavedPolicy) -> tuple[Callable[[Arrays], Arrays], Arrays]:
    """Returns a pure function of one env's inputs, and blanks for those.

    What the policy keeps between steps goes in and out as one vector, whose first number is 0 in an
    episode's first step.
    """
    spaces = policy.spaces
    is_team = hasattr(spaces, "agents")
    blanks = blank_team(spaces) if is_team else {"obs": blank_obs(spaces)}
    if not is_team and spaces.mask not in ("", "observation"):
        blanks["mask"] = blank_mask(spaces)
    if policy.player.reads_reward:
        blanks["reward"] = np.zeros(1, np.float32)
    nothing_kept, unravel = ravel_pytree(policy.blank(1))
    if nothing_kept.size:
        blanks["memory"] = np.zeros((1, 1 + nothing_kept.size), np.float32)
    noise = policy.player.noise([policy.rng])

    def step(inputs: Arrays) -> Arrays:
        if is_team:
            obs, _ = spaces.observe(inputs["obs"], None, inputs.get("mask"), jnp)
        else:
            obs = spaces.observe(inputs["obs"], inputs.get("mask"), 1, jnp)
        memory = inputs.get("memory", np.zeros((1, 1)))
        kept = unravel(memory[0, 1:].astype(nothing_kept.dtype))
        kept, chosen = policy.step(kept, memory[:, 0] == 0, obs, inputs.get("reward"), noise, jnp)
        action = (
            spaces.in_the_form_of(inputs["obs"], chosen, 1, jnp)
            if is_team
            else spaces.env_actions(chosen, jnp)
        )
        if not nothing_kept.size:
            return {"action": action}
        return {"action": action, "next_memory": jnp.hstack([1.0, ravel_pytree(kept)[0]])[None]}

    return step, blanks


def names(tree: Arrays) -> list[str]:
    """Names the file's inputs or outputs. A part of a Dict goes by its key alone, unless that is taken."""
    paths = [
        jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(tree)
    ]
    taken = {*paths, "action", "next_memory"}
    short = [path.removeprefix("obs.") for path in paths]
    return [path if name in taken or name[:1].isdigit() else name for path, name in zip(paths, short)]


def to_onnx(policy: SavedPolicy) -> Any:
    step, inputs = as_function(policy)
    inputs = OrderedDict(inputs)  # which JAX does not sort
    leaves = jax.tree.leaves(inputs)
    # Traced first, so that the converter meets only JAX's primitives, and none of our code a symbolic size.
    # Loops are unrolled and constants folded, or the converter takes a constant's size for the batch's.
    with jax.disable_jit():
        jaxpr, outputs = jax.make_jaxpr(jax.ensure_compile_time_eval()(step), return_shape=True)(inputs)

    def one_env(*inputs: Any) -> Any:
        return tuple(y[0] for y in jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *(x[None] for x in inputs)))

    for library in ("jax2onnx", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    shapes = [jax.ShapeDtypeStruct(("batch", *x.shape[1:]), x.dtype) for x in leaves]
    model = importlib.import_module("jax2onnx").to_onnx(
        jax.vmap(one_env),
        shapes,
        model_name="policy",
        opset=OPSET,
        input_names=names(inputs),
        output_names=names(outputs),
    )
    ir, passes = map(importlib.import_module, ("onnx_ir", "onnx_ir.passes.common"))
    tidy = passes.LiftSubgraphInitializersToMainGraphPass(), passes.RemoveUnusedNodesPass()
    model = ir.to_proto(ir.passes.Sequential(*tidy)(ir.from_proto(model)).model)  # or each load would warn
    require_same(model, jax.vmap(one_env), leaves)
    return model


def require_same(model: Any, function: Any, blanks: list[np.ndarray]) -> None:
    """Compares the file with the function on random inputs, as a converter can write a wrong file."""
    rng = np.random.default_rng(0)
    session = importlib.import_module("onnxruntime").InferenceSession(model.SerializeToString())
    for batch in (1, 7):  # one size alone might equal another axis, and so hide a mix-up
        inputs = [(2 * rng.random((batch, *x.shape[1:]))).astype(x.dtype) for x in blanks]
        outputs = session.run(None, {place.name: x for place, x in zip(session.get_inputs(), inputs)})
        for got, wanted in zip(outputs, jax.jit(function)(*inputs), strict=True):
            np.testing.assert_allclose(got, wanted, 1e-3, 1e-3, err_msg="the file gives other actions")


def main(
    run: Path, file: Path, /, best: bool = False, seed: int | None = None, script: Path | None = None
) -> None:
    """Writes a run's policy as ONNX: raw observations in, the env's most likely actions out.

    Args:
        run: the run's folder
        file: to write, as policy.onnx
        best: the best policy instead of the latest
        seed: which agent of an Anakin run with several; by default the first
        script: the file that trained the run, if it is a fork
    """
    run, file = run.expanduser(), file.expanduser()
    errors: tuple[type[Exception], ...] = UsageError, OSError
    try:
        require(file.suffix.lower() == ".onnx", f"{file} does not end in .onnx; give RUN, then FILE.onnx.")
        require(file.parent.is_dir(), f"there is no folder {file.parent}; make it first.")
        require(importlib.util.find_spec("jax2onnx"), "export needs an extra: pip install '.[export]'.")
        module = open_script(run, script)
        errors += (module.utils.UsageError,)  # a fork may have its own shared code
        has_seeds = "seed" in inspect.signature(module.load_policy).parameters
        require(has_seeds or seed is None, "--seed is for runs of the Anakin scripts; leave it out.")
        policy = module.load_policy(run, best, deterministic=True, **{"seed": seed} if has_seeds else {})
        try:
            with jax.default_matmul_precision("highest"):  # a GPU's default would fail the comparison
                model = to_onnx(policy)
        except Exception as error:
            traceback.print_exc()
            sys.exit(
                f"error: this policy cannot be converted ({type(error).__name__}, above); use load_policy."
            )
        write_file(file, model.SerializeToString())
    except errors as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print(f"wrote {file}")
    for side, values in (("input", model.graph.input), ("output", model.graph.output)):
        for value in values:
            print(side, importlib.import_module("onnx").helper.printable_value_info(value).lstrip("%"))
