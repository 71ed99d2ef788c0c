"""Files that earlier releases wrote. The arrays are what that release computed on the demonstrated states."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_sail import SAIL
from tests.ball_game import Catch
from tests.toys import Noise, learns, random_demonstrations

RELEASED = Path(__file__).parent / "released"


def test_a_model_of_format_1_acts_as_it_did_and_goes_on_learning(tmp_path):
    shown = RELEASED / "demonstrations-format-1.npz"
    model = SAIL.load(RELEASED / "sail-format-1.zip", gym.make("Pendulum-v1"), demonstrations=shown)
    assert model.surrogate == "clipped"  # As it was trained.
    observations = model.demonstrations[0].observations
    before = model.predict(observations, deterministic=True)[0]
    np.testing.assert_allclose(before, np.load(RELEASED / "sail-format-1-actions.npy"), atol=1e-5)

    model.learn(128, reset_num_timesteps=False).save(tmp_path / "resumed")
    resumed = SAIL.load(tmp_path / "resumed")
    assert (resumed.format_version, resumed.num_timesteps) == (6, 256)
    assert 0 < np.abs(resumed.predict(observations, deterministic=True)[0] - before).max() < 0.2


def model_of_frames(name, env=None, folder=RELEASED):
    """Load it, and check that it computes what it did."""
    env = env or Noise(spaces.Box(0, 255, (2, 36, 36), np.uint8), spaces.Discrete(3))
    model = SAIL.load(folder / f"{name}.zip", env, "cpu", demonstrations=random_demonstrations(env))
    frames = model.demonstrations[0].observations.copy()
    logits = model.policy.get_distribution(th.tensor(frames)).distribution.logits.detach()
    with np.load(RELEASED / f"{name}-outputs.npz") as then:
        np.testing.assert_allclose(logits, then["logits"], atol=1e-5)
        np.testing.assert_allclose(model.log_ratio(frames), then["log_ratio"], atol=1e-4)
    return model


@pytest.mark.parametrize("name", ["sail-format-2", "sail-format-3"])
def test_a_model_of_frames_computes_what_it_did_and_goes_on_learning(name):
    model = model_of_frames(name)
    assert (model.ratio_input, model.freeze_convolutions, model.random_steps) == ("features", False, 0)
    assert learns(model)


@pytest.mark.filterwarnings("error::UserWarning")  # SB3 only warns of missing weights.
def test_a_model_of_sprites_from_before_the_tracker_keeps_its_features_and_units():
    model = model_of_frames("sail-format-4")
    assert learns(model)
    assert model.policy.activation_fn is th.nn.Tanh
    assert not model.policy.features_extractor.tracker.has_ball


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_model_of_a_ball_game_keeps_its_roaming_map_also_when_saved_again(tmp_path):
    model = model_of_frames("sail-format-5", Catch())
    assert model.policy.features_extractor.tracker.has_ball
    assert model.ratio_settings["ceiling"] == 0.8
    model.save(tmp_path / "sail-format-5.zip")
    assert learns(model_of_frames("sail-format-5", Catch(), tmp_path))
