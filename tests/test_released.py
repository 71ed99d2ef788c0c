"""Files that earlier releases wrote. The actions are what that release predicted on the demonstrated states."""

from pathlib import Path

import gymnasium as gym
import numpy as np

from sb3_sail import SAIL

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
    assert (resumed.format_version, resumed.num_timesteps) == (2, 256)
    assert 0 < np.abs(resumed.predict(observations, deterministic=True)[0] - before).max() < 0.2
