"""Filming an episode, with or without a display."""

import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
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


@contextmanager
def filming(task: Task, path: Path) -> Iterator[Watcher]:
    """Give a watcher that films an evaluation's first episode."""
    if path.suffix.lower() != ".mp4":
        raise UsageError(f"videos are written as MP4, so {path} must end in .mp4")
    require("imageio_ffmpeg", "imageio[ffmpeg]", "A video")
    imageio = require("imageio.v2", "imageio[ffmpeg]", "A video")
    with task.make_env() as env:
        _check_renders(env, task, "rgb_array")
        steps_per_second = env.metadata.get("render_fps") or 30
        headless_mujoco = _is_mujoco(env) and not has_display()
    if headless_mujoco:
        os.environ["MUJOCO_GL"] = _headless_backend(os.environ.get("MUJOCO_GL"))
    stride = math.ceil(steps_per_second / MAX_FRAMES_PER_SECOND)
    step = 0

    with (
        atomically(path) as partial,
        imageio.get_writer(partial, fps=steps_per_second / stride, macro_block_size=2) as writer,
    ):

        def film(episode: int, env: VecEnv, observation: Any) -> None:
            nonlocal step
            if episode != 0:
                return
            if step == 0 and headless_mujoco:
                _simplify_scene(env.get_attr("unwrapped")[0].model)
            if step % stride == 0:
                writer.append_data(env.env_method("render")[0])
            step += 1

        yield film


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
