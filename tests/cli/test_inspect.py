from dataclasses import replace
from pathlib import Path

import h5py
import imageio.v2 as imageio
import numpy as np
import pytest
from matplotlib.figure import Figure

from sb3_sail import SAIL, Demonstrations
from sb3_sail.experiments.run_folder import RunFolder


@pytest.fixture
def pendulum(command):
    observations = np.array([[1, 0, step] for step in range(5)], dtype=np.float32)
    actions = np.array([[0.0], [1], [5], [-1], [0]])
    ends = {"terminals": [0, 1, 0, 0, 0], "timeouts": [0, 0, 0, 0, 1]}
    Demonstrations.from_arrays(observations, actions, rewards=[1, 2, 3, 4, 5], **ends).save("pendulum.npz")
    return "pendulum.npz"


@pytest.fixture
def panels(monkeypatch):
    """The axes of the figures that were saved, by title."""
    found, save = {}, Figure.savefig

    def watched(figure, *arguments, **keywords):
        found.update({axes.get_title(): axes for axes in figure.axes})
        save(figure, *arguments, **keywords)

    monkeypatch.setattr(Figure, "savefig", watched)
    return found


def test_it_describes_episodes_spaces_and_oddities(command, pendulum):
    found = command(f"inspect {pendulum} --json").json
    assert (found["episodes"], found["terminated"], found["lengths"], found["returns"]) == (2, 1, [2, 3], [3, 12])
    assert found["spaces"]["observations"] == {"shape": [3], "dtype": "float32", "min": 0, "max": 4}
    assert "observations never change in columns [0, 1]" in found["warnings"]
    assert found["fits"] is None
    assert "mean 7.50 +/- 4.50, from 3 to 12" in command(f"inspect {pendulum}").out
    assert command(f"inspect {pendulum} {pendulum} --episodes 3 --json").json["lengths"] == [2, 3, 2]


def test_inspect_and_a_run_count_the_episodes_that_the_time_limit_makes(command):
    np.savez("flat.npz", observations=np.zeros((25, 3)), actions=np.zeros((25, 1)))
    task = "--env Pendulum-v1 --env-arg max_episode_steps=10"
    assert command("inspect flat.npz --json").json["lengths"] == [25]
    assert command(f"inspect flat.npz {task} --json").json["lengths"] == [10, 10, 5]
    untrained = "--steps 0 --set pretrain_steps=0 --n-envs 1 --eval-episodes 1 --no-progress"
    assert "actions never change" in command(f"train --demos flat.npz {task} --episodes 2 {untrained} --out run").err
    assert command("inspect run --json").json["lengths"] == [10, 10]


def test_a_mask_and_observation_keys_choose_what_is_read(command):
    with h5py.File("a.hdf5", "w") as file:
        for number in range(2):
            arrays = {key: np.zeros((number + 2, 1)) for key in ("obs/a", "obs/b", "actions")}
            file.create_group(f"data/demo_{number}").update(arrays)
        file["mask/valid"] = [b"demo_1"]
    found = command("inspect a.hdf5 --mask valid --observation-key b --json").json
    assert (found["lengths"], list(found["spaces"])) == ([3], ["observations['b']", "actions"])


def test_it_says_whether_they_fit(command, refused, pendulum):
    found = command(f"inspect {pendulum} --env Pendulum-v1 --json").json
    assert found["fits"] == "Pendulum-v1"
    assert any("clipped" in note for note in found["warnings"])
    complaint = refused(f"inspect {pendulum} --env CartPole-v1")
    assert "(3,)" in complaint and "(4,)" in complaint


def test_a_tables_columns_can_be_named(command):
    Path("table.csv").write_text("1,on,push\n0.5,1.5,0\n0.25,2.5,1\n")
    spaces = command("inspect table.csv --column observations=1,on --column actions=push --json").json["spaces"]
    assert (spaces["observations"]["shape"], spaces["observations"]["max"], spaces["actions"]["max"]) == ([2], 2.5, 1)


@pytest.mark.parametrize(
    "observations",
    [np.arange(4), np.arange(4 * 64, dtype=np.uint8).reshape(4, 1, 8, 8), {"a": np.eye(4), "b": np.arange(4)}],
    ids=["discrete", "images", "dict"],
)
def test_it_draws_any_observations_without_actions_or_rewards(command, observations):
    Demonstrations.from_arrays(observations).save("states.npz")
    printed = command("inspect states.npz --plot states.png").out
    assert "not stored" in printed and "no actions" in printed
    assert imageio.imread("states.png").std() > 0


def test_a_plot_names_each_key_and_shows_every_episode(command, panels):
    steps = np.arange(24.0)
    Demonstrations.from_arrays({"$tip^$": steps, "goal": -steps}, timeouts=steps % 2 == 1).save("keys.npz")
    command("inspect keys.npz --plot keys.png")
    assert panels.keys() == {"observations['$tip^$']", "observations['goal']", "lengths"}
    x, y = panels["observations['goal']"].lines[0].get_data()
    assert x[np.isfinite(x)].tolist() == (steps / 2).tolist() and y[np.isfinite(x)].tolist() == (-steps).tolist()


def test_a_runs_plot_holds_both_kinds_of_state_and_the_models_ratio(command, line_run, line_demos, panels):
    assert "at 128 steps" in command(f"inspect {line_run} --plot run.png").out
    state_axes, input_axes, ratio_axes = panels.values()
    assert {label.get_text() for label in input_axes.get_yticklabels()} == {"observations[0]", "observations[1]"}
    assert [len(points.get_offsets()) for points in state_axes.collections] == [50, 30]

    statistics = RunFolder(line_run).checkpoint().load_normalization().statistics[""]
    scaled = (Demonstrations.load(line_demos)[1].observations[:-1] - statistics.mean) / np.sqrt(statistics.var + 1e-8)
    expected = SAIL.load(line_run / "model.zip").log_ratio(scaled.astype(np.float32))
    np.testing.assert_allclose(ratio_axes.lines[0].get_ydata()[11:21], expected, atol=1e-5)


def test_mistakes(refused, pendulum, line_run):
    assert ".png" in refused(f"inspect {pendulum} --plot picture")
    assert "--overwrite" in refused(f"inspect {pendulum} --plot {pendulum}")
    assert "--env cannot be used with a run" in refused(f"inspect {line_run} --env CartPole-v1")
    assert "missing.npz" in refused("inspect missing.npz")


@pytest.fixture
def late_log(command):
    """Swings of Pendulum, with each action stored beside the observation that it led to."""
    (episode,) = Demonstrations.record(lambda seen: 2 * np.sin(3 * seen[:1] + seen[2]), "Pendulum-v1", 1, seed=0)
    np.savez("late.npz", observations=episode.observations[1:], actions=episode.actions)
    return "late.npz --env Pendulum-v1"


def test_a_recording_that_does_not_fit_is_refused_with_the_flag_that_mends_it(command, refused, late_log):
    assert "--shift" in refused(f"inspect {late_log}")
    assert command(f"inspect {late_log} --shift 1 --json").json["fits"] == "Pendulum-v1"


def test_train_refuses_it_too_and_leaves_the_folder_free(command, refused, late_log):
    line = f"train --demos {late_log} --steps 2048 --set pretrain_steps=20 --eval-episodes 1 --no-progress --out run"
    assert "shift=1" in refused(line)
    command(f"{line} --shift 1")
    assert RunFolder("run").settings.demonstrations.shift == 1


def test_inspect_and_train_say_how_episodes_without_a_flag_ended(command):
    episodes = Demonstrations.record(lambda seen: 2 * int(seen[1] >= 0), "MountainCar-v0", 2, seed=0)
    Demonstrations([replace(episode, terminated=False) for episode in episodes]).save("log.npz")
    source, conclusion = "log.npz --env MountainCar-v0", "so they count as terminated"
    assert conclusion in command(f"inspect {source}").out
    quick = "--steps 4096 --set pretrain_steps=300 --eval-episodes 1 --no-progress"
    assert conclusion in command(f"train --demos {source} {quick} --out run").out
    assert conclusion in command("inspect run").out
    assert command("inspect log.npz --endings terminated --json").json["terminated"] == 2


def test_it_lists_the_boundaries_that_were_inferred(command):
    np.savez("flat.npz", observations=np.zeros((25, 3)), actions=np.zeros((25, 1)))
    assert "time limit" in command("inspect flat.npz --env Pendulum-v1 --env-arg max_episode_steps=10").out
