"""Plays the agents of --opponents and --eval-opponent-policy as a part of the env."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Array, Tree
from ..envs.host.base import Envs, HostEnv, seed_for
from ..envs.in_jax.base import JaxEnv
from ..envs.in_jax.teams import JaxTeam
from ..envs.spaces.matching import as_trained
from ..envs.spaces.single import Obs, Step
from ..envs.spaces.team import TeamSpaces
from ..envs.zero_sum import side_of
from ..errors import UsageError, require
from ..flags.declared import HostArgs, OpponentArgs
from .policy import SavedPolicy


class OpposedEnvs:
    """Plays the opponents, which a script sees as absent: terminated, with no legal action or reward."""

    def __init__(
        self,
        spaces: TeamSpaces,
        marked: np.ndarray,
        policy: SavedPolicy | None,
        device: Any,
        envs: Envs,
        seeds: Sequence[int],
    ) -> None:
        """Plays the agents that are `marked` [N] at random, or by a `policy` on `device`."""
        self.spaces = spaces
        self.marked = marked
        self.policy = policy
        self.device = device
        self.envs = envs
        self.rngs = [np.random.default_rng(seed_for(seed, "opponents", 0)) for seed in seeds]
        self.obs = self.hide(envs.obs)
        self.episodes = envs.episodes
        self.fps = envs.fps

    def hide(self, obs: Obs) -> Obs:
        mask = obs.mask.copy()
        mask[:, self.marked] = False
        return obs._replace(mask=mask)

    def choose(self, obs: Obs) -> np.ndarray:
        if self.policy is None:
            return self.spaces.actions_from_noise(
                obs, np.stack([x.random(obs.mask.shape[1:]) for x in self.rngs])
            )
        # Joined anew, as that run's critic may have seen more or less than this one's.
        seen = self.policy.spaces.join([self.spaces.member(obs, n) for n in range(len(self.marked))])
        player = self.policy.player
        with jax.default_device(self.device):
            _, actions = player.choose(None, seen, None, player.noise(self.rngs))
        return np.asarray(actions)

    def step(self, actions: np.ndarray) -> Step:
        step = self.envs.step(np.where(self.marked[:, None], self.choose(self.envs.obs), actions))
        self.obs = self.hide(step.obs)
        return Step(
            obs=self.obs,
            final_obs=step.final_obs,
            reward=np.where(self.marked, 0, step.reward),
            terminated=step.terminated | self.marked,
            truncated=step.truncated & ~self.marked,
        )

    def render(self) -> np.ndarray:
        return self.envs.render()


class OpposedTeam(JaxTeam):
    """Plays the opponents in a JAX env, whose state then also has what they see and remember."""

    def __init__(self, team: JaxEnv, marked: np.ndarray, policy: SavedPolicy | None) -> None:
        super().__init__(team.plain, team.spaces, object() if policy else (team.identity, *marked))
        self.scored = ~marked
        self.ours: Array = ~marked  # the agents that the script's policy plays
        self.policy = policy

    def seated(self, ours: Array) -> JaxEnv:
        """Returns a copy in which the script plays these agents. `ours` may be traced."""
        team = copy.copy(self)
        team.ours = ours
        team.identity = object(), self.identity[1]
        return team

    def hide(self, obs: Obs) -> Obs:
        return obs._replace(mask=(obs.mask.T & self.ours).T)

    def reset(self, key: Array) -> tuple[Obs, Tree]:
        obs, state = super().reset(key)
        return self.hide(obs), (state, obs, self.policy.player.memory if self.policy else None)

    def transition(self, key: Array, state: Tree, action: Array) -> tuple[Tree, Step, dict[str, Any]]:
        key, noise_key = jax.random.split(key)
        state, obs, memory = state
        obs = jax.tree.map(lambda x: x[None], obs)
        if self.policy is None:
            theirs = self.spaces.actions_from_noise(obs, jax.random.uniform(noise_key, obs.mask.shape))
        else:
            members = [self.spaces.member(obs, n) for n in range(len(self.scored))]
            player: Any = self.policy.player
            seen = self.policy.spaces.join(members, None, jnp)
            memory, theirs = player.choose(memory, seen, None, player.draw_noise.draw(noise_key, 1))
        state, step, info = super().transition(key, state, jnp.where(self.ours[:, None], action, theirs[0]))
        shown = Step(  # so an episode ends with the last agent that is no opponent
            obs=self.hide(step.obs),
            final_obs=step.final_obs,
            reward=jnp.where(self.ours, step.reward, 0),
            terminated=step.terminated | ~self.ours,
            truncated=step.truncated & self.ours,
        )
        return (state, step.obs, memory), shown, info

    def render(self, state: Tree, obs: Obs) -> np.ndarray:
        return super().render(state[0], obs)


def with_opponents[Env: (HostEnv, JaxTeam)](
    args: OpponentArgs, env: Env, load_policy: Callable[[str], SavedPolicy]
) -> Env:
    """Returns the env with its --opponents played, and with a seat in evaluation for each other agent.

    On the host they act on the first of the actors' devices.
    """
    names = [str(agent) for agent in env.spaces.agents]
    for name in args.opponents:
        require(name in names, f"the env has no agent {name!r}; give --opponents some of: {' '.join(names)}.")
    marked = np.isin(names, args.opponents)
    require(
        not marked.all(), "--opponents names every agent; leave out those that should learn or be scored."
    )
    hint = "--opponent-policy DIR plays the agents of --opponents; name them, or make it random."
    require(args.opponents or args.opponent_policy == "random", hint)
    hint = "--eval-opponent-policy needs an env with several agents; leave it out."
    require(args.eval_opponent_policy == "self" or len(names) > 1, hint)
    device = None
    if isinstance(args, HostArgs):
        device = jax.local_devices(backend="cpu" if args.cpu_actors else None)[
            (args.actor_device_ids or [0])[0]
        ]

    def policy_of(flag: str, path: str) -> SavedPolicy | None:
        if path == "random":
            return None
        try:
            with jax.default_device(device):
                policy = load_policy(path)
            require_same_view(env.spaces, policy.spaces)
        except UsageError as error:
            raise UsageError(f"{flag} {path}: {error}") from None
        return policy

    policy = policy_of("--opponent-policy", args.opponent_policy)
    seats = {}
    if args.eval_opponent_policy != "self":
        rival = policy_of("--eval-opponent-policy", args.eval_opponent_policy)
        sides = np.array([side_of(name, names) for name in names])
        seats = {name: sides != side for name, side in zip(names, sides) if name not in args.opponents}
    if isinstance(env, HostEnv):
        wrap = functools.partial(functools.partial, OpposedEnvs, env.spaces)
        wrapper = wrap(marked, policy, device) if args.opponents else env.wrapper
        wrappers = {name: wrap(others, rival, device) for name, others in seats.items()}
        return dataclasses.replace(env, wrapper=wrapper, seats=wrappers)
    opposed = copy.copy(env)
    if args.opponents:
        opposed = OpposedTeam(env, marked, policy)
        opposed.for_evaluation = OpposedTeam(env.for_evaluation, marked, policy)
    if seats:
        opposed.for_evaluation = OpposedTeam(env.for_evaluation, np.zeros_like(marked), rival)
        opposed.seats = {name: ~others for name, others in seats.items()}
    return opposed


def require_same_view(spaces: TeamSpaces, trained: TeamSpaces) -> None:
    hint = f"it was trained with --frame-stack {trained.frames}; give this run the same."
    require(spaces.frames == trained.frames, hint)
    fitted = dataclasses.replace(spaces, state_size=trained.state_size, sees_all=trained.sees_all)
    require(
        as_trained(fitted, trained) == fitted,
        "it read the agents, or the parts of their spaces, in another order or within other bounds; "
        "give a run that was trained on this env.",
    )
