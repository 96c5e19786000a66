"""Scripts repeat each other on purpose. A definition that two of them share must be the same text."""

import ast
import itertools

import pytest

from harness import ROOT

SCRIPTS = sorted(path.stem for path in ROOT.glob("algos/[a-z]*.py") if path.stem != "utils")
PPO, SEBULBA, OFF_POLICY = "anakin_ppo sebulba_ppo", "sebulba_ppo sebulba_ippo", "r2d2 sac"
VERSIONS = {  # names with several meanings -> the groups of scripts that share one. All others have just one.
    "Args Actor Replay SavedPolicy act check evaluate learn_from_replay main make_env": [],
    "Batch Network Rollout init_state learn make_network ppo_loss update": [PPO],
    "Dense LearnerState Policy make_optimizer": [f"{PPO} sebulba_ippo"],
    "Dense Delivery bottleneck train": [OFF_POLICY],
    "Delivery bottleneck learn_on_mesh load_policy train": [SEBULBA],
    "Torso batch_moments": [f"{PPO} {OFF_POLICY}"],
    "preprocess": [f"{PPO} sac"],
    "draw_noise": ["sebulba_ppo sac"],
}


def definitions(script):
    source = (ROOT / "algos" / f"{script}.py").read_text()
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {node.name: ast.get_source_segment(source, node) for node in nodes}


def are_twins(name, pair):
    rows = [groups for names, groups in VERSIONS.items() if name in names.split()]
    return not rows or any(set(pair) <= set(group.split()) for groups in rows for group in groups)


@pytest.mark.parametrize("pair", list(itertools.combinations(SCRIPTS, 2)), ids="-".join)
def test_twins_are_word_for_word_alike(pair):
    first, second = map(definitions, pair)
    for name in first.keys() & second.keys():
        assert (first[name] == second[name]) == are_twins(name, pair), name
