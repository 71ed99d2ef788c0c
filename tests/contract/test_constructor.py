import inspect
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_sail import SAIL, DemonstrationError, ReplaySAIL
from sb3_sail.common.soap import Soap
from sb3_sail.defaults import DEFAULTS
from sb3_sail.heads import Head, NeuralHead
from tests.toys import IMAGE, STEPS, TORQUE, VECTOR, Log, Noise, learns, quick, random_demonstrations, weights


def parameters(cls):
    return inspect.signature(cls).parameters


def test_sail_takes_ppos_arguments_in_ppos_order():
    positional = [name for name, p in parameters(SAIL).items() if p.kind is not p.KEYWORD_ONLY]
    assert positional == list(parameters(PPO))
    assert issubclass(SAIL, OnPolicyAlgorithm)


def test_replay_sail_takes_what_sac_td3_and_dqn_share():
    assert set(parameters(SAC)) & set(parameters(TD3)) & set(parameters(DQN)) <= set(parameters(ReplaySAIL))
    assert issubclass(ReplaySAIL, OffPolicyAlgorithm)


def test_value_function_arguments_give_one_warning():
    with pytest.warns(UserWarning, match="vf_coef or clip_range_vf has no effect") as caught:
        quick(SAIL, vf_coef=0.5, clip_range_vf=0.2)
    assert len(caught) == 1


@pytest.mark.parametrize("kind", ["id", "env", "dummy", "subprocess"])
def test_env_may_be_an_id_an_env_or_a_vec_env(algorithm, kind):
    env = {
        "id": lambda: "CartPole-v1",
        "env": lambda: gym.make("CartPole-v1"),
        "dummy": lambda: make_vec_env("CartPole-v1", 2),
        "subprocess": lambda: make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv),
    }[kind]()
    model = quick(algorithm, env, demonstrations=random_demonstrations(gym.make("CartPole-v1")))
    assert learns(model)
    model.env.close()


def test_schedules_follow_the_progress():
    model = quick(SAIL, learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: left, noise_scale=1.0)
    log = Log(model)
    model.learn(4 * 32)
    assert log["train/learning_rate"] == pytest.approx([7.5e-4, 5e-4, 2.5e-4])
    assert log["train/clip_range"] == pytest.approx([0.75, 0.5, 0.25])


def test_a_learning_rate_of_zero_leaves_the_policy(algorithm):
    model = quick(algorithm, learning_rate=0.0).learn(0)
    cloned = weights(model.policy)
    assert th.equal(weights(model.learn(STEPS).policy), cloned)


def test_the_noise_follows_its_schedule(algorithm):
    model = quick(algorithm, learning_rate=1e-9, noise_scale=0.5, policy_kwargs={"log_std_init": -1.0})
    assert model.learn(0).policy.log_std.tolist() == [-1, -1]
    assert model.learn(STEPS).learn(STEPS).policy.log_std.tolist() == pytest.approx([-1 + np.log(0.5)] * 2)


def test_with_nothing_to_clone_it_explores_more_unless_told_otherwise():
    shown = random_demonstrations(Noise())

    def first_noise(demonstrations, **kwargs):
        model = quick(SAIL, demonstrations=demonstrations, **kwargs)
        return model.learn(32_000, lambda *_: model.num_timesteps <= 32).policy.log_std.exp().mean().item()

    usual = first_noise(shown, noise_scale=1)
    assert first_noise(shown.without_actions()) == pytest.approx(3 * usual, rel=0.02)
    assert first_noise(shown.without_actions(), noise_scale=1) == pytest.approx(usual, rel=0.02)


@pytest.mark.parametrize(
    ("situation", "actions", "arguments"),
    [
        ("Box actions", TORQUE, {}),
        ("no actions", TORQUE, {"demonstrations": random_demonstrations(Noise()).without_actions()}),
        ("discrete actions", spaces.Discrete(2), {}),
        ("discrete actions", spaces.Discrete(2), {"reward_coef": 1}),
        ("discrete actions", spaces.Discrete(2), {"pretrain_steps": 0}),
        ("Box actions", TORQUE, {"surrogate": "clipped", "gamma": 0.9, "ratio_kwargs": {"gradient_penalty": 7}}),
    ],
)
def test_the_defaults_follow_the_demonstrations_yield_to_arguments_and_are_saved(
    situation, actions, arguments, tmp_path
):
    env = Noise(action_space=actions)
    SAIL("MlpPolicy", env, **{"demonstrations": random_demonstrations(env)} | arguments).save(tmp_path / "model")
    model = SAIL.load(tmp_path / "model")
    rows = [DEFAULTS["SAIL"]["always"], DEFAULTS["SAIL"][situation], arguments]
    for name in ("surrogate", "gamma", "learning_rate", "ent_coef"):
        assert getattr(model, name) == [row[name] for row in rows if name in row][-1]
    assert model.ratio_kwargs == {key: value for row in rows for key, value in row.get("ratio_kwargs", {}).items()}


def test_other_arguments_do_not_change_the_defaults():
    class Subclass(NeuralHead):
        pass

    model = quick(SAIL, head=Subclass, policy_kwargs={"optimizer_kwargs": {"eps": 1e-5}})
    assert model.head_kwargs == quick(SAIL).head_kwargs != {}
    assert isinstance(model.policy.optimizer, Soap) and model.policy.optimizer.defaults["eps"] == 1e-5


def test_every_default_is_an_argument(algorithm):
    assert {name for row in DEFAULTS[algorithm.__name__].values() for name in row} <= set(parameters(algorithm))


def test_a_discrete_clone_has_saturating_units_unless_told_otherwise(tmp_path):
    def activation(**kwargs):
        quick(SAIL, Noise(action_space=spaces.Discrete(2)), **kwargs).save(tmp_path / "model")
        return type(SAIL.load(tmp_path / "model").policy.mlp_extractor.policy_net[1])

    given = {"net_arch": [4]}
    assert activation() is activation(policy_kwargs=given) is th.nn.Tanh
    assert given == {"net_arch": [4]}
    assert activation(pretrain_steps=0) is th.nn.SiLU
    assert activation(policy_kwargs={"activation_fn": th.nn.ELU}) is th.nn.ELU


def test_with_nothing_to_clone_batches_are_smaller_also_after_loading(tmp_path):
    states = random_demonstrations(Noise()).without_actions()
    model = quick(SAIL, demonstrations=states, n_steps=None)
    model.save(tmp_path / "model")
    assert (model.n_steps, SAIL.load(tmp_path / "model", make_vec_env(Noise, 4)).n_steps) == (1024, 256)


@pytest.mark.parametrize("surrogate", ["least-squares", "clipped"])
def test_target_kl_ends_the_epochs_early(surrogate):
    settings = {"learning_rate": 1e-2, "n_epochs": 10, "surrogate": surrogate}
    assert [quick(SAIL, target_kl=limit, **settings).learn(32)._n_updates for limit in (None, 1e-6)] == [10, 1]


@pytest.mark.parametrize("surrogate", ["least-squares", "clipped"])
def test_a_smaller_clip_range_moves_the_policy_less(surrogate):
    def divergence(clip_range):
        model = quick(SAIL, learning_rate=1e-3, n_epochs=30, action_coef=0, clip_range=clip_range, surrogate=surrogate)
        return model.learn(32).logger.name_to_value["train/approx_kl"]

    assert divergence(0.01) < divergence(0.4) / 2


def test_entropy_widens_the_policy():
    plain, widened = (quick(SAIL, ent_coef=coef).learn(STEPS).policy.log_std for coef in (0, 100))
    assert (widened > plain).all()


def test_weight_decay_shrinks_the_policy(algorithm):
    plain, decayed = (weights(quick(algorithm, weight_decay=decay).learn(STEPS).policy) for decay in (0, 10))
    assert decayed.norm() < plain.norm()


def test_the_gradient_is_clipped(algorithm):
    sgd = {"optimizer_class": th.optim.SGD}
    model = quick(algorithm, learning_rate=1.0, max_grad_norm=1e-4, noise_scale=1.0, policy_kwargs=sgd).learn(0)
    cloned = weights(model.policy)
    assert 0 < (weights(model.learn(STEPS).policy) - cloned).norm() <= 8e-4


@pytest.mark.parametrize("n_envs", [1, 3, 16])
def test_the_default_batch_does_not_depend_on_the_number_of_environments(n_envs):
    model = quick(SAIL, make_vec_env(Noise, n_envs), n_steps=None)
    assert 2048 <= model.n_steps * n_envs < 2048 + n_envs


@pytest.mark.parametrize(("n_envs", "gradient_steps", "expected"), [(1, None, 10), (16, None, 10), (16, 3, 15)])
def test_replay_makes_one_update_for_eight_transitions(n_envs, gradient_steps, expected):
    model = quick(ReplaySAIL, make_vec_env(Noise, n_envs), learning_starts=0, gradient_steps=gradient_steps)
    assert model.learn(80)._n_updates == expected


def test_buffer_classes_are_used():
    class Rollouts(RolloutBuffer): ...

    class Replays(ReplayBuffer): ...

    assert type(quick(SAIL, rollout_buffer_class=Rollouts).learn(STEPS).rollout_buffer) is Rollouts
    saving = {"optimize_memory_usage": True}
    model = quick(ReplaySAIL, replay_buffer_class=Replays, buffer_size=40, train_freq=(1, "episode"), **saving)
    assert learns(model) and type(model.replay_buffer) is Replays


def test_replay_warms_up_with_the_policy_and_adds_action_noise():
    def spread(**kwargs):
        model = quick(ReplaySAIL, learning_starts=1000, policy_kwargs={"log_std_init": -9}, pretrain_steps=0, **kwargs)
        return model.learn(STEPS).replay_buffer.actions[:STEPS].std(0).max()

    assert spread() < 0.2 < 0.4 < spread(action_noise=NormalActionNoise(np.zeros(2), np.ones(2)))


def test_a_head_class_of_ones_own():
    class Quadratic(Head):
        def features(self, states):
            return th.cat([states.embedded, states.embedded.square()], 1)

    model = quick(SAIL, head=Quadratic)
    assert learns(model) and isinstance(model.head, Quadratic)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, -1) for name in ("action_coef", "state_coef", "reward_coef", "weight_decay", "ent_coef")),
        *(("gamma", value) for value in (0, 1.01, float("nan"), "0.9")),
        ("pretrain_steps", 1.5),
        ("batch_size", 0),
        ("n_steps", 0),
        ("learning_rate", -1e-3),
        ("noise_scale", 0),
        ("average_last", 1.5),
    ],
)
def test_a_bad_argument_is_named(algorithm, name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        quick(algorithm, **{name: value})


@pytest.mark.parametrize(
    ("algorithm", "arguments", "message"),
    [
        (SAIL, {"head": "transformer"}, "`head` must be one of 'mlp', 'linear'"),
        (SAIL, {"head_kwargs": {"solver": "td"}}, "`head_kwargs` do not suit NeuralHead"),
        (SAIL, {"head_kwargs": {"readout": "mean"}}, "readout"),
        (SAIL, {"head_kwargs": {"weight_decay": -1}}, "weight_decay.*must"),
        (SAIL, {"head_kwargs": {"momentum": 1}}, "momentum.*must"),
        (SAIL, {"head": "linear", "head_kwargs": {"solver": "newton"}}, "solver"),
        (SAIL, {"head": "linear", "head_kwargs": {"features": lambda _: th.ones(5)}}, "features.*shape"),
        (SAIL, {"check_fit": "no"}, "`check_fit` must"),
        (SAIL, {"surrogate": "kl"}, "`surrogate` must be one of 'clipped', 'least-squares'"),
        (SAIL, {"gae_lambda": 2}, "`gae_lambda`"),
        (SAIL, {"demonstrations": None, "reward_coef": 0}, "nothing to learn from"),
        (ReplaySAIL, {"gamma": 1}, "`gamma`"),
        (ReplaySAIL, {"tau": 0}, "`tau`"),
    ],
)
def test_each_classes_own_arguments_are_checked(algorithm, arguments, message):
    with pytest.raises(ValueError, match=message):
        quick(algorithm, **arguments)


@pytest.mark.parametrize(
    "env",
    [
        Noise(action_space=spaces.Tuple([spaces.Discrete(2)])),
        Noise(action_space=spaces.Discrete(2, start=1)),
        Noise(spaces.Discrete(3, start=-1)),
    ],
)
def test_an_unsupported_space_is_refused(algorithm, env):
    with pytest.raises(ValueError, match=r"`env` has an unsupported \w+ space"):
        quick(algorithm, env, demonstrations=None, reward_coef=1)


def test_a_stored_head_that_is_too_large_is_refused_with_the_alternative():
    with pytest.raises(ValueError, match=r"limit of 1,024 MiB.*solver='lstd'"):
        quick(SAIL, head="linear", head_kwargs={"solver": "td"}, policy_kwargs={"net_arch": [1100, 1100]})


def test_demonstrations_of_another_environment_are_refused_at_once(algorithm):
    with pytest.raises(DemonstrationError, match=r"\(3,\).*\(4,\)"):
        quick(algorithm, "CartPole-v1", demonstrations=random_demonstrations(Noise()))


def test_without_demonstrations_a_warning_says_that_it_learns_from_reward(algorithm):
    with pytest.warns(UserWarning, match="from reward alone"):
        model = quick(algorithm, demonstrations=None)
    assert model.reward_coef == 1
    assert quick(algorithm).reward_coef == 0


@pytest.mark.parametrize(
    ("space", "arguments", "on_cpu"),
    [(VECTOR, {}, True), (VECTOR, {"policy_kwargs": {"net_arch": [1024]}}, False), (IMAGE, {}, False)],
)
def test_auto_leaves_the_accelerator_to_large_networks(algorithm, monkeypatch, space, arguments, on_cpu):
    monkeypatch.setattr("stable_baselines3.common.base_class.get_device", lambda _: th.device("meta"))
    monkeypatch.setattr(algorithm, "_setup_policy", lambda model: sys.exit(model.device.type))
    with pytest.raises(SystemExit, match="cpu" if on_cpu else "meta"):
        quick(algorithm, Noise(space), device="auto", **arguments)
