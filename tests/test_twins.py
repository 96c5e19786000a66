"""Scripts repeat each other on purpose. A definition that two of them share must be the same text."""

import ast
import itertools

import pytest

from harness import IN_JAX, QUICK, ROOT, module_of

PPO, RNN, TEAM, ANAKIN = "sebulba_ppo", "sebulba_ppo_rnn", "sebulba_ippo", "anakin_ppo"
JAX_TEAM, PQN = "anakin_ippo", "anakin_pqn"
SEBULBA = set(QUICK) - set(IN_JAX)
TEAMS = {TEAM, JAX_TEAM}
ALL_PPO = {PPO, RNN, ANAKIN, *TEAMS}
VERSIONS = {  # names with several meanings -> the groups of scripts that share one. All others have just one.
    "Args Network Recurrent Replay Actor.collect act as_one_team check collect cycle init_agents": [],
    "learn learn_from_replay main": [],
    "Acted Actor.__init__ choose": [{PPO, TEAM}],
    "ActorCritic Rollout build_network init_state learn_from_rollout update": [{PPO, ANAKIN}],
    "Batch": [{PPO, ANAKIN, TEAM}],
    "LearnerState make_optimizer": [ALL_PPO],
    "Gaussian ppo_loss": [{PPO, RNN, ANAKIN}, TEAMS],
    "update_normalisers": [{PPO, RNN, ANAKIN}],
    "Encoder Policy": [{*ALL_PPO, "r2d2"}],
    "learn_on_mesh with_defaults": [{PPO, RNN}],
    "train": [{PPO, RNN, TEAM}, {ANAKIN, JAX_TEAM}],
    "run_chunk": [{ANAKIN, JAX_TEAM}],
    "load_policy": [{PPO, RNN, TEAM}, {ANAKIN, JAX_TEAM, PQN}],
    "noise_of": [{PPO, RNN, ANAKIN, "sac"}, TEAMS],
    "player": [{PPO, "sac"}],
    "learner_mesh": [SEBULBA, {ANAKIN, JAX_TEAM}],
    "split_devices": [SEBULBA],
}


def definitions(script):
    """Each top-level function and class, from its first decorator on. Of `Actor`, each method."""
    lines = (source := (ROOT / "algos" / f"{script}.py").read_text()).splitlines()
    kinds = ast.FunctionDef | ast.ClassDef
    nodes = {node.name: node for node in ast.parse(source).body if isinstance(node, kinds)}
    if actor := nodes.pop("Actor", None):
        nodes |= {f"Actor.{node.name}": node for node in actor.body if isinstance(node, kinds)}
    return {name: lines[(x.decorator_list or [x])[0].lineno - 1 : x.end_lineno] for name, x in nodes.items()}


def are_twins(name, pair):
    rows = [groups for names, groups in VERSIONS.items() if name in names.split()]
    return not rows or any(set(pair) <= group for groups in rows for group in groups)


@pytest.mark.parametrize("pair", list(itertools.combinations(QUICK, 2)), ids="-".join)
def test_twins_are_word_for_word_alike(pair):
    first, second = map(definitions, pair)
    assert not [
        name for name in first.keys() & second.keys() if are_twins(name, pair) and first[name] != second[name]
    ]


@pytest.mark.parametrize("script", sorted(SEBULBA - {PPO}))
def test_every_actor_begins_with_the_threading_of_ppos_in_the_same_order(script):
    lines = iter(definitions(script)["Actor.__init__"])
    threading = [line for line in definitions(PPO)["Actor.__init__"] if "carried_return" not in line]
    assert [line for line in threading if line not in lines] == []


def defaults_of(script, kind):
    module = module_of(script)
    return vars(module.utils.fill_defaults(module.Args(), kind, module.DEFAULTS, {}))


TEAMS_OWN = "num_actor_threads worker_processes checkpoint_every relu"  # envs in Python; ReLU as Mava has
OWN_DEFAULTS = {
    ANAKIN: {},
    RNN: {
        "discrete": "num_steps",  # which is as far as its gradients reach back
        "continuous": "num_minibatches learning_rate",  # a minibatch is whole sequences, so it has fewer
    },
    TEAM: {
        # Those for one agent are tuned on Atari, whose rewards are clipped; teams' images are slow to draw.
        "pixels": f"{TEAMS_OWN} total_timesteps eval_every norm_reward policy_lag clip_vloss",
        # Many envs with a short rollout spread the cost of each exchange with a worker.
        "discrete": f"{TEAMS_OWN} total_timesteps eval_every num_envs num_steps learning_rate",
        "continuous": TEAMS_OWN,
    },
}


@pytest.mark.parametrize("script", OWN_DEFAULTS)
@pytest.mark.parametrize("kind", ["pixels", "discrete", "continuous"])
def test_the_ppo_scripts_have_the_same_defaults_but_for_a_reason(script, kind):
    ours, theirs = defaults_of(PPO, kind), defaults_of(script, kind)
    differing = {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}
    assert differing - {"env_id", "norm_obs"} == set(OWN_DEFAULTS[script].get(kind, "").split())
