"""`cleanpod export`: a run's policy as an ONNX file, traced from the very code that `load_policy` runs."""

import copy
import functools
import importlib
import importlib.util
import inspect
import logging
import sys
import traceback
from collections import OrderedDict
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from . import saved, utils
from .spaces import MASK

OPSET = 21
Arrays = dict[str, Any]


def open_script(folder: Path, script: Path | None) -> Any:
    """One of ours, or the file that the user names. Never the folder's copy."""
    if script:
        utils.require(
            script.is_file() and script.suffix == ".py", f"{script} is no .py file; give the script."
        )
        sys.path.insert(0, str(script.parent))
        spec: Any = importlib.util.spec_from_file_location(script.stem, script)
        module = sys.modules[script.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    name = str(saved.read_json(folder / "run.json").get("script"))
    ours = {path.stem: path for path in Path(utils.__file__).parent.glob("[a-z]*.py") if path.stem != "utils"}
    utils.require(name in ours, f"{folder} is a run of {name}.py; give that file with --script.")
    if (kept := folder / f"{name}.py.txt").exists() and kept.read_bytes() != ours[name].read_bytes():
        print(
            f"warning: another {name}.py trained this run; if a fork, give it with --script.", file=sys.stderr
        )
    return importlib.import_module(f"{utils.__package__}.{name}".lstrip("."))


def blank(part: dict[str, Any]) -> np.ndarray:
    """A batch of one, in the type that the file takes."""
    dtype = np.int32 if "sizes" in part else np.uint8 if part.get("range") == [0, 255] else np.float32
    return np.zeros((1, *part["shape"]), dtype)


def blank_mask(spaces: Any) -> np.ndarray:
    return np.ones((1, sum(spaces.sizes) or spaces.num_actions), bool)


def blank_obs(spaces: Any) -> Any:
    """A Dict or a Tuple as nested dicts, which index alike."""
    root: dict[Any, Any] = {}
    for part in spaces.parts:
        path = ["obs", *part["path"]]
        functools.reduce(lambda node, key: node.setdefault(key, {}), path[:-1], root)[path[-1]] = blank(part)
    return root["obs"] | {MASK: blank_mask(spaces)} if spaces.mask == "observation" else root["obs"]


def blank_team(team: Any) -> Arrays:
    """Numbered agents that are all alike share one array, [B, N, ...]."""
    inputs: Arrays = {"obs": dict(zip(team.agents, map(blank_obs, team.each)))}
    if team.masked and team.has_masks and team.discrete:
        inputs["mask"] = dict(zip(team.agents, map(blank_mask, team.each)))
    alike = all(member == team.members[0] for member in team.members) and not team.each[0].parts[0]["path"]
    if alike and team.agents == list(range(len(team.agents))):
        return {name: np.stack(list(by_agent.values()), axis=1) for name, by_agent in inputs.items()}
    return inputs


def blank_inputs(policy: Any) -> Arrays:
    """By the names of the policy's arguments."""
    if hasattr(policy.spaces, "agents"):
        return blank_team(policy.spaces)
    inputs = {"obs": blank_obs(policy.spaces)}
    if policy.spaces.mask not in ("", "observation"):
        inputs["mask"] = blank_mask(policy.spaces)
    if "reward" in inspect.signature(policy).parameters and getattr(policy.network, "feed_reward", True):
        inputs["reward"] = np.zeros(1, np.float32)
    return inputs


def as_function(policy: Any) -> tuple[Any, Arrays]:
    """A pure function of one env's inputs, and blanks for those.

    What the policy keeps between steps goes in and out as one vector, whose first number is 0 in an
    episode's first step.
    """
    inputs = blank_inputs(policy)
    policy.spaces = spaces = copy.deepcopy(policy.spaces)
    for each in (spaces, *getattr(spaces, "each", ())):
        each.xp = jnp
    policy(**inputs)
    kept, unravel = ravel_pytree((spaces.past, spaces.latest))

    def step(inputs: Arrays) -> Arrays:
        spaces.forget()
        if (memory := inputs.pop("memory", None)) is not None:
            spaces.starting, (spaces.past, spaces.latest) = (
                memory[:, 0] == 0,
                unravel(memory[0, 1:].astype(kept.dtype)),
            )
        outputs = {"action": policy(**inputs)}
        if kept.size:
            outputs["next_memory"] = jnp.hstack([1.0, ravel_pytree((spaces.past, spaces.latest))[0]])[None]
        return outputs

    return step, inputs | ({"memory": np.zeros((1, 1 + kept.size), np.float32)} if kept.size else {})


def names(tree: Arrays) -> list[str]:
    """The parts of a Dict observation go by their keys alone, unless another input has such a name."""
    paths = [
        jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(tree)
    ]
    taken = {*paths, "action", "next_memory"}
    short = [path.removeprefix("obs.") for path in paths]
    return [path if name in taken or name[:1].isdigit() else name for path, name in zip(paths, short)]


def to_onnx(policy: Any) -> Any:
    step, inputs = as_function(policy)
    inputs = OrderedDict(inputs)  # which JAX does not sort
    leaves = jax.tree.leaves(inputs)
    # Traced first, so that the converter meets only JAX's primitives, and none of our code a symbolic size.
    jaxpr, outputs = jax.make_jaxpr(step, return_shape=True)(inputs)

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
    """On a few random inputs. A converter can write a file that does not load, or that is wrong."""
    rng = np.random.default_rng(0)
    inputs = [(2 * rng.random((3, *x.shape[1:]))).astype(x.dtype) for x in blanks]
    session = importlib.import_module("onnxruntime").InferenceSession(model.SerializeToString())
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
    errors: tuple[type[Exception], ...] = utils.UsageError, OSError
    try:
        utils.require(
            file.suffix.lower() == ".onnx", f"{file} does not end in .onnx; give RUN, then FILE.onnx."
        )
        utils.require(file.parent.is_dir(), f"there is no folder {file.parent}; make it first.")
        utils.require(importlib.util.find_spec("jax2onnx"), "export needs an extra: pip install '.[export]'.")
        module = open_script(run, script)
        errors += (module.utils.UsageError,)  # a fork may have its own utils.py
        has_seeds = "seed" in inspect.signature(module.load_policy).parameters
        utils.require(has_seeds or seed is None, "--seed is for runs of anakin_ppo.py; leave it out.")
        policy = module.load_policy(run, best, deterministic=True, **{"seed": seed} if has_seeds else {})
        try:
            with jax.default_matmul_precision("highest"):  # a GPU's default would fail the comparison
                model = to_onnx(policy)
        except Exception as error:
            traceback.print_exc()
            sys.exit(
                f"error: this policy cannot be converted ({type(error).__name__}, above); use load_policy."
            )
        with utils.replacing(file) as output:
            output.write(model.SerializeToString())
    except errors as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print(f"wrote {file}")
    for side, values in (("input", model.graph.input), ("output", model.graph.output)):
        for value in values:
            print(side, importlib.import_module("onnx").helper.printable_value_info(value).lstrip("%"))
