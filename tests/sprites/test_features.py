"""SpriteFeatures, on a drawn game: balls, a paddle on the bottom row and a score in the corner."""

from itertools import product

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_sail.sprites import SpriteFeatures

SIZE = 41  # Every second pixel is then a point of the fine grid.
SPACE = spaces.Box(0, 255, (4, SIZE, SIZE), np.uint8)
N_MAPPED = 2 * 4 * 36


def scene(ball, paddle, score=1, velocity=(2, 2)):
    frames = th.full((4, SIZE, SIZE), 0.25)
    frames[:, :2, :score] = 0.75
    frames[:, 38, paddle : paddle + 6] = 0.75
    for time in range(4):
        frames[time, ball[0] + time * velocity[0], ball[1] + time * velocity[1]] = 1.0
    return frames


@pytest.fixture(scope="module")
def fitted():
    rng = np.random.default_rng(0)
    stacks = th.stack([scene(rng.integers(4, 30, 2), rng.integers(30), rng.integers(8)) for _ in range(600)])
    for stack in stacks:  # The demonstrator's paddle moves.
        stack[:2, 38] = stack[:2, 38].roll(5, -1)
    stacks[:, :, 4:37] = stacks.maximum(stacks.roll(1, 0))[:, :, 4:37]  # With one ball, the tracker would take over.
    features = SpriteFeatures(SPACE)
    features.fit(stacks)
    return features, stacks


def tent(position, n_points):
    return np.array([np.interp(position, np.linspace(0, 1, n_points), peak, 0, 0) for peak in np.eye(n_points)])


def test_the_features_equal_sums_over_pixels_and_over_pairs_of_them():
    rng = np.random.default_rng(0)
    stack, maps, lit = np.zeros(SPACE.shape, np.float32), np.zeros((4, 6, 6)), []
    for time in range(4):
        lit.append([(*2 * rng.integers(21, size=2), rng.uniform(0.3, 1)) for _ in range(3)])
        for y, x, value in lit[time]:
            stack[time, y, x] += value
            maps[time] += value * np.outer(tent(y / 40, 6), tent(x / 40, 6))
    offsets = np.zeros((3, 11, 11))
    for total, time in zip(offsets, (0, 2, 3), strict=True):
        for (y, x, value), (new_y, new_x, new_value) in product(lit[time], lit[3]):
            spaced = [(1 + np.sign(d) * abs(d / 40) ** (2 / 3)) / 2 for d in (y - new_y, x - new_x)]
            total += value * new_value * np.outer(*(tent(position, 11) for position in spaced))
    expected = np.concatenate([maps.ravel(), maps.ravel(), np.sqrt(offsets.ravel() + 1e-3)])
    np.testing.assert_allclose(SpriteFeatures(SPACE)(th.tensor(stack)[None])[0], expected, atol=1e-4)


def test_offsets_stay_the_same_when_everything_moves_together():
    here = scene((10, 10), 0)
    first, second = SpriteFeatures(SPACE)(th.stack([here, here.roll((4, 8), (1, 2))]))
    th.testing.assert_close(first[N_MAPPED:], second[N_MAPPED:], atol=1e-4, rtol=0)
    assert (first - second)[:N_MAPPED].abs().max() > 0.1


@pytest.mark.parametrize("score", [5, 30], ids=["shown", "never shown"])
def test_the_score_is_not_seen(fitted, score):
    low, high = fitted[0](th.stack([scene((10, 10), 12), scene((10, 10), 12, score)]))
    th.testing.assert_close(low, high, atol=1e-3, rtol=0)


def test_a_paddle_that_stands_still_is_seen_but_hardly_by_the_roaming_map(fitted):
    features, _ = fitted
    start, paddle_moved, ball_moved = features(th.stack([scene((10, 10), 8), scene((10, 10), 24), scene((20, 20), 8)]))
    assert (start - paddle_moved)[N_MAPPED:].abs().max() > 1
    roaming, whole = (
        (start - paddle_moved)[part].norm() / (start - ball_moved)[part].norm()
        for part in (slice(features.n_roaming), slice(features.n_roaming, N_MAPPED))
    )
    assert roaming < whole / 3


def test_fitted_features_are_centred_and_of_unit_size(fitted):
    features, stacks = fitted
    values = features(stacks)
    assert values.mean(0).abs().median() < 1e-4  # Clipping shifts the rarest ones.
    assert values[:, :N_MAPPED].square().mean() == pytest.approx(1, abs=0.1)


def test_the_blank_frames_that_pad_a_first_stack_do_not_change_the_fit(fitted):
    clean, stacks = fitted
    padded = stacks[:6].clone()
    padded[:, :2] = 0
    features = SpriteFeatures(SPACE)
    features.fit(th.cat([padded, stacks]))
    th.testing.assert_close(features.state_dict(), clean.state_dict())


def test_demonstrations_in_which_nothing_moves_give_finite_features():
    features = SpriteFeatures(SPACE)
    features.fit(th.zeros(1, *SPACE.shape))
    assert features(scene((10, 10), 3)[None]).isfinite().all()


@pytest.mark.parametrize("space", [spaces.Box(0, 255, (1, 42, 42), np.uint8), spaces.Box(-1, 1, (8,))])
def test_anything_but_a_stack_of_frames_is_refused(space):
    with pytest.raises(ValueError, match="stacked as channels"):
        SpriteFeatures(space)
