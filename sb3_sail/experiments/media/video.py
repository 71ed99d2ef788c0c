"""Filming an episode, with or without a display."""

import math
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_sail.experiments.errors import UsageError, require
from sb3_sail.experiments.evaluation import Watcher
from sb3_sail.experiments.files import atomically
from sb3_sail.experiments.tasks import Task

# Faster simulations are filmed every few steps, and still play in real time.
MAX_FRAMES_PER_SECOND = 50
_GL_PROBE = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), mujoco.mjtFontScale.mjFONTSCALE_100)
"""


def has_display() -> bool:
    """Whether a window can open."""
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def check_window(task: Task, render_mode: str, purpose: str) -> None:
    """Refuse to open a window that nobody could see."""
    with task.make_env() as env:
        _check_renders(env, task, render_mode)
        # Naming an SDL driver is how pygame's users ask for a window elsewhere, or for none.
        if not has_display() and (_is_mujoco(env) or "SDL_VIDEODRIVER" not in os.environ):
            raise UsageError(f"{purpose} needs a display, and there is none")


class Camera:
    """A watcher that hands on frames of an evaluation's first episode."""

    def __init__(self, task: Task, take_frame: Callable[[np.ndarray], Any]) -> None:
        with task.make_env() as env:
            _check_renders(env, task, "rgb_array")
            steps_per_second = env.metadata.get("render_fps") or 30
            self._is_headless_mujoco = _is_mujoco(env) and not has_display()
            self._follows_body = _is_mujoco(env) and not any("camera" in name for name in task.env_kwargs)
        if self._is_headless_mujoco:
            os.environ["MUJOCO_GL"] = _headless_backend(os.environ.get("MUJOCO_GL"))
        self._stride = math.ceil(steps_per_second / MAX_FRAMES_PER_SECOND)
        self._take_frame, self._step = take_frame, 0
        self.frames_per_second = steps_per_second / self._stride

    def __call__(self, episode: int, env: VecEnv, observation: Any) -> None:
        if episode != 0:
            return
        if self._step == 0 and self._is_headless_mujoco:
            _simplify_scene(env.get_attr("unwrapped")[0].model)
        if self._step == 0 and self._follows_body:
            _use_tracking_camera(env.get_attr("unwrapped")[0])
        if self._step % self._stride == 0:
            self._take_frame(env.env_method("render")[0])
        self._step += 1


@contextmanager
def filming(task: Task, path: Path, play_beside: Callable[[Watcher], Any] | None = None) -> Iterator[Watcher]:
    """Give a watcher that films an evaluation's first episode.

    :param play_beside: Plays an episode for the left half of the film. The one that ends first stays on its last frame.
    """
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise UsageError(f"videos are written as MP4 or GIF, so {path} must end in .mp4 or .gif")
    is_gif = path.suffix.lower() == ".gif"
    if not is_gif:
        require("imageio_ffmpeg", "imageio[ffmpeg]", "A video")
    imageio = require("imageio.v2", "imageio[ffmpeg]", "A video")
    left: deque[np.ndarray] = deque()
    right: deque[np.ndarray] = deque(maxlen=1)

    def write(frame: np.ndarray) -> None:
        right.append(frame)
        writer.append_data(np.hstack([left.popleft() if len(left) > 1 else left[0], frame]) if left else frame)

    camera = Camera(task, write)
    if play_beside is not None:
        play_beside(Camera(task, left.append))
    rate = camera.frames_per_second
    settings = {"duration": 1000 / rate, "loop": 0} if is_gif else {"fps": rate, "macro_block_size": 2}
    with atomically(path) as partial, imageio.get_writer(partial, **settings) as writer:
        yield camera
        while len(left) > 1:
            write(right[0])


def _check_renders(env: gym.Env, task: Task, render_mode: str) -> None:
    if render_mode not in env.metadata.get("render_modes", ()):
        raise UsageError(f"{task.env_id} cannot be shown: it has no render mode {render_mode!r}")


def _is_mujoco(env: gym.Env) -> bool:
    return hasattr(env.unwrapped, "mujoco_renderer")


def _simplify_scene(model: Any) -> None:
    """Without a graphics card, shadows, reflections and multisampling take most of a frame's time."""
    model.light_castshadow[:] = 0
    model.mat_reflectance[:] = 0
    model.vis.quality.offsamples = 0


def _use_tracking_camera(env: Any) -> None:
    """Some versions of Gymnasium pass over a model's own camera, and a walker then leaves the picture."""
    with suppress(KeyError):
        env.mujoco_renderer.camera_id = env.model.camera("track").id


@cache
def _headless_backend(chosen: str | None) -> str:
    # Tried in another process, since PyOpenGL binds to the first backend imported, whether or not it works.
    for backend in [chosen] if chosen else ["egl", "osmesa"]:
        environment = os.environ | {"MUJOCO_GL": backend}
        if subprocess.run([sys.executable, "-c", _GL_PROBE], env=environment, capture_output=True).returncode == 0:
            return backend
    raise UsageError(
        f"MuJoCo cannot render without a display through {f'MUJOCO_GL={chosen}' if chosen else 'EGL or OSMesa'}; "
        "on Debian or Ubuntu: apt-get install libegl1 libgl1-mesa-dri"
    )
