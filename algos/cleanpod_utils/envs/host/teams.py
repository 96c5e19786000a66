"""Steps teams on the host: PettingZoo's envs, and Gymnasium's that have a Tuple of spaces."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ...arrays import with_rows
from ...errors import UsageError, require
from ...flags.declared import HostArgs
from .. import ids
from ..in_jax.plain import takes_a_key
from ..spaces.single import MASK, RawSpaces, Spaces, Step
from ..spaces.team import TeamSpaces, View, split_info, with_masks
from . import wrappers
from .base import Episodes, as_number

COOPERATIVE = ("lbforaging", "rware")


class TupleEnv:
    """Gives PettingZoo's parallel interface to a Gymnasium env that has a space per agent."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.metadata = env.metadata
        self.render = env.render
        self.close = env.close
        self.unwrapped = env.unwrapped
        self.observation_space = env.observation_space.__getitem__
        self.action_space = env.action_space.__getitem__
        self.possible_agents = list(range(len(env.action_space)))
        self.package = type(env.unwrapped).__module__.split(".")[0]
        self.actions: dict[int, Any] = {}
        if env.has_wrapper_attr("action_masks"):
            self.action_masks = env.get_wrapper_attr("action_masks")

    def state(self) -> Any:
        return self.env.get_wrapper_attr("state")()

    def reset(self, seed: int | None = None) -> tuple[dict[int, Any], dict[int, Any]]:
        obs, info = self.env.reset(seed=seed)
        self.agents = self.possible_agents
        self.time = 0
        return dict(enumerate(obs)), split_info(info, self.agents)

    def step(self, actions: dict[int, Any]) -> tuple[dict[int, Any], ...]:
        self.actions |= actions  # one that has left repeats its last
        self.time += 1
        obs, reward, terminated, truncated, info = self.env.step(tuple(self.actions.values()))
        if self.package in COOPERATIVE and terminated and self.ran_out_of_time():
            terminated, truncated = False, True
        if np.isscalar(reward):  # the team's, so it is shared out
            reward = dict.fromkeys(self.possible_agents, np.divide(reward, len(self.possible_agents)))
        else:  # also of those that have left
            reward = {agent: reward[agent] for agent in self.possible_agents}
        terminated, truncated = map(self.by_agent, (terminated, truncated))
        self.agents = [agent for agent in self.agents if not (terminated[agent] or truncated[agent])]
        return dict(enumerate(obs)), reward, terminated, truncated, split_info(info, self.possible_agents)

    def by_agent(self, x: Any) -> dict[int, Any]:
        return {agent: x[agent] if hasattr(x, "__len__") else x for agent in self.agents}

    def ran_out_of_time(self) -> bool:
        """Returns whether a termination in lbforaging or rware was really the time limit."""
        env = self.env.unwrapped
        if self.package == "lbforaging":
            return bool(env.field.any())  # it ends only at the limit, or when the last food is taken
        return self.time == env.max_steps


class TurnEnv:
    """Gives PettingZoo's parallel interface to a turn-based env. A step is one agent's move.

    An agent that is waiting has one legal action, a no-op, so its critic still learns the state's value.
    """

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def view(self) -> tuple[dict[Any, Any], dict[Any, Any]]:
        obs = {agent: self.env.observe(agent) for agent in self.env.agents}
        infos = {agent: dict(self.env.infos[agent]) for agent in obs}
        while self.env.agents and any(self.env.last(observe=False)[2:4]):  # terminated or truncated
            count = len(self.env.agents)
            self.env.step(None)
            hint = "have its step call self._was_dead_step(action) for that agent, as PettingZoo's API asks"
            require(len(self.env.agents) < count, f"an agent stays in the env after its end; {hint}.")
        for agent, raw in obs.items():
            space = self.env.action_space(agent)
            if agent != self.env.agent_selection and isinstance(space, gym.spaces.Discrete):
                waiting = {MASK: np.arange(int(space.n)) == 0}
                infos[agent] |= waiting
                obs[agent] = raw | waiting if isinstance(raw, dict) and MASK in raw else raw
        return obs, infos

    def reset(self, seed: int | None = None) -> tuple[dict[Any, Any], dict[Any, Any]]:
        self.env.reset(seed=seed)
        return self.view()

    def step(self, actions: dict[Any, Any]) -> tuple[dict[Any, Any], ...]:
        self.env.step(actions[self.env.agent_selection])
        outcome = [dict(x) for x in (self.env.rewards, self.env.terminations, self.env.truncations)]
        obs, infos = self.view()
        return obs, *outcome, infos


def make_env(env_id: str, kwargs: dict[str, Any], strip_normalisers: bool) -> Any:
    """Makes one env with PettingZoo's parallel interface."""
    for prefix, package in (("Foraging-", "lbforaging"), ("rware-", "rware")):
        if env_id.startswith(prefix):
            ids.import_user_module(package)  # which registers its ids
    single = f"{env_id} has a single agent, not a Tuple of spaces per agent; use sebulba_ppo.py."
    module, _, name = env_id.rpartition(":")
    if not ids.user_function(env_id) and name not in gym.registry:
        require(module or not ids.is_host_env(name), single)
        if "/" in name or "pettingzoo" in sys.modules:
            zoo = ids.import_user_module("pettingzoo")
            known = {kind: getattr(zoo, f"{kind}_registry", ()) for kind in ("parallel", "aec")}
            for kind in (kind for kind in known if name in known[kind]):
                return from_registry(zoo, kind, name, kwargs)
            ids.require_known(env_id, [*known["parallel"], *known["aec"]])
    env = ids.make_env(env_id, kwargs, disable_env_checker=True)
    if isinstance(env, gym.Env):
        both: Any = env.observation_space, env.action_space
        require(all(isinstance(x, gym.spaces.Tuple) and len(x) == len(both[0]) for x in both), single)
        return TupleEnv(wrappers.without_normalisers(env) if strip_normalisers else env)
    hint = "train it with anakin_ippo.py" if takes_a_key(env) else "give an env of Gymnasium or PettingZoo"
    require(hasattr(env, "possible_agents"), f"{env_id} gave {type(env).__name__}; {hint}.")
    return TurnEnv(env) if hasattr(env, "agent_iter") else env


def from_registry(zoo: Any, kind: str, name: str, kwargs: dict[str, Any]) -> Any:
    try:
        env = zoo.make(kind, name, **kwargs)
        return TurnEnv(env) if kind == "aec" else env
    except zoo.env_registry.exceptions.FailedToImport as error:
        raise UsageError(str(error)) from None


def flat_state(env: Any) -> np.ndarray:
    return np.array(env.state(), np.float32).ravel()


def spaces_of(args: HostArgs, kwargs: dict[str, Any], centralized: bool) -> TeamSpaces:
    with ids.making(args.env_id):
        env = make_env(args.env_id, kwargs, not args.keep_normalisers)
    with contextlib.closing(env):
        obs, infos = env.reset(seed=0)
        agents = list(env.possible_agents)
        require(len(agents) > 1, "the env has a single agent; use sebulba_ppo.py.")
        each = []
        for agent in agents:
            observation = env.observation_space(agent)
            if isinstance(observation, gym.spaces.Dict) and len(observation) > 1:
                observation = gym.spaces.Dict(
                    [(key, part) for key, part in observation.items() if key != MASK]
                )
            offer = RawSpaces(observation, env.action_space(agent))
            each.append(Spaces.of(offer, args.obs_layout, args.frame_stack, masked=False))  # the team has it
        state_size = 0
        with contextlib.suppress(AttributeError, NotImplementedError, TypeError):  # it has no state()
            state_size = flat_state(env).size if centralized and not each[0].pixels else 0
        places = [x for x in (*obs.values(), *infos.values()) if isinstance(x, dict)]
        has_masks = hasattr(env, "action_masks") or any(MASK in place for place in places)
    return TeamSpaces.of(
        agents,
        each,
        centralized,
        state_size,
        masked=args.action_mask is not False,
        has_masks=has_masks,
        cooperative=isinstance(env, TupleEnv) and env.package in COOPERATIVE,
        turn_based=isinstance(env, TurnEnv),
    )


class TeamEnvs:
    """Steps teams, with arrays [B, N, ...]. An agent that is not in the episode counts as terminated."""

    def __init__(
        self,
        env_id: str,
        kwargs: dict[str, Any],
        spaces: TeamSpaces,
        seeds: Sequence[int],
        episodes: Episodes,
        stack: contextlib.ExitStack,
        opponents: Sequence[str],
        strip_normalisers: bool,
    ) -> None:
        self.envs = []
        for _ in seeds:
            self.envs.append(make_env(env_id, kwargs, strip_normalisers))
            ids.own(env_id, self.envs[-1], stack)
        self.spaces = spaces
        self.scored = np.array([str(agent) not in opponents for agent in spaces.agents])
        self.fps = getattr(self.envs[0], "metadata", {}).get("render_fps") or 30
        self.reset(seeds, episodes)

    def reset(self, seeds: Sequence[int], episodes: Episodes) -> None:
        self.returns = np.zeros((len(seeds), len(self.spaces.agents)))
        self.episodes = episodes
        self.episodes.by_agent = dict(zip(self.spaces.agents, self.returns.T))  # views
        self.views = [self.start(env, seed) for env, seed in zip(self.envs, seeds)]
        self.obs = self.spaces.observe_each(self.views)

    @property
    def time_limit(self) -> int | None:
        """Returns PettingZoo's `max_cycles`, if the env has that."""
        limit = getattr(getattr(self.envs[0], "unwrapped", None), "max_cycles", None)
        return limit if isinstance(limit, int) and limit > 1 and not self.spaces.turn_based else None

    def start(self, env: Any, seed: int | None = None) -> View:
        obs, infos = env.reset(seed=seed)
        return self.view(env, obs, infos, env.agents)

    def view(self, env: Any, obs: dict[Any, Any], infos: dict[Any, Any], acting: list[Any]) -> View:
        if acting and self.spaces.masked and hasattr(env, "action_masks"):
            infos = with_masks(infos, env.action_masks(), acting)
        return View(obs, infos, acting, flat_state(env) if self.spaces.state_size else None)

    def step(self, actions: np.ndarray) -> Step:
        reward = np.zeros(actions.shape[:2])
        terminated = np.ones(actions.shape[:2], bool)
        truncated = np.zeros(actions.shape[:2], bool)
        for row, (env, chosen) in enumerate(zip(self.envs, self.spaces.env_actions(actions))):
            if self.episodes.playing[row]:
                acting = {agent: chosen[agent] for agent in env.agents}
                obs, rewards, is_over, is_cut, infos = env.step(acting)
                for n, agent in enumerate(self.spaces.agents):
                    earned = rewards.get(agent, 0.0)  # one that has left may still be paid
                    reward[row, n] = earned if isinstance(earned, float | int) else as_number(earned)
                    if agent in acting:
                        terminated[row, n] = is_over[agent]
                        truncated[row, n] = is_cut[agent]
                    elif agent in env.agents:  # it has just joined
                        terminated[row, n] = is_over.get(agent, False)
                going = [agent for agent in env.agents if not (is_over.get(agent) or is_cut.get(agent))]
                self.views[row] = self.view(env, obs, infos, going)
        self.returns += reward
        self.episodes.add(reward.sum(1, where=self.scored))
        self.obs = final_obs = self.spaces.observe_each(self.views, terminated)  # before a reset writes there

        ended = [row for row, view in enumerate(self.views) if not view.acting]
        for row in ended:
            self.end_episode(row)
        if ended and not self.episodes.once:  # in evaluation, a reset would use up the next episode
            for row in ended:
                self.views[row] = self.start(self.envs[row])
            firsts = self.spaces.observe_each([self.views[row] for row in ended])
            self.obs = with_rows(final_obs, ended, firsts)
        return Step(self.obs, final_obs, reward.astype(np.float32), terminated, truncated)

    def end_episode(self, row: int) -> None:
        info: dict[str, Any] = next(iter(self.views[row].infos.values()), {})
        recorded = info.get("episode")  # as by RecordEpisodeStatistics, before any clipping
        if isinstance(self.envs[row], TupleEnv) and isinstance(recorded, dict) and "r" in recorded:
            returns = np.ravel(recorded["r"])  # the team's, or each agent's
            self.returns[row] = returns * len(returns) / len(self.scored)
            self.episodes.returns[row] = self.returns[row].sum(where=self.scored)
        self.episodes.end(row, info)

    def render(self) -> np.ndarray:
        return self.envs[0].render()
