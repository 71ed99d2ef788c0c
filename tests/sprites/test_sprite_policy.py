"""Both algorithms on SpriteFeatures, which SAIL computes once a frame."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_sail import SAIL
from sb3_sail.imitation.features import CachedFeatures
from sb3_sail.sprites import SpriteFeatures
from tests.toys import STEPS, Noise, learns, quick, random_demonstrations, weights

STACK = spaces.Box(0, 255, (3, 36, 40), np.uint8)
FRAMES = np.random.default_rng(0).integers(256, size=(2, *STACK.shape), dtype=np.uint8)


def on_sprites(algorithm=SAIL, n_envs=1, policy_kwargs=None, **arguments):
    env = make_vec_env(lambda: Noise(STACK, spaces.Discrete(3)), n_envs)
    arguments["demonstrations"] = random_demonstrations(Noise(STACK, spaces.Discrete(3)))
    arguments |= {"surrogate": "least-squares"} if algorithm is SAIL else {}
    policy_kwargs = {"features_extractor_class": SpriteFeatures} | (policy_kwargs or {})
    return quick(algorithm, env, "CnnPolicy", policy_kwargs=policy_kwargs, **arguments)


def test_a_saved_model_acts_the_same_and_goes_on_learning(algorithm, tmp_path):
    model = on_sprites(algorithm).learn(STEPS)
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", model.env, "cpu", demonstrations=model.demonstrations)
    th.testing.assert_close(*(m.policy.get_distribution(th.tensor(FRAMES)).distribution.probs for m in (loaded, model)))
    np.testing.assert_array_equal(loaded.log_ratio(FRAMES), model.log_ratio(FRAMES))
    assert loaded.ratio_kwargs == model.ratio_kwargs
    assert learns(loaded)


@pytest.mark.parametrize(
    "arguments",
    [{"head": "linear"}, {"ratio_input": "motion"}, {"freeze_convolutions": True}, {"pretrain_steps": 0}],
    ids=str,
)
def test_it_learns_with_other_choices(arguments):
    assert learns(on_sprites(**arguments))


def test_the_features_kept_from_a_rollout_are_those_of_its_frames():
    model = on_sprites(n_envs=3).learn(2 * 3 * 32)
    rollout = model._read_rollout()
    assert rollout.terminal.any()
    kept = model._estimator.batch.states.encoded
    th.testing.assert_close(kept, model.comparison.encoder(rollout.observations), atol=1e-3, rtol=0)


def test_frames_given_as_floats_are_left_as_they_are():
    model = on_sprites().learn(STEPS)
    for read in (model.policy.extract_features, model.comparison.encoder):
        frames = th.tensor(FRAMES, dtype=th.float32)
        th.testing.assert_close(read(frames), read(th.tensor(FRAMES)))
        np.testing.assert_array_equal(frames, FRAMES)


def test_the_policy_learns_from_older_batches_too():
    assert len(on_sprites().learn(3 * 32)._recent_steps._older) == 3


def test_a_value_network_with_its_own_extractor_has_it_fitted_too():
    policy = on_sprites(policy_kwargs={"share_features_extractor": False}).learn(0).policy
    assert policy.vf_features_extractor.background.min() > 0
    assert th.equal(policy.vf_features_extractor.mean, policy.pi_features_extractor.mean)


def test_the_weights_of_a_subclass_are_trained():
    class Scaled(SpriteFeatures):
        def __init__(self, space):
            super().__init__(space)
            self.scale = th.nn.Parameter(th.ones(self.features_dim))

        def forward(self, observations):
            return self.scale * super().forward(observations)

    model = on_sprites(policy_kwargs={"features_extractor_class": Scaled}).learn(0)
    cloned = weights(model.policy.features_extractor)
    assert not th.equal(weights(model.learn(STEPS).policy.features_extractor), cloned)


def test_sb3s_own_policy_gets_the_same_features():
    model = on_sprites().learn(0)
    ppo = PPO("CnnPolicy", model.env, policy_kwargs={"features_extractor_class": SpriteFeatures}, device="cpu")
    ppo.policy.features_extractor.load_state_dict(model.policy.features_extractor.state_dict())
    th.testing.assert_close(*(m.policy.extract_features(th.tensor(FRAMES)) for m in (ppo, model)), atol=1e-3, rtol=0)


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
def test_it_learns_on_a_gpu():
    assert learns(on_sprites(device="cuda"))


def test_demonstrations_are_encoded_once_and_as_the_encoder_would(monkeypatch):
    model, sizes = on_sprites(), []
    encode = CachedFeatures.__call__
    monkeypatch.setattr(
        CachedFeatures, "__call__", lambda self, frames: sizes.append(len(frames)) or encode(self, frames)
    )
    model.learn(STEPS).learn(STEPS)
    comparison = model.comparison
    assert sizes.count(comparison.demonstrations.n_steps) == 1
    frames, terminal = comparison.observations()
    th.testing.assert_close(tuple(comparison.states()), (comparison.encoder(frames), terminal), atol=1e-2, rtol=0)
