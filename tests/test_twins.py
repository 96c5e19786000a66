"""Scripts repeat each other on purpose. A definition that two of them share must be the same text."""

import ast
import itertools

import pytest

from harness import QUICK, ROOT

PPO, RNN, TEAM, ANAKIN = "sebulba_ppo", "sebulba_ppo_rnn", "sebulba_ippo", "anakin_ppo"
VERSIONS = {  # names with several meanings -> the groups of scripts that share one. All others have just one.
    "Args Actor Network Replay check learn learn_from_replay main": [],
    "ActorCritic Batch Rollout build_network init_state learn_from_rollout update": [{PPO, ANAKIN}],
    "act act_in_columns fast_act": [],
    "LearnerState Policy make_optimizer": [{PPO, RNN, TEAM, ANAKIN}],
    "prepare": [{PPO, RNN, TEAM, ANAKIN}],
    "ppo_loss update_normalisers": [{PPO, RNN, ANAKIN}],
    "batch_moments": [set(QUICK) - {TEAM}],
    "Encoder": [{PPO, RNN, TEAM, ANAKIN, "r2d2"}],
    "Delivery": [{PPO, RNN, TEAM}, {"sac", "r2d2"}],
    "learn_on_mesh": [{PPO, RNN}],
    "train": [{PPO, RNN, TEAM}],
    "Gaussian": [{PPO, RNN, ANAKIN}],
    "choose": [{PPO, TEAM}],
    "load_policy": [{PPO, RNN}],
    "draw_noise": [{PPO, RNN, "sac"}],
    "player": [{PPO, "sac"}],
    "with_defaults": [{PPO, RNN}],
    "merge_obs_moments": [set(QUICK) - {TEAM}],
    "first_state": [{PPO, "sac", "r2d2"}],
    "saved_policy": [{PPO, RNN, "sac", "r2d2"}],
    "learner_mesh split_devices": [set(QUICK) - {ANAKIN}],
}


def definitions(script):
    """Each top-level function and class, from its first decorator on."""
    lines = (source := (ROOT / "algos" / f"{script}.py").read_text()).splitlines()
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {
        node.name: lines[(node.decorator_list or [node])[0].lineno - 1 : node.end_lineno] for node in nodes
    }


def are_twins(name, pair):
    rows = [groups for names, groups in VERSIONS.items() if name in names.split()]
    return not rows or any(set(pair) <= group for groups in rows for group in groups)


@pytest.mark.parametrize("pair", list(itertools.combinations(QUICK, 2)), ids="-".join)
def test_twins_are_word_for_word_alike(pair):
    first, second = map(definitions, pair)
    assert not [
        name for name in first.keys() & second.keys() if are_twins(name, pair) and first[name] != second[name]
    ]
