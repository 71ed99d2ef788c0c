from types import SimpleNamespace

import numpy as np
import pytest

from sb3_sail.experiments.media.plots import input_reliance


def test_reliance_is_the_effect_of_shuffling_one_input():
    rng = np.random.default_rng(0)
    states = {"goal": rng.random((4000, 2)), "side": rng.integers(2, size=4000)}
    before = states["goal"].copy()
    model = SimpleNamespace(log_ratio=lambda batch: 6 * batch["goal"][:, 1] + batch["side"])
    # Two uniform draws lie 1/3 apart on average, and two coins 1/2.
    assert input_reliance(model, states) == pytest.approx({"goal[0]": 0, "goal[1]": 2, "side[0]": 0.5}, rel=0.05)
    np.testing.assert_array_equal(states["goal"], before)
