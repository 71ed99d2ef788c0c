import os
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest

from sb3_sail import Demonstrations
from sb3_sail.experiments import tasks
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.evaluation import format_mean
from sb3_sail.experiments.media import video
from sb3_sail.experiments.run_folder import RunFolder
from sb3_sail.experiments.tasks import Task


@pytest.fixture
def headless(monkeypatch):
    # A copy, since filming names its backend in the environment.
    kept = {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "WAYLAND_DISPLAY")}
    monkeypatch.setattr(os, "environ", kept)
    monkeypatch.setattr(video, "has_display", lambda: False)


def cloned_run(command, quick, env_id, flags=""):
    env = gym.make(env_id)
    env.action_space.seed(0)
    Demonstrations.record(lambda _: env.action_space.sample(), env, 1, seed=0).save("random.npz")
    command(f"train --env {env_id} --demos random.npz --steps 0 {quick} {flags} --out run")


def test_an_endless_environment_is_cut_off_with_a_warning(command, train_line, monkeypatch):
    monkeypatch.setattr(tasks, "FALLBACK_TIME_LIMIT", 30)
    assert "warning: EndlessLine-v0 has no time limit" in command(f"{train_line} --env EndlessLine-v0 --out run").err
    assert RunFolder("run").evaluations()[-1]["lengths"] == [30, 30]


def test_evaluate_repeats_the_runs_own_figures(command, line_run):
    cloned, *_, final = RunFolder(line_run).evaluations()
    figures = command(f"evaluate {line_run} --episodes 2 --json").json
    assert figures["returns"] == final["returns"]
    assert (figures["mean_return"], figures["std_return"]) == (np.mean(final["returns"]), np.std(final["returns"]))
    assert command(f"evaluate {line_run} --episodes 2 --json --checkpoint 0").json["returns"] == cloned["returns"]
    assert f"Return: {format_mean(final['returns'])}, from" in command(f"evaluate {line_run} --episodes 2").out


def test_json_has_null_for_what_is_not_a_number(command, line_run):
    figures = command(f"evaluate {line_run} --episodes 1 --env-arg pay=.nan --json").json
    assert (figures["returns"], figures["mean_return"], figures["mean_length"]) == ([None], None, 10)


def test_seed_sampling_and_environment_arguments_each_count(command, line_run):
    def returns(flags=""):
        return command(f"evaluate {line_run} --episodes 2 --json {flags}").json["returns"]

    plain = returns()
    assert returns("--seed 5") != plain
    assert returns("--stochastic") == returns("--stochastic") != plain
    assert returns("--env-arg pay=2") == pytest.approx(2 * np.array(plain))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--checkpoint 5", "[0, 32, 64, 96, 128]"),
        ("--video line.mp4", "no render mode"),
        ("--video line.txt", ".mp4"),
        ("--video line.mp4 --render", "together"),
        ("--env-arg as_dict=true", "do not fit"),
    ],
)
def test_mistakes(refused, line_run, flags, cause):
    assert cause in refused(f"evaluate {line_run} {flags}")


def test_video_shows_the_first_episode_and_changes_no_figure(command, refused, quick):
    cloned_run(command, quick, "CartPole-v1")
    figures = command("evaluate run --episodes 2 --json --video 'films/cart pole.mp4'").json
    assert figures["returns"] == RunFolder("run").evaluations()[0]["returns"]
    with imageio.get_reader("films/cart pole.mp4") as film:
        frames = list(film.iter_data())
    assert len(frames) == figures["lengths"][0]
    assert not np.array_equal(frames[0], frames[-1])
    assert "--overwrite" in refused("evaluate run --video 'films/cart pole.mp4'")
    assert os.listdir("films") == ["cart pole.mp4"]


def test_render_opens_a_window_or_says_why_not(command, refused, quick, headless):
    cloned_run(command, quick, "CartPole-v1", "--env-arg max_episode_steps=3")
    assert "Length: 3.0" in command("evaluate run --episodes 2 --render").out
    del os.environ["SDL_VIDEODRIVER"]
    assert "needs a display" in refused("evaluate run --render")


def test_mujoco_films_without_a_display(command, quick, headless):
    try:
        video._headless_backend(os.environ.get("MUJOCO_GL"))
    except UsageError as error:
        pytest.skip(str(error))
    cloned_run(command, quick, "Hopper-v5", "--env-arg max_episode_steps=6")
    command("evaluate run --episodes 1 --video hopper.mp4")
    with imageio.get_reader("hopper.mp4") as film:
        assert film.get_meta_data()["fps"] == pytest.approx(125 / 3, abs=0.01)
        assert film.count_frames() == 2
        assert film.get_data(0).std() > 20

    task, frames = Task("Hopper-v5"), []
    with closing(task.make_vec_env(1, 0, render_mode="rgb_array")) as env:
        env.reset()
        env.env_method("render")
        (hopper,) = env.get_attr("unwrapped")
        hopper.set_state(hopper.init_qpos + np.eye(6)[0] * 20, hopper.init_qvel)
        video.Camera(task, frames.append)(0, env, None)
    red, _, blue = np.moveaxis(frames[0].astype(int), -1, 0)
    assert (red > blue + 30).sum() > 500  # The camera has followed its brown body for 20 metres.


def test_mujoco_without_a_backend_names_the_packages(command, refused, quick, headless):
    cloned_run(command, quick, "Hopper-v5", "--env-arg max_episode_steps=2")
    os.environ["MUJOCO_GL"] = "crayons"
    assert "apt-get install" in refused("evaluate run --video hopper.mp4")
    assert not Path("hopper.mp4").exists()


def test_a_film_beside_the_clone_has_two_halves(command, quick):
    cloned_run(command, quick, "CartPole-v1")
    command("evaluate run --episodes 1 --video pair.gif --beside-clone")
    frames = imageio.mimread("pair.gif", memtest=False)
    assert len(frames) > 3 and frames[-1].shape[:2] == (400, 1200)
    np.testing.assert_array_equal(*np.hsplit(frames[-1], 2))  # This run is its own clone.
