"""What SAIL does differently with images: frozen convolutions, a ratio on motion, and an averaged clone."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_sail import SAIL
from sb3_sail.cnn import SmallCNN
from sb3_sail.imitation.action_term import ActionTerm
from sb3_sail.imitation.features import Features
from sb3_sail.imitation.motion import motion
from sb3_sail.imitation.policy_loss import PolicyLoss
from tests.toys import IMAGE, STEPS, VECTOR, Noise, learns, quick, random_demonstrations, weights

STACK = spaces.Box(0, 255, (3, 42, 42), np.uint8)
BOTH = {"freeze_convolutions": True, "ratio_input": "motion"}


def on_frames(algorithm=SAIL, n_envs=1, **arguments):
    env = make_vec_env(lambda: Noise(STACK, spaces.Discrete(3)), n_envs)
    arguments["demonstrations"] = random_demonstrations(Noise(STACK, spaces.Discrete(3)))
    return quick(algorithm, env, "CnnPolicy", policy_kwargs={"features_extractor_class": SmallCNN}, **arguments)


def frames(n):
    return np.random.default_rng(0).integers(256, size=(n, *STACK.shape), dtype=np.uint8)


@pytest.mark.parametrize("head", ["mlp", "linear"])
@pytest.mark.parametrize("freeze", [True, False])
def test_only_cloning_trains_frozen_convolutions(head, freeze):
    model = on_frames(head=head, freeze_convolutions=freeze, ratio_input="motion", weight_decay=0.01)
    convolutions = model.policy.features_extractor.convolutions
    untrained = weights(convolutions)
    model.learn(0)
    cloned = weights(convolutions)

    assert not th.equal(cloned, untrained)
    assert learns(model)
    assert th.equal(weights(convolutions), cloned) == freeze
    assert any("convolutions" in name for name in model.state_distribution_gradient(frames(2))) != freeze


def test_what_a_rollout_convolves_lines_up_with_its_buffer():
    model = on_frames(n_envs=3, freeze_convolutions=True).learn(2 * 3 * 32)
    buffered = th.tensor(model.rollout_buffer.observations).flatten(0, 1)
    th.testing.assert_close(model._estimator._scores.observations, model._features(buffered))


def test_convolved_demonstrations_are_scored_as_their_frames_are():
    model = on_frames(pretrain_steps=30, freeze_convolutions=True).learn(0)
    losses = []
    for features in (Features(model.learner, model.comparison.demonstrations), model._features):
        th.manual_seed(0)
        inputs, actions = (action_term := ActionTerm(features)).sample()
        losses.append(action_term.losses(features.reader(model.policy).get_distribution(inputs), actions))
    th.testing.assert_close(*losses, atol=1e-2, rtol=0)
    assert losses[0].std() > 0.05


def test_motion_is_the_share_of_each_cell_that_changes():
    stack = th.full((1, 3, 42, 42), 200, dtype=th.uint8)
    stack[0, :, :3, :3] = 7  # Scenery.
    stack[0, 0, 3, 6:8] = 0  # A ball that darkens two pixels of cell (1, 2), and later lightens one of cell (13, 0).
    stack[0, 2, 41, 0] = 255
    expected = th.zeros(14, 14)
    expected[1, 2], expected[13, 0] = 2 / 9, 1 / 9
    th.testing.assert_close(motion(stack), expected.view(1, -1))


@pytest.mark.parametrize(("ratio_input", "is_blind"), [("motion", True), ("features", False)])
def test_a_ratio_on_motion_cannot_read_what_stands_still(ratio_input, is_blind):
    model = on_frames(ratio_input=ratio_input).learn(STEPS)
    low_score, high_score, moving = (frames(1) for _ in range(3))
    low_score[..., :12, :], high_score[..., :12, :] = 0, 255
    low, high, other = (model.log_ratio(stack) for stack in (low_score, high_score, moving))
    assert (low == high) == is_blind
    assert low != other


def test_a_saved_model_keeps_both_choices(tmp_path):
    model = on_frames(**BOTH).learn(STEPS)
    model.save(tmp_path / "model")
    loaded = SAIL.load(tmp_path / "model", model.env, "cpu", demonstrations=model.demonstrations)
    np.testing.assert_array_equal(loaded.log_ratio(frames(2)), model.log_ratio(frames(2)))
    loaded.learn(STEPS)
    assert th.equal(*(weights(each.policy.features_extractor.convolutions) for each in (loaded, model)))


def test_new_demonstrations_replace_the_encoded_ones():
    model = on_frames(**BOTH).learn(STEPS)
    model.demonstrations = random_demonstrations(Noise(STACK, spaces.Discrete(3)))[1:2]
    model.learn(STEPS)
    shown = model.comparison.states().encoded
    th.testing.assert_close(shown, model.comparison.encoder(model.comparison.observations()[0]))


def test_a_cnns_clone_is_the_mean_of_the_second_half_of_cloning(algorithm, monkeypatch):
    model = on_frames(algorithm, pretrain_steps=6)
    step, passed = PolicyLoss.descend, []
    monkeypatch.setattr(PolicyLoss, "descend", lambda *given: (step(*given), passed.append(weights(model.learner))))
    th.testing.assert_close(weights(model.learn(0).policy), th.stack(passed[3:]).mean(0))


@pytest.mark.parametrize(
    ("space", "policy", "arguments", "message"),
    [
        (VECTOR, "MlpPolicy", {"ratio_input": "motion"}, "stacked as channels"),
        (IMAGE, "CnnPolicy", {"ratio_input": "motion"}, "stacked as channels"),
        (STACK, "CnnPolicy", {"ratio_input": "pixels"}, "ratio_input"),
        (STACK, "CnnPolicy", {"freeze_convolutions": True}, "SmallCNN.*not .*NatureCNN"),
    ],
)
def test_a_choice_that_does_not_suit_the_policy_is_refused(space, policy, arguments, message):
    with pytest.raises(ValueError, match=message):
        quick(SAIL, Noise(space), policy, **arguments)


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
def test_both_choices_work_on_a_gpu():
    assert learns(on_frames(device="cuda", **BOTH))
