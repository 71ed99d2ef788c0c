import tracemalloc
import warnings
from itertools import permutations

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecExtractDictObs,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from sb3_sail.common.nested import map_arrays, take
from sb3_sail.demonstrations import DemonstrationError, Demonstrations, Episode
from sb3_sail.demonstrations.fitting import FittedDemonstrations


def vector(size=3):
    return spaces.Box(-5, 5, (size,), np.float32)


def image(*shape):
    return spaces.Box(0, 255, shape or (20, 24, 3), np.uint8)


SPACES = {
    "vector": vector,
    "image": image,
    "grey": lambda: image(6, 8, 1),
    "channels first": lambda: image(2, 6, 8),
    "dict": lambda: spaces.Dict(camera=image(), joints=vector()),
}


class Noise(gym.Env):
    """Random observations; the first episode terminates after 3 steps, the second after 4, and so on."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = observation_space
        self.action_space = action_space or spaces.Discrete(3)
        self.source = gym.vector.utils.batch_space(observation_space, 1)  # VecNormalize edits a Dict space in place.
        self.source.seed(0)
        self.length = 2

    def reset(self, *, seed=None, options=None):
        self.length += 1
        self.time = 0
        return take(self.source.sample(), 0), {}

    def step(self, action):
        self.time += 1
        return take(self.source.sample(), 0), 7.0, self.time == self.length, False, {}


def bare(observation_space, action_space=None):
    return DummyVecEnv([lambda: Noise(observation_space, action_space)])


def frozen_normalize(env):
    env = VecNormalize(env, training=False)
    for statistics in env.obs_rms.values() if isinstance(env.obs_rms, dict) else [env.obs_rms]:
        statistics.update(np.random.default_rng(0).normal(3, 40, (5, *statistics.mean.shape)))
    return env


WRAPPERS = {"normalize": frozen_normalize, "stack": lambda env: VecFrameStack(env, 3), "transpose": VecTransposeImage}


def wrap(space_name, order):
    env = VecMonitor(bare(SPACES[space_name]()))
    for name in order:
        env = WRAPPERS[name](env)
    return env


def allowed(space_name, order):
    try:
        wrap(space_name, order)
    except AssertionError:
        return False
    return True


STACKS = [
    pytest.param(space_name, order, id=f"{space_name}-{'-'.join(order)}")
    for space_name in SPACES
    for order in [*(order for n in range(4) for order in permutations(WRAPPERS, n)), ("stack", "normalize", "stack")]
    if allowed(space_name, order)
]


def shown_by(env, n_steps):
    before, after = [], []
    observation = env.reset()
    for _ in range(n_steps):
        before.append(map_arrays(np.copy, take(observation, 0)))
        observation, _, dones, infos = env.step(np.zeros(1, dtype=int))
        after.append(map_arrays(np.copy, infos[0]["terminal_observation"] if dones[0] else take(observation, 0)))
    return (map_arrays(lambda *rows: np.stack(rows), *seen) for seen in (before, after))


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    map_arrays(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), expected, actual)


def record_bare(space):
    return Demonstrations.record(lambda observation: 0, Noise(space), 3)


@pytest.mark.parametrize(("space_name", "order"), STACKS)
def test_a_bare_recording_equals_what_the_wrappers_showed(space_name, order):
    env = wrap(space_name, order)
    fitted = FittedDemonstrations(record_bare(SPACES[space_name]()), env)
    before, after = shown_by(env, 12)
    rows = np.random.default_rng(0).permutation(np.arange(24) % 12)
    assert_same(fitted.observations(rows), take(before, rows))
    assert_same(fitted.next_observations(rows), take(after, rows))
    assert_same(fitted.observations(rows[:0]), take(before, rows[:0]))
    assert np.flatnonzero(fitted.episode_starts).tolist() == [0, 3, 7]
    assert np.flatnonzero(fitted.terminals).tolist() == [2, 6, 11]


@pytest.mark.parametrize(("space_name", "order"), STACKS)
def test_recording_under_wrappers_is_raw_and_the_policy_sees_them(space_name, order):
    seen = []

    def policy(observation):
        seen.append(map_arrays(np.copy, observation))
        return 0

    recorded = Demonstrations.record(policy, wrap(space_name, order), 3)
    for episode, expected in zip(recorded, record_bare(SPACES[space_name]()), strict=True):
        assert_same(episode.observations, expected.observations)
        assert (episode.rewards == 7).all()
    assert_same(map_arrays(lambda *rows: np.stack(rows), *seen), next(shown_by(wrap(space_name, order), 12)))


def stacked(frames, axis):
    padded = np.concatenate([np.zeros_like(frames[:2]), frames])
    return np.concatenate([padded[:-2], padded[1:-1], padded[2:]], axis=axis)


LAYOUTS = {
    "float64": lambda frames: frames.astype(np.float64),
    "channels first": lambda frames: frames.transpose(0, 3, 1, 2),
    "no unit axis": np.squeeze,
    "stacked last": lambda frames: stacked(frames, -1),
    "stacked first": lambda frames: stacked(frames.transpose(0, 3, 1, 2), 1),
    "stacked on a new axis": lambda frames: stacked(frames[:, None], 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("space_name", ["image", "grey"])
@pytest.mark.parametrize("order", [("stack", "transpose"), ("transpose", "stack"), ("normalize", "stack")])
def test_frames_fit_in_any_layout(layout, space_name, order):
    episodes = [Episode(LAYOUTS[layout](e.observations), e.actions) for e in record_bare(SPACES[space_name]())]
    env = wrap(space_name, order)
    fitted = FittedDemonstrations(Demonstrations(episodes), env)
    assert_same(fitted.observations(np.arange(12)), next(shown_by(env, 12)))


def test_images_are_not_copied():
    frames = np.zeros((2000, 84, 84, 1), np.uint8)
    env = VecTransposeImage(VecFrameStack(bare(image(84, 84, 1)), 4))
    tracemalloc.start()
    fitted = FittedDemonstrations(Demonstrations.from_arrays(frames, timeouts=np.arange(2000) % 500 == 499), env)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes / 20
    assert fitted.observations(np.arange(2)).shape == (2, 4, 84, 84)


def test_the_last_known_observation_stands_in_for_a_missing_one():
    episodes = [Episode([0.0, 1.0], [0, 0], terminated=True), Episode([2.0, 3.0], [0]), Episode([4.0], [0])]
    fitted = FittedDemonstrations(Demonstrations(episodes), bare(vector(1)))
    assert fitted.observations(np.arange(4)).tolist() == [[0], [1], [2], [4]]
    assert fitted.next_observations(np.arange(4)).tolist() == [[1], [1], [3], [4]]
    assert fitted.terminals.tolist() == [False, True, False, False]


def test_a_terminal_flag_at_the_time_limit_is_a_cut_off():
    env = DummyVecEnv([lambda: gym.wrappers.TimeLimit(Noise(vector()), 4)])
    assert np.flatnonzero(FittedDemonstrations(record_bare(vector()), env).terminals).tolist() == [2, 11]


def test_steps_without_timeouts_are_cut_at_the_time_limit_even_after_saving(tmp_path):
    env = DummyVecEnv([lambda: gym.wrappers.TimeLimit(Noise(vector(1)), 4)])
    rows = np.arange(13.0)
    Demonstrations.from_arrays(rows, terminals=rows == 5).save(tmp_path / "a.npz")
    fitted = FittedDemonstrations(Demonstrations.load(tmp_path / "a.npz"), env)
    assert np.flatnonzero(fitted.episode_starts).tolist() == [0, 4, 6, 10]
    assert np.flatnonzero(fitted.terminals).tolist() == [5]
    assert fitted.next_observations(np.array([2, 3, 4])).ravel().tolist() == [3, 3, 5]
    for whole in ([{"obs": rows, "rewards": rows}], {"obs": rows, "episode": rows * 0}):
        assert FittedDemonstrations(Demonstrations.load(whole), env).episode_starts.sum() == 1


def test_keys_are_joined_in_the_order_that_is_given_or_that_the_bounds_leave(tmp_path):
    source = {"obs": {"a": np.full((2, 1), 4.0), "b": np.full((2, 2), 0.5), "camera": np.zeros((2, 4, 4, 3))}}
    Demonstrations.load(source, observation_keys=["b", "a"]).save(tmp_path / "a.npz")
    narrow = spaces.Box(0, np.array([1, 1, 5], np.float32))
    for given, space in ((tmp_path / "a.npz", vector()), (source, narrow)):
        fitted = FittedDemonstrations(Demonstrations.load(given), bare(space))
        assert fitted.observations(np.arange(1)).tolist() == [[0.5, 0.5, 4]]


def test_actions_that_never_change_get_a_warning():
    with pytest.warns(UserWarning, match="actions never change"):
        fit_actions([1, 1], spaces.Discrete(3))


def test_normalizers_take_the_statistics_of_the_demonstrations_and_keep_them():
    rng = np.random.default_rng(0)
    rows = np.stack([rng.normal(50, 3, 200), rng.normal(0, 1e-4, 200), np.full(200, 0.1)], axis=1).astype(np.float32)
    env = VecNormalize(bare(vector()))
    fitted = FittedDemonstrations(Demonstrations.from_arrays(rows), env)
    assert fitted.observations(np.arange(200))[:, 0].min() == 10
    fitted.fit_normalizers()
    list(shown_by(env, 20))
    np.testing.assert_allclose(env.obs_rms.mean, rows.mean(axis=0), atol=1e-4)
    np.testing.assert_allclose(env.obs_rms.var[0], rows[:, 0].var(), rtol=1e-3)
    assert fitted.observations(np.arange(200))[:, 0].std() == pytest.approx(1, abs=1e-3)


def test_units_do_not_change_normalized_observations():
    rows = np.random.default_rng(0).normal([50, 0, 0], [3, 0.2, 0], (200, 3))
    normalized = []
    for unit in (1, 0.001):
        env = VecNormalize(bare(vector()))
        FittedDemonstrations(Demonstrations.from_arrays(rows * unit), env).fit_normalizers()
        normalized.append(env.normalize_obs((rows + np.array([0, 0, 1])) * unit))
    np.testing.assert_allclose(*normalized, atol=1e-4)
    np.testing.assert_allclose(normalized[1].std(axis=0), [1, 1, 0], atol=1e-3)


def test_a_variance_below_the_normalizers_epsilon_is_zero():
    env = VecNormalize(bare(vector()))
    rows = np.outer([-1, 1, -1, 1], [1, 1e-3, 1e-5])
    FittedDemonstrations(Demonstrations.from_arrays(rows), env).fit_normalizers()
    np.testing.assert_allclose(env.obs_rms.var, [1, 1e-6 - 1e-8, 0], rtol=1e-5)


def test_each_normalizer_is_fitted_to_what_reaches_it_unless_frozen():
    inner = frozen_normalize(bare(SPACES["dict"]()))
    mean = inner.obs_rms["joints"].mean.copy()
    outer = VecNormalize(VecFrameStack(inner, 2), norm_obs_keys=["joints"])
    episodes = [Episode(take(e.observations, slice(-1)), e.actions) for e in record_bare(SPACES["dict"]())]
    fitted = FittedDemonstrations(Demonstrations(episodes), outer)
    fitted.fit_normalizers()
    joints = fitted.observations(np.arange(12))["joints"]
    np.testing.assert_allclose([joints.mean(axis=0), joints.std(axis=0)], [[0] * 6, [1] * 6], atol=1e-3)
    np.testing.assert_array_equal(inner.obs_rms["joints"].mean, mean)


def fit_actions(actions, space):
    return FittedDemonstrations(Demonstrations.from_arrays(np.zeros((2, 3)), actions), bare(vector(), space)).actions


@pytest.mark.parametrize(
    ("space", "actions", "expected"),
    [
        (spaces.Discrete(3), [[2.0], [0.0]], [2, 0]),
        (spaces.Discrete(3, start=-1), [-1, 1], [-1, 1]),
        (spaces.MultiDiscrete([2, 5]), [[1.0, 4.0], [0.0, 0.0]], [[1, 4], [0, 0]]),
        (spaces.MultiBinary(2), [[True, False], [False, True]], [[1, 0], [0, 1]]),
        (spaces.Box(-0.4, 0.4, (1,)), [0.4, -0.25], [[0.4], [-0.25]]),
        (spaces.Box(0, 9, (2, 2)), np.arange(8).reshape(2, 4), np.arange(8).reshape(2, 2, 2)),
    ],
)
def test_actions_take_the_shape_and_type_of_the_space(space, actions, expected):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(fit_actions(actions, space), np.array(expected, dtype=space.dtype))


def test_actions_out_of_bounds_are_clipped_in_a_copy_with_one_warning():
    actions = np.array([[5, 0.5], [-2, 3]], np.float32)
    with pytest.warns(UserWarning, match="3 of 4") as caught:
        assert fit_actions(actions, spaces.Box(-1, 1, (2,))).tolist() == [[1, 0.5], [-1, 1]]
    assert len(caught) == 1
    assert actions.tolist() == [[5, 0.5], [-2, 3]]


@pytest.mark.parametrize(
    ("space", "actions", "message"),
    [
        (spaces.Discrete(3), [0, 3], r"3 in the actions, at step 1 of episode 0 .* out of range for Discrete\(3\)"),
        (spaces.Discrete(3), [-1, 0], "out of range"),
        (spaces.Discrete(3), [0.5, 1], "not a whole number"),
        (spaces.MultiDiscrete([2, 5]), [[0, 0], [2, 0]], "out of range"),
        (spaces.MultiBinary(1), [0, 2], "out of range"),
        (spaces.Box(-1, 1, (3,)), np.zeros((2, 2)), r"\(2,\).*\(3,\)"),
        (spaces.Tuple([spaces.Discrete(2)]), [0, 1], "SB3 does not take"),
    ],
)
def test_actions_that_do_not_fit_are_refused(space, actions, message):
    with pytest.raises(DemonstrationError, match=message):
        fit_actions(actions, space)


@pytest.mark.parametrize(
    ("space", "observations", "message"),
    [
        (vector(), np.zeros((2, 4)), r"expert.npz: .*\(4,\).*\(3,\)"),
        (vector(), {"joints": np.zeros((2, 4))}, "FlattenObservation"),
        (vector(), {"a": np.zeros((2, 1)), "b": np.zeros((2, 2))}, "in which order.*observation_keys"),
        (SPACES["dict"](), np.zeros((2, 3)), "as a dict"),
        (SPACES["dict"](), {"joints": np.zeros((2, 3))}, r"missing keys \['camera'\]"),
        (image(), np.full((2, 20, 24, 3), 0.5), "0 to 255"),
        (image(), np.zeros((2, 24, 20, 3)), r"\(24, 20, 3\).*\(20, 24, 3\)"),
        (spaces.Discrete(4), [1, 4], "out of range"),
    ],
)
def test_observations_that_do_not_fit_are_refused(space, observations, message, tmp_path):
    Demonstrations.from_arrays(observations).save(tmp_path / "expert.npz")
    with pytest.raises(DemonstrationError, match=message):
        FittedDemonstrations(Demonstrations.load(tmp_path / "expert.npz"), bare(space))


def test_an_unknown_wrapper_needs_demonstrations_of_its_output():
    def make():
        return VecFrameStack(VecExtractDictObs(bare(SPACES["dict"]()), "joints"), 2)

    with pytest.raises(DemonstrationError, match="VecExtractDictObs"):
        FittedDemonstrations(record_bare(SPACES["dict"]()), make())
    fitted = FittedDemonstrations(Demonstrations.record(lambda observation: 0, make(), 3), make())
    assert_same(fitted.observations(np.arange(12)), next(shown_by(make(), 12)))
