"""The shared package's imports go one way."""

import ast
import importlib.util

from harness import ROOT

LEVELS = {
    "errors": 0,
    "arrays": 0,
    "files": 0,
    "flags": 1,
    "machine": 2,
    "envs": 3,
    "play": 4,
    "learn": 4,
    "run": 5,
}


def test_no_part_imports_one_above_it():
    pairs = set()
    for path in (ROOT / "algos").glob("cleanpod_utils/*/**/*.py"):
        package = path.parent.relative_to(ROOT / "algos").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                name = "." * node.level + (node.module or "")
                imported = importlib.util.resolve_name(name, ".".join(package))
                pairs.add((package[1], imported.split(".")[1]))
    assert ("run", "play") in pairs and [pair for pair in pairs if LEVELS[pair[0]] < LEVELS[pair[1]]] == []
