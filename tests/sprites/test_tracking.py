"""The ball tracker, on a drawn game: a ball, a paddle near the bottom, a row of bricks and a score."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_sail.sprites import SpriteFeatures
from sb3_sail.sprites.tracking import DEPTH_GRID, GRID_SCALE, MAP_GRID

SIZE = 84
CENTRE = (SIZE - 1) / 2
PADDLE_ROW = 76


def scene(ball=(40, 30), velocity=(3, 2), paddle=40, paddle_speed=0, scores=(3, 3, 3, 3), bricks=(80, 80, 80, 80)):
    """Positions are those in the last frame. The paddle's is its middle pixel."""
    frames = th.zeros(4, SIZE, SIZE)
    for frame, age, score, n_bricks in zip(frames, (3, 2, 1, 0), scores, bricks, strict=True):
        frame[1:4, :score] = 0.6
        frame[10:12, :n_bricks] = 0.5
        middle = paddle - age * paddle_speed
        frame[PADDLE_ROW, middle - 4 : middle + 5] = 0.4
        if ball is not None:
            frame[ball[0] - age * velocity[0], ball[1] - age * velocity[1]] = 0.9
    return frames


def games(n=400):
    rng = np.random.default_rng(0)
    stacks = []
    for _ in range(n):
        score, scored_at = rng.integers(20), rng.integers(1, 6)
        scores = [score + (time >= scored_at) for time in range(4)]
        velocity, paddle_speed = rng.choice([-3, -2, 2, 3], 2), rng.choice([-2, 2])
        stacks.append(scene(rng.integers(24, 64, 2), velocity, rng.integers(10, 74), paddle_speed, scores))
    return th.stack(stacks)


def fitted_to(stacks):
    features = SpriteFeatures(spaces.Box(0, 255, stacks.shape[1:], np.uint8))
    features.fit(stacks)
    return features


@pytest.fixture(scope="module")
def fitted():
    return fitted_to(games())


def centres(features, stack):
    """The ball's and the paddle's, in each of the last three frames."""
    return (features.tracker.locate(stack[None], features.background)[2][0, :, :2] + CENTRE).transpose(0, 1).numpy()


def described(features, stacks):
    return features.tracker.describe(features.tracker.locate(stacks, features.background))


def approach(features, stack):
    """Whether the ball is coming, in how many steps, and by how many pixels it would miss, read back from features."""
    is_coming, urgency, _, wide_miss = described(features, stack[None])[0, -12:-4:2].double().numpy()
    return is_coming, -4 * np.log(max(urgency, 1e-9) / 2), 12 * np.arctanh(wide_miss / 1.5)


def test_the_ball_and_the_paddle_are_found_where_they_were_drawn(fitted):
    ball, paddle = centres(fitted, scene((40, 30), (3, -2), paddle=50, paddle_speed=4))
    np.testing.assert_allclose(ball, [(34, 34), (37, 32), (40, 30)], atol=1e-3)
    np.testing.assert_allclose(paddle, [(PADDLE_ROW, 42), (PADDLE_ROW, 46), (PADDLE_ROW, 50)], atol=1e-3)


@pytest.mark.parametrize(
    "distraction",
    [{"scores": (3, 3, 9, 40)}, {"bricks": (80, 80, 74, 74)}, {"bricks": (20, 20, 20, 20)}],
    ids=["a rising score", "a breaking brick", "bricks long gone"],
)
def test_scenery_does_not_move_the_ball(fitted, distraction):
    np.testing.assert_allclose(centres(fitted, scene(**distraction)), centres(fitted, scene()), atol=1e-3)


@pytest.mark.parametrize("upright", [False, True], ids=["as Breakout", "as Pong"])
@pytest.mark.parametrize(("ball", "velocity", "paddle"), [((52, 30), (3, 2), 40), ((66, 60), (2, -3), 52)])
def test_the_forecast_miss_is_what_stepping_the_ball_gives(upright, ball, velocity, paddle):
    (row, column), n_steps = ball, 0
    while row < PADDLE_ROW:
        row, column, n_steps = row + velocity[0], column + velocity[1], n_steps + 1
    stacks = th.cat([scene(ball, velocity, paddle)[None], games()])
    stacks[..., :4, :] = 0  # A score is only looked for in rows.
    stacks = stacks.transpose(2, 3) if upright else stacks
    np.testing.assert_allclose(approach(fitted_to(stacks[1:]), stacks[0]), (1, n_steps, column - paddle), atol=1e-2)


@pytest.mark.parametrize("stack", [scene(velocity=(-3, 2)), scene(velocity=(0, 2)), scene(ball=None)])
def test_a_ball_that_leaves_or_is_absent_has_no_miss(fitted, stack):
    is_coming, _, miss = approach(fitted, stack)
    assert (is_coming, miss) == (0, 0)


def test_coordinates_follow_the_flight_and_a_map_and_zeros_follow_them(fitted):
    stack = scene((58, 25))[None]
    features, tracked = fitted(stack)[0], described(fitted, stack)[0]
    ball_map, rest = features[fitted.n_roaming :].tensor_split([MAP_GRID**2])
    points = np.linspace(-0.5, SIZE - 0.5, MAP_GRID)
    shares = ball_map.view(MAP_GRID, MAP_GRID).numpy() / GRID_SCALE
    np.testing.assert_allclose([shares.sum(1) @ points, shares.sum(0) @ points], (58, 25), atol=1e-3)
    assert th.equal(rest[: len(tracked)], tracked)
    assert len(features) == fitted.features_dim
    assert not rest[len(tracked) :].any()


def seen_by_ratio(features, stack):
    return features(stack[None])[0, : features.n_roaming]


@pytest.mark.parametrize("upright", [False, True], ids=["as Breakout", "as Pong"])
def test_the_flight_has_the_balls_distance_from_the_lane_and_its_speed(upright):
    stacks = th.cat([scene((40, 30), (-3, -2))[None], games()])
    stacks[..., :4, :] = 0
    stacks = stacks.transpose(2, 3) if upright else stacks
    depths, speeds = seen_by_ratio(fitted_to(stacks[1:]), stacks[0]).tensor_split([3 * DEPTH_GRID])
    points = np.linspace(-0.5, SIZE - 0.5, DEPTH_GRID)
    np.testing.assert_allclose(depths.view(3, -1).numpy() @ points / GRID_SCALE, [46, 43, 40], atol=1e-3)
    np.testing.assert_allclose(2 * speeds[:6], [-3, -3, *([2, 3] if upright else [3, 2]) * 2], atol=1e-3)


@pytest.mark.parametrize(
    "difference",
    [{"bricks": (5, 5, 5, 5)}, {"scores": (3, 3, 9, 40)}, {"paddle": 12}, {"ball": (40, 60)}, {"velocity": (3, -2)}],
    ids=["bricks gone", "another score", "the paddle elsewhere", "the ball further along", "the ball mirrored"],
)
def test_the_ratio_sees_nothing_but_the_flight(fitted, difference):
    th.testing.assert_close(*(seen_by_ratio(fitted, s) for s in (scene(**difference), scene())), atol=1e-3, rtol=0)


def test_an_absent_ball_has_no_flight_and_no_map(fitted):
    assert not fitted(scene(ball=None)[None])[0, : fitted.n_roaming + MAP_GRID**2].any()


def test_two_paddles_are_told_apart():
    def with_opponent(stacks):
        stacks[..., 16, :] = stacks[..., PADDLE_ROW, :].flip(-1)
        return stacks

    features = fitted_to(with_opponent(games()))
    found = features.tracker.locate(with_opponent(scene(paddle=20))[None], features.background)[2][0, -1] + CENTRE
    np.testing.assert_allclose(found, [(40, 30), (16, 63), (PADDLE_ROW, 20)], atol=1e-3)


def with_rows(stacks, rows, values):
    stacks[:, :, rows] = values
    return stacks


@pytest.mark.parametrize(
    "change",
    [
        lambda s: with_rows(s, slice(13, 74), s.maximum(s.roll(1, 0))[:, :, 13:74]),
        lambda s: with_rows(s, PADDLE_ROW, s.maximum(s.roll(1, 0))[:, :, PADDLE_ROW]),
        lambda s: with_rows(s, [79, 82], s[:, :, PADDLE_ROW, None].clone()),
        lambda s: with_rows(s, slice(13, 74), 0),
        lambda s: with_rows(s, PADDLE_ROW, 0),
        lambda s: s[:, 1:],
    ],
    ids=["two balls", "two things in a lane", "three lanes", "no ball", "no paddle", "three frames"],
)
def test_any_other_game_keeps_the_correlations(change):
    stacks = change(games())
    features = fitted_to(stacks)
    assert not features.tracker.has_ball
    assert features(stacks)[:, -100:].any()


def test_a_second_fit_forgets_the_ball():
    features = fitted_to(games())
    assert features.tracker.has_ball
    features.fit(th.zeros(2, 4, SIZE, SIZE))
    assert not features.tracker.has_ball


@pytest.mark.parametrize("has_ball", [True, False])
def test_loading_an_extractor_brings_its_kind_of_features(has_ball):
    ball_game, crowded = fitted_to(games()), fitted_to(games().maximum(games().roll(1, 0)))
    saved, loaded = (ball_game, crowded) if has_ball else (crowded, ball_game)
    loaded.load_state_dict(saved.state_dict())
    assert loaded.tracker.has_ball is has_ball
    assert th.equal(loaded(scene()[None]), saved(scene()[None]))


def test_it_can_be_exported(fitted):
    stacks = games(4)
    th.testing.assert_close(th.export.export(fitted, (stacks[:2],)).module()(stacks[2:]), fitted(stacks[2:]))
