"""Scripts repeat each other on purpose. A definition that two of them share must be the same text."""

import ast
import itertools

import pytest

from harness import ROOT

SCRIPTS = sorted(path.stem for path in ROOT.glob("algos/*.py") if path.stem != "utils")
ALWAYS_OWN = {"Args", "train", "evaluate", "SavedPolicy", "check", "main"}
OWN = {  # what else differs between two scripts although its name is the same
    ("anakin_ppo", "sebulba_ppo"): {"act", "draw_noise", "load_policy"},
}


def definitions(script):
    source = (ROOT / "algos" / f"{script}.py").read_text()
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {node.name: ast.get_source_segment(source, node) for node in nodes}


@pytest.mark.parametrize("pair", list(itertools.combinations(SCRIPTS, 2)), ids="-".join)
def test_twins_are_word_for_word_alike(pair):
    first, second = map(definitions, pair)
    differing = {name for name in first.keys() & second.keys() if first[name] != second[name]}
    assert differing - ALWAYS_OWN == OWN[pair]
