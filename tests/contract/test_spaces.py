import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage
from torch import nn

from sb3_sail import SAIL, Demonstrations, ReplaySAIL
from sb3_sail.cnn import SmallCNN
from sb3_sail.policies import SailCnnPolicy
from tests.toys import IMAGE, STEPS, VECTOR, Noise, learns, quick, random_demonstrations, weights

OBSERVATIONS = {
    "matrix": ("MlpPolicy", spaces.Box(-1, 1, (2, 3), np.float64)),
    "discrete": ("MlpPolicy", spaces.Discrete(4)),
    "multi-discrete": ("MlpPolicy", spaces.MultiDiscrete([3, 4])),
    "multi-binary": ("MlpPolicy", spaces.MultiBinary(3)),
    "multi-binary matrix": ("MlpPolicy", spaces.MultiBinary([2, 3])),
    "image": ("CnnPolicy", IMAGE),
    "channels first": ("CnnPolicy", spaces.Box(0, 255, (3, 36, 36), np.uint8)),
    "dict": ("MultiInputPolicy", spaces.Dict(v=VECTOR, d=spaces.Discrete(3), b=spaces.MultiBinary(2))),
    "dict with image": ("MultiInputPolicy", spaces.Dict(image=IMAGE, v=VECTOR, d=spaces.Discrete(3))),
}
ACTIONS = {
    "matrix": spaces.Box(-1, 1, (2, 2)),
    "far bounds": spaces.Box(np.float32([100, -5]), np.float32([300, -4])),
    "a fixed component": spaces.Box(np.float32([0, 1]), np.float32([1, 1])),
    "discrete": spaces.Discrete(3),
    "multi-discrete": spaces.MultiDiscrete([2, 3]),
    "multi-binary": spaces.MultiBinary(3),
}


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))

    def forward(self, observations):
        return self.layers(observations)


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_every_observation_space(algorithm, name):
    policy, space = OBSERVATIONS[name]
    model = quick(algorithm, Noise(space), policy)
    assert learns(model)
    assert model.predict(space.sample())[0].shape == (2,)
    assert np.isfinite(model.log_ratio(space.sample())).all()


@pytest.mark.parametrize("name", ["discrete", "image", "dict"])
def test_the_linear_head_takes_them_too(name):
    policy, space = OBSERVATIONS[name]
    model = quick(SAIL, Noise(space), policy, head="linear")
    assert learns(model)
    assert model.state_distribution_gradient(space.sample())["action_net.bias"].shape == (1, 2)


@pytest.mark.parametrize("name", ACTIONS)
def test_every_action_space(algorithm, name):
    env = Noise(action_space=ACTIONS[name])
    if algorithm is ReplaySAIL and name.startswith("multi"):
        with pytest.raises(ValueError, match="Supported are Box, Discrete"):
            quick(algorithm, env)
        return
    model = quick(algorithm, env)
    assert learns(model)
    actions, _ = model.predict(np.zeros((5, 3)))
    assert actions.shape == (5, *env.action_space.shape)
    assert env.action_space.contains(actions[0].astype(env.action_space.dtype))


@pytest.mark.parametrize(
    ("kind", "space"),
    [
        ("observation", spaces.MultiDiscrete([[2, 3], [4, 5]])),
        ("action", spaces.MultiDiscrete([[2, 3], [4, 5]])),
        ("action", spaces.MultiBinary([2, 2])),
        ("action", spaces.MultiBinary([2])),
    ],
)
def test_spaces_that_sb3_needs_flat_are_refused(kind, space):
    with pytest.raises(ValueError, match=f"(?s)unsupported {kind} space, Multi.*Flatten it"):
        quick(SAIL, Noise(**{f"{kind}_space": space}))


class Listener(Noise):
    """Keeps the actions that it gets."""

    def __init__(self, action_space):
        super().__init__(action_space=action_space)
        self.actions = []

    def step(self, action):
        self.actions.append(action.copy())
        return super().step(action)


OBSERVED = np.float32([[-1, 0, 0], [0, 1, 0], [1, 0, 1], [0, 0, 0]])


def clone_of(actions, algorithm, env, **kwargs):
    demonstrations = Demonstrations.from_arrays(OBSERVED, actions)
    return quick(algorithm, env, demonstrations=demonstrations, pretrain_steps=100, **kwargs).learn(0)


def test_an_integer_box_gets_the_nearest_integers(algorithm):
    env, actions = Listener(spaces.Box(-2, 2, (2,), np.int8)), np.int8([[-1, 2], [1, 0], [-2, 1]])
    model = clone_of(actions, algorithm, env)
    np.testing.assert_array_equal(model.predict(OBSERVED[:3], deterministic=True)[0], actions, strict=True)
    model.learn(STEPS)
    assert all(action in env.action_space for action in [*env.actions, model.predict(OBSERVED[0])[0]])
    if algorithm is ReplaySAIL:
        np.testing.assert_array_equal(model.replay_buffer.actions[:STEPS, 0], np.array(env.actions) / 2)


WIDE = {
    "1e8": spaces.Box(-1e8, 1e8, (2,)),
    "one-sided": spaces.Box(0, 1e8, (2,)),
    "largest float32": spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (2,)),
    "largest float64": spaces.Box(np.finfo(float).min, np.finfo(float).max, (2,), float),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", WIDE)
def test_the_demonstrations_give_the_scale_where_the_bounds_stand_for_infinity(algorithm, name):
    env, actions = Listener(WIDE[name]), np.float32([[10, 0.3], [30, 0.1], [20, 0.2]])
    noise = {"action_noise": NormalActionNoise(np.zeros(2), np.full(2, 0.1))} if algorithm is ReplaySAIL else {}
    model = clone_of(actions, algorithm, env, **noise)
    np.testing.assert_allclose(model.predict(OBSERVED[:3], deterministic=True)[0], actions, rtol=0.05)
    model.learn(STEPS)
    np.testing.assert_allclose(env.actions, np.tile([20, 0.2], (STEPS, 1)), rtol=1.5)
    if algorithm is ReplaySAIL:
        stored = model.replay_buffer.actions[:STEPS, 0] + (name == "one-sided")
        np.testing.assert_allclose(stored, env.actions, atol=1e-5)
        assert 0.3 < model._start_round(64)[0].actions.std(0).min() < 1.5


def test_action_noise_is_a_share_of_the_range_in_use():
    env, noise = Listener(spaces.Box(-1000, 1000, (1,))), NormalActionNoise(np.full(1, 0.5), np.zeros(1))
    arguments = {"action_noise": noise, "learning_starts": 100, "policy_kwargs": {"log_std_init": -20.0}}
    model = clone_of(np.float32([[-4], [4], [0]]), ReplaySAIL, env, **arguments).learn(5)
    steady = model.predict(model.replay_buffer.observations[:5, 0], deterministic=True)[0]
    np.testing.assert_allclose(env.actions, steady + 2, atol=1e-4)
    np.testing.assert_allclose(1000 * model.replay_buffer.actions[:5, 0], env.actions, rtol=1e-6)


def test_with_neither_real_bounds_nor_demonstrated_actions_the_scale_is_one(algorithm):
    env, states = Listener(WIDE["largest float32"]), Demonstrations.from_arrays(OBSERVED)
    with pytest.warns(UserWarning, match="too wide to say how large actions are"):
        quick(algorithm, env, demonstrations=states).learn(STEPS)
    assert 0.1 < np.abs(env.actions).max() < 2
    with pytest.raises(ValueError, match="`squash_output` needs real bounds"):
        quick(algorithm, env, demonstrations=states, use_sde=True, policy_kwargs={"squash_output": True})


@pytest.mark.parametrize("policy_kwargs", [{}, {"squash_output": True}, {"full_std": False, "use_expln": True}])
def test_gsde(algorithm, policy_kwargs):
    env = make_vec_env(Noise, 2)
    model = quick(algorithm, env, use_sde=True, sde_sample_freq=4, ent_coef=0.01, policy_kwargs=policy_kwargs)
    assert learns(model) and model.policy.use_sde


def test_a_policy_class_and_its_arguments(algorithm):
    arguments = {"net_arch": {"pi": [7], "vf": [5]}, "optimizer_class": th.optim.RMSprop}
    model = quick(algorithm, policy=ActorCriticPolicy, policy_kwargs=arguments)
    assert learns(model)
    assert type(model.policy) is ActorCriticPolicy and type(model.policy.optimizer) is th.optim.RMSprop
    assert model.policy.action_net.in_features == 7


@pytest.mark.parametrize("shared", [True, False])
def test_the_actors_extractor_learns_and_the_value_network_does_not(algorithm, shared):
    arguments = {"features_extractor_class": Extractor, "share_features_extractor": shared}
    model = quick(algorithm, policy_kwargs=arguments, weight_decay=0.1).learn(0)
    policy = model.policy
    parts = [policy.pi_features_extractor, policy.vf_features_extractor, policy.mlp_extractor.value_net]
    before = [weights(part) for part in parts]
    model.learn(STEPS)
    assert [not th.equal(weights(part), old) for part, old in zip(parts, before, strict=True)] == [True, shared, False]
    if algorithm is SAIL:
        names = model.state_distribution_gradient(np.zeros(3))
        assert any("features_extractor" in name for name in names) and not any("value" in name for name in names)


def test_batch_statistics_move_in_training_only(algorithm):
    model = quick(algorithm, policy_kwargs={"features_extractor_class": Extractor}).learn(0)
    statistics = model.policy.features_extractor.layers[1].running_mean
    cloned = statistics.clone()
    model.learn(STEPS, callback=lambda *_: model.num_timesteps < 8)
    assert th.equal(statistics, cloned) and cloned.any()
    assert not th.equal(model.learn(STEPS).policy.features_extractor.layers[1].running_mean, cloned)
    first, second = (model.predict(np.ones(3), deterministic=True)[0] for _ in range(2))
    np.testing.assert_array_equal(first, second)


def stack(env):
    return VecFrameStack(env, 2)


@pytest.mark.parametrize(
    ("name", "wrappers"),
    [
        ("matrix", [VecNormalize]),
        ("matrix", [VecNormalize, stack]),
        ("matrix", [stack, VecNormalize]),
        ("image", [stack]),
        ("image", [VecTransposeImage, stack]),
        ("image", [lambda env: VecNormalize(env, norm_obs=False), stack]),
        ("dict with image", [lambda env: VecNormalize(env, norm_obs_keys=["v"])]),
    ],
)
def test_raw_demonstrations_train_under_wrappers(algorithm, name, wrappers):
    policy, space = OBSERVATIONS[name]
    env = make_vec_env(lambda: Noise(space), 2)
    for wrapper in wrappers:
        env = wrapper(env)
    assert learns(quick(algorithm, env, policy, demonstrations=random_demonstrations(Noise(space))))


def test_cloning_is_the_same_with_vec_normalize_as_without(algorithm):
    space = spaces.Box(np.float32([100, -0.1, 0]), np.float32([200, 0.1, 5]))
    demonstrations = random_demonstrations(Noise(space))
    normalized = VecNormalize(make_vec_env(lambda: Noise(space)))
    plain, wrapped = (
        quick(algorithm, env, demonstrations=demonstrations, pretrain_steps=20).learn(0)
        for env in (Noise(space), normalized)
    )
    raw = demonstrations[0].observations
    np.testing.assert_allclose(
        wrapped.predict(normalized.normalize_obs(raw), deterministic=True)[0],
        plain.predict(raw, deterministic=True)[0],
        atol=1e-3,
    )


def test_the_small_cnn_learns_and_its_memory_layout_changes_no_value(algorithm):
    env = Noise(spaces.Box(0, 255, (3, 36, 36), np.uint8))
    model = quick(algorithm, env, "CnnPolicy", policy_kwargs={"features_extractor_class": SmallCNN})
    assert learns(model)
    policy, frames = model.policy, th.tensor(np.stack([env.observation_space.sample() for _ in range(2)]))
    cnn = policy.features_extractor
    in_the_usual_layout = cnn.linear(cnn.convolutions(policy.standardizer(frames / 255)))
    th.testing.assert_close(policy.extract_features(frames), in_the_usual_layout)
    with pytest.raises(ValueError, match="takes images"):
        quick(algorithm, policy_kwargs={"features_extractor_class": SmallCNN})


@pytest.mark.parametrize(("dtype", "normalize"), [(np.uint8, True), (np.uint8, False), (np.float32, False)])
@pytest.mark.parametrize("layout", [th.contiguous_format, th.channels_last])
def test_the_small_cnn_sees_what_sb3_would_show_it_less_the_mean_frame(dtype, normalize, layout):
    space = spaces.Box(0, 255, (4, 36, 36), dtype, seed=0)
    policy = SailCnnPolicy(
        space, spaces.Discrete(2), lambda _: 0.0, features_extractor_class=SmallCNN, normalize_images=normalize
    )
    frames = th.tensor(np.stack([space.sample() for _ in range(3)])).contiguous(memory_format=layout)
    original = frames.clone()
    policy.fit_inputs(frames)
    scaled = preprocess_obs(original, space, normalize)

    assert th.equal(policy.extract_features(frames), policy.features_extractor(scaled - scaled.mean(0)))
    assert th.equal(frames, original)
