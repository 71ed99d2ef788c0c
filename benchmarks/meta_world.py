"""Meta-World's tasks as ``mw/NAME``, with a new, visible goal in each episode. Success ends it, and alone is paid."""

from functools import partial
from typing import Any

import gymnasium as gym
from metaworld.env_dict import ALL_V3_ENVIRONMENTS


class EndAtSuccess(gym.Wrapper):
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.env.seed(seed)  # Its `reset` ignores one.
        return self.env.reset()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, *_, info = self.env.step(action)
        success = bool(info["success"])
        return observation, float(success), success, False, {"is_success": success}


def make(name: str, **_: Any) -> gym.Env:
    env = ALL_V3_ENVIRONMENTS[name]()
    env._partially_observable = env._freeze_rand_vec = False
    env._set_task_called = env.seeded_rand_vec = True
    del env.sawyer_observation_space  # Cached while the goal was hidden.
    env.observation_space = env.sawyer_observation_space
    return EndAtSuccess(env)


for name in ALL_V3_ENVIRONMENTS:
    gym.register(f"mw/{name}", partial(make, name), max_episode_steps=200, disable_env_checker=True)
