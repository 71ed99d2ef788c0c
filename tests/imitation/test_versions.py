"""The learner, its average, the clone, and the policy that the user holds."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import LinearSchedule

from sb3_sail import SAIL, Demonstrations, ReplaySAIL
from sb3_sail.imitation.policy_loss import PolicyLoss
from sb3_sail.policies import Extractor
from tests.toys import STEPS, Noise, quick, reacher, reloaded, seldom, weights

pytestmark = pytest.mark.filterwarnings("ignore:The policy is still")


def test_the_average_lags_as_a_mean_over_the_last_share_does():
    versions = quick(SAIL).versions
    for steps in range(1, 1001):
        versions.learner.action_net.bias.data.fill_(steps)
        versions.update_average(steps, 0.2)
    assert versions.average.action_net.bias[0].item() == pytest.approx(np.mean(range(800, 1001)), rel=0.015)


@pytest.mark.parametrize("update", [3, 8], ids=["cloning", "learning"])
def test_ctrl_c_leaves_the_users_policy_as_it_was_and_learning_goes_on(algorithm, update, monkeypatch):
    model, descend, held = quick(algorithm), PolicyLoss.descend, []

    def interrupted(*arguments):
        held.append(weights(model.policy))
        descend(*arguments)
        if len(held) == update:
            raise KeyboardInterrupt

    monkeypatch.setattr(PolicyLoss, "descend", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.learn(4 * STEPS)
    assert th.equal(weights(model.policy), held[-1]) and not th.equal(weights(model.learner), held[-1])
    assert not th.equal(weights(model.learn(STEPS).policy), held[-1])


def test_a_callback_that_edits_the_policy_edits_what_learns(algorithm):
    model, actions = quick(algorithm, learning_rate=1e-9, noise_scale=1.0), []

    def silence(scope, _):
        model.policy.log_std.data.fill_(-9)
        model.policy.action_net.weight.data.zero_()
        actions.append(scope["actions"].copy())
        return True

    model.learn(2 * STEPS, silence)
    assert np.std(actions[:8], 0).min() > 0.1 and np.std(actions[-16:], 0).max() < 1e-3


def test_outside_learning_the_policys_optimizer_steps_the_policy(algorithm):
    policy = quick(algorithm).learn(STEPS).policy
    assert set(policy.optimizer.param_groups[0]["params"]) == set(policy.parameters()) > set(policy.optimizer.state)


def test_weights_that_the_user_sets_are_the_new_start(algorithm):
    model, other = reacher(algorithm, **seldom(algorithm)).learn(1536), reacher(algorithm, seed=1).learn(0)
    model.policy.load_state_dict(other.policy.state_dict())
    model.learn(0)
    assert th.equal(weights(model.learner), weights(other.policy)) and not model.guard.records["clone"]
    assert th.equal(weights(model.versions.clone), weights(other.policy))


def test_weights_loaded_into_a_fresh_model_are_neither_rescaled_nor_cloned_over(algorithm):
    fresh = reacher(algorithm)
    trained = reacher(algorithm, seed=1, keep_best=False).learn(STEPS)
    fresh.policy.load_state_dict(trained.policy.state_dict())
    th.testing.assert_close(fresh.learn(0).policy.state_dict(), trained.policy.state_dict(), rtol=0, atol=0)
    assert fresh.guard.is_on


def test_a_fresh_model_whose_layers_were_initialised_anew_is_still_cloned():
    model = quick(SAIL)
    for parameter in model.policy.parameters():
        parameter.data.add_(0.01)
    before = weights(model.policy)
    assert 0 < (weights(model.learn(0).policy) - before).abs().max() < 0.009  # Five steps of 0.001.


@pytest.mark.parametrize("policy", ["MlpPolicy", ActorCriticPolicy])
def test_the_noise_is_scaled_once_however_often_weights_are_handed_on(algorithm, policy):
    state, stds = None, []
    for _ in range(3):
        model = quick(algorithm, policy=policy, learning_rate=1e-9, noise_scale=1.5)
        initial = model.policy.log_std.exp()[0].item()
        model.policy.load_state_dict(state or model.policy.state_dict())
        state = model.learn(STEPS).policy.state_dict()
        stds.append(model.learner.log_std.exp()[0].item() / initial)
    assert stds == pytest.approx([1.5] * 3)


def test_the_noise_may_fall_to_zero(algorithm):
    model = quick(algorithm, noise_scale=LinearSchedule(1.0, 0.0, 1.0)).learn(STEPS)
    assert 0 < model.learner.log_std.exp().max() < 0.05


def test_entropy_does_not_inflate_the_noise_of_replay():
    with pytest.warns(UserWarning, match="`ent_coef` has no effect"):
        model = quick(ReplaySAIL, ent_coef=1.0, noise_scale=1.0, learning_rate=0.01).learn(0)
    before = model.policy.log_std.clone()
    th.testing.assert_close(model.learn(4 * STEPS).policy.log_std, before, atol=0.02, rtol=0)


def test_action_noise_does_not_depend_on_other_models():
    def stored_actions(with_other):
        model = quick(ReplaySAIL, action_noise=NormalActionNoise(np.zeros(2), np.ones(2)))
        if with_other:
            quick(ReplaySAIL, seed=1)
        return model.learn(16).replay_buffer.actions[:16]

    assert np.array_equal(stored_actions(False), stored_actions(True))


def test_short_rounds_of_loading_and_learning_add_up():
    model = quick(ReplaySAIL, gym.make("Pendulum-v1"), learning_starts=200)
    for _ in range(4):
        model = reloaded(model.learn(160), env=model.env, demonstrations=model.demonstrations)
    # Each round waits for one minibatch of steps, and the first two for `learning_starts`.
    assert model._n_updates == (120 + 2 * (160 - 15)) // 8


def test_the_policy_tells_inputs_apart_far_beyond_the_demonstrations():
    model = quick(SAIL).learn(0)
    far, farther = model.predict(np.float32([[10, 0, 0], [20, 0, 0]]), deterministic=True)[0]
    assert np.abs(far - farther).max() > 1e-3


def test_a_demonstrator_who_waits_before_moving_gives_a_policy_that_sets_off():
    places = np.r_[np.zeros(30), 1:6, np.full(10, 5)]
    demos = Demonstrations.from_arrays(places[:, None], np.diff(places))
    model = quick(SAIL, Noise(spaces.Box(0, 5, (1,)), spaces.Discrete(2)), demonstrations=demos, pretrain_steps=400)
    assert model.learn(0).predict(np.float32([[0], [2], [5]]), deterministic=True)[0].tolist() == [1, 1, 0]


def test_a_press_that_ends_a_pause_later_is_kept():
    demos = Demonstrations.from_arrays(np.float32([[0], [0], [0], [1]]), [1, 0, 0])
    model = quick(SAIL, Noise(spaces.Box(0, 5, (1,)), spaces.Discrete(2)), demonstrations=demos)
    assert model.comparison.demonstrations.useful_steps.tolist() == [0, 1, 2]


def test_weights_that_were_handed_over_survive_a_save_before_learning():
    trained, fresh = quick(SAIL, seed=1).learn(STEPS), quick(SAIL)
    fresh.policy.load_state_dict(trained.policy.state_dict())
    loaded = reloaded(fresh, env=fresh.env, demonstrations=fresh.demonstrations).learn(0)
    assert th.equal(weights(loaded.policy), weights(trained.policy))


class Backbone(Extractor):
    """It has frozen weights, and its ``fit`` replaces a buffer and sets a plain attribute."""

    def __init__(self, space):
        super().__init__(space, 3)
        self.frozen, self.offset = th.nn.Linear(3, 3).requires_grad_(False), 0.0
        self.register_buffer("spread", th.ones(3))

    def fit(self, observations):
        self.spread, self.offset = observations.std(0), 1.0

    def forward(self, observations):
        return self.frozen(observations / self.spread + self.offset)


def test_every_version_has_what_the_user_and_fit_put_in_an_extractor(algorithm):
    model = quick(algorithm, policy_kwargs={"features_extractor_class": Backbone})
    model.policy.features_extractor.frozen.weight.fill_(0.5)
    model.learn(STEPS)
    for version in (model.policy, model.learner, model.versions.average, model.versions.clone):
        extractor = version.features_extractor
        assert (extractor.frozen.weight == 0.5).all() and (extractor.spread < 0.9).all() and extractor.offset == 1


def test_the_optimizers_weight_decay_reaches_the_matrices():
    def size(decay):
        model = quick(SAIL, learning_rate=0.01, policy_kwargs={"optimizer_kwargs": {"weight_decay": decay}})
        return model.learn(4 * STEPS).policy.mlp_extractor.policy_net[2].weight.norm()

    assert size(1e3) < size(0) / 2
