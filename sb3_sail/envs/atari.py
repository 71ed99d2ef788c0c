"""The Atari pipeline: the same for recording, training and evaluation."""

from typing import Any, SupportsFloat, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_sail.common.nested import take
from sb3_sail.envs.vector import VecFromGymnasium

FRAME_SKIP = 4
FRAME_SIDE = 84
CONSOLE_FRAMES_PER_SECOND = 60
RANDOM_START_STEPS = 6
# The arguments of a game that ale-py's vector environment takes too.
VECTOR_ARGUMENTS = {"game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}


def is_atari(env_id: str) -> bool:
    """
    Whether a registered environment is an Atari game.

    :param env_id: A Gymnasium id.
    """
    return str(gym.spec(env_id).entry_point).startswith("ale_py")


def make_atari(env_id: str, **env_kwargs: Any) -> gym.Env:
    """
    Make a game inside the pipeline of ``wrap_atari``.

    :param env_id: Such as ``PongNoFrameskip-v4`` or ``ALE/Pong-v5``. The id decides whether actions are sticky.
    :param env_kwargs: Passed to ``gymnasium.make``.
    """
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env_kwargs.setdefault("frameskip", 1)
    return wrap_atari(gym.make(env_id, **env_kwargs))


def make_atari_vec(env_id: str, n_envs: int, frame_stack: int = 4, n_threads: int = 0, **env_kwargs: Any) -> VecEnv:
    """
    Make games to train on, in ale-py's threaded emulator. They show stacks of the frames of ``make_atari``.

    :param n_threads: By default, one a core.
    :param env_kwargs: Any of ``VECTOR_ARGUMENTS``.
    """
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    of_id = {name: value for name, value in gym.spec(env_id).kwargs.items() if name in VECTOR_ARGUMENTS}
    settings: dict[str, Any] = of_id | env_kwargs | {"stack_num": 1, "frameskip": FRAME_SKIP, "reward_clipping": False}
    with ale_py.AtariEnv(settings["game"]) as game:
        height, width = game.ale.getScreenDims()
    settings |= {"grayscale": False, "img_height": height, "img_width": width}
    games = ale_py.AtariVectorEnv(num_envs=n_envs, num_threads=n_threads, autoreset_mode="SameStep", **settings)
    return LivesAsEpisodes(VecFrameStack(VecFromGymnasium(_WarpFrames(games)), frame_stack, "first"))


def wrap_atari(env: gym.Env) -> gym.Env:
    """
    Make a game show single 84 x 84 grey frames, four console frames apart. Stack them with ``VecFrameStack``.

    An episode is a whole game, and rewards are the game's own score.

    :param env: A game made with ``frameskip=1``.
    """
    made_with = env.spec.kwargs if env.spec else {}
    for name, value in {"frameskip": 1, "obs_type": "rgb"}.items():
        if made_with.get(name, value) != value:
            raise ValueError(f"the Atari pipeline skips and shrinks frames itself, so it needs {name}={value!r}")
    env = AtariWrapper(
        env, frame_skip=FRAME_SKIP, screen_size=FRAME_SIDE, terminal_on_life_loss=False, clip_reward=False
    )
    env = StallGuard(RandomStart(env))
    env.metadata = {**env.metadata, "render_fps": CONSOLE_FRAMES_PER_SECOND // FRAME_SKIP}
    return env


class _WarpFrames(VectorWrapper):
    """
    Grey and shrink whole colour screens, as SB3's ``WarpFrame`` does.

    The emulator could do it, but it greys before it takes the maximum of two screens, which gives other pixels.
    """

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.single_observation_space = gym.spaces.Box(0, 255, (1, FRAME_SIDE, FRAME_SIDE), np.uint8)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        screens, info = self.env.reset(**kwargs)
        return self._warp(screens), info

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        screens, rewards, terminated, truncated, info = self.env.step(actions)
        if "final_obs" in info:
            info["final_obs"] = self._warp(info["final_obs"])
        return self._warp(screens), rewards, terminated, truncated, info

    @staticmethod
    def _warp(screens: np.ndarray) -> np.ndarray:
        import cv2

        greys = (cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY) for (screen,) in screens)
        return np.array([[cv2.resize(grey, (FRAME_SIDE, FRAME_SIDE), interpolation=cv2.INTER_AREA)] for grey in greys])


class LivesAsEpisodes(VecEnvWrapper):
    """
    Make each lost life a terminal state, while the game goes on. So a policy learns to live, and is judged on that.

    A game that has no lives may have ended in a win, so its end counts as a time limit.
    """

    def reset(self) -> VecEnvObs:
        self._lives, self._has_lives = np.zeros(self.num_envs, dtype=int), False
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        before, self._lives = self._lives, np.where(dones, 0, [info.get("lives", 0) for info in infos])
        self._has_lives |= bool(self._lives.max() > 1)  # Some games without lives report 0, and others 1.
        for index, info in enumerate(infos):
            if dones[index]:
                info["TimeLimit.truncated"] |= not (self._has_lives and before[index])
            elif self._lives[index] < before[index]:
                dones[index], info["terminal_observation"] = True, take(observations, index)
        return observations, rewards, dones, infos


class RandomStart(gym.Wrapper[np.ndarray, int, np.ndarray, int]):
    """
    Begin each game with a few random actions.

    SB3's random waits are not enough: Breakout stands still until the serve, so a deterministic policy would play
    the same three games over and over.
    """

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        for action in self.np_random.integers(cast(Any, self.action_space).n, size=RANDOM_START_STEPS):
            observation, _, terminated, truncated, info = self.env.step(int(action))
            if terminated or truncated:
                return self.env.reset()
        return observation, info


class StallGuard(gym.Wrapper[np.ndarray, int, np.ndarray, int]):
    """
    Keep a game moving under a policy that would wait for ever.

    Some games wait for FIRE after a lost life, and in some a ball can circle without scoring.

    :param env: An Atari game, after frame skipping.
    :param serve_after: From a lost life until the next reward, every this many steps FIRE replaces the action.
    :param cut_off_after: The episode is truncated after this many steps with no reward and no lost life.
        The default is five minutes of play.
    """

    def __init__(self, env: gym.Env, serve_after: int = 100, cut_off_after: int = 4500) -> None:
        super().__init__(env)
        self.serve_after = serve_after
        self.cut_off_after = cut_off_after
        self._game = cast(Any, env.unwrapped)
        meanings = self._game.get_action_meanings()
        self._fire = meanings.index("FIRE") if "FIRE" in meanings else None
        self._lives = 0
        self._idle_steps = 0
        self._may_need_serve = False

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        result = self.env.reset(**kwargs)
        self._lives, self._idle_steps, self._may_need_serve = self._game.ale.lives(), 0, False
        return result

    def step(self, action: int) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        self._idle_steps += 1
        if self._fire is not None and self._may_need_serve and self._idle_steps % self.serve_after == 0:
            action = self._fire
        observation, reward, terminated, truncated, info = self.env.step(action)
        lives = self._game.ale.lives()
        if reward != 0 or lives < self._lives:
            self._idle_steps, self._may_need_serve = 0, lives < self._lives
        self._lives = lives
        return observation, reward, terminated, truncated or self._idle_steps >= self.cut_off_after, info
