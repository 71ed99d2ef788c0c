"""Recording a person's play, on Gymnasium's own ``play``."""

from copy import deepcopy
from importlib.resources import files
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from sb3_sail.common.nested import map_arrays
from sb3_sail.demonstrations import Demonstrations, Episode
from sb3_sail.experiments.arguments import parse_value
from sb3_sail.experiments.errors import UsageError, require
from sb3_sail.experiments.media.video import check_window
from sb3_sail.experiments.tasks import Task

NO_KEY = "none"
ATARI_ZOOM = 3


def record_keyboard(task: Task, n_episodes: int, keys: dict[str, Any], fps: int | None, seed: int) -> Demonstrations:
    """Record what the player does, with ``keys`` as in ``keys.yml``. Escape or Ctrl-C keeps what was played."""
    pygame = require("pygame", "gymnasium[classic-control]", "Recording from the keyboard")
    from gymnasium.utils.play import play

    check_window(task, "rgb_array", "Recording from the keyboard")
    with _Recorder(task.make_env("rgb_array"), n_episodes, seed) as env:
        pygame.display.init()
        keys = keys or _default_keys(task, env)
        actions = {name: _as_action(value, env.action_space, name) for name, value in keys.items()}
        noop = actions.pop(NO_KEY, None)
        codes = {_key_codes(name): action for name, action in actions.items()}
        if not codes:
            raise UsageError(f"give at least one --key beside {NO_KEY}")
        print(f"Keys: {', '.join(f'{name} = {value}' for name, value in keys.items())}. Escape stops.")
        try:
            play(
                env,
                fps=fps or round(env.metadata.get("render_fps", 30)),
                zoom=ATARI_ZOOM if task.is_atari else None,
                keys_to_action=codes,
                # play also sends this for keys held together that have no meaning; the recorder skips None.
                noop=noop,
                wait_on_player=noop is None,
            )
        except KeyboardInterrupt:
            pygame.quit()
        env.end_episode(terminated=False)
    if not env.episodes:
        raise UsageError("no step was played, so there is nothing to save")
    return Demonstrations(env.episodes)


def _default_keys(task: Task, env: gym.Env) -> dict[str, Any]:
    known = parse_value(files(__package__).joinpath("keys.yml").read_text(encoding="utf-8"))
    if env.spec is not None and env.spec.name in known:
        return known[env.spec.name]
    if not env.has_wrapper_attr("get_keys_to_action"):
        raise UsageError(f"{task.env_id} has no default keys; give them as --key left=0 --key right=1 --key none=2")
    own = env.get_wrapper_attr("get_keys_to_action")()
    return {NO_KEY: 0} | {_combination_name(combination): action for combination, action in own.items()}


def _combination_name(combination: Any) -> str:
    import pygame

    keys = [combination] if isinstance(combination, int) else combination
    return "+".join(pygame.key.name(ord(key) if isinstance(key, str) else key) for key in keys) or NO_KEY


def _key_codes(combination: str) -> tuple[int, ...]:
    import pygame

    try:
        return tuple(pygame.key.key_code(name) for name in combination.split("+"))
    except ValueError:
        raise UsageError(f"unknown key {combination!r}; use names such as a, space, left or up+left") from None


def _as_action(value: Any, space: gym.Space, key: str) -> Any:
    try:
        action = np.asarray(value, dtype=space.dtype).reshape(space.shape or ())[()]
        if action in space and np.allclose(action, value):
            return action
    except (TypeError, ValueError):
        pass
    raise UsageError(f"--key {key}={value}: that is not an action of {space}")


class _Recorder(gym.Wrapper):
    """``play``'s own callback would not do: it misses each first observation, and ``play`` reuses one seed."""

    def __init__(self, env: gym.Env, n_episodes: int, seed: int) -> None:
        super().__init__(env)
        self.n_episodes, self.first_seed = n_episodes, seed
        self.episodes: list[Episode] = []
        self._first_observation: Any = None
        self._steps: list[tuple[Any, float, Any]] = []

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=self.first_seed + len(self.episodes))
        self._first_observation = deepcopy(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        import pygame

        if action is None:
            return self._steps[-1][2] if self._steps else self._first_observation, 0.0, False, False, {}
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps.append((action, float(reward), deepcopy(observation)))
        if terminated or truncated:
            self.end_episode(terminated)
            if len(self.episodes) == self.n_episodes:
                pygame.event.post(pygame.event.Event(pygame.QUIT))
        return observation, reward, terminated, truncated, info

    def end_episode(self, terminated: bool) -> None:
        if not self._steps:
            return
        actions, rewards, seen = zip(*self._steps, strict=True)
        observations = map_arrays(lambda *rows: np.array(rows), self._first_observation, *seen)
        self.episodes.append(Episode(observations, np.array(actions), np.array(rewards), terminated))
        self._steps = []
        print(f"Episode {len(self.episodes)} of {self.n_episodes}: {len(actions)} steps, return {sum(rewards):g}")
