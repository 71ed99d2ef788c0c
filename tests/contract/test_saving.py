import io
import json
import subprocess
import sys
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_sail import SAIL, ReplaySAIL
from tests.toys import IMAGE, STEPS, VECTOR, Noise, learns, quick, random_demonstrations, weights

FAR = spaces.Box(100, 200, (3,))
SETUPS = {
    "scaled": (Noise(FAR, spaces.Box(10, 30, (2,))), {}),
    "gsde": (Noise(FAR), {"use_sde": True}),
    "image": (Noise(IMAGE, spaces.Box(-1, 1, (1,))), {"policy": "CnnPolicy"}),
    "dict": (Noise(spaces.Dict(a=FAR, b=VECTOR)), {"policy": "MultiInputPolicy"}),
}
RESUME = """
import sys, gymnasium, sb3_sail
model = getattr(sb3_sail, sys.argv[1]).load("saved", gymnasium.make("CartPole-v1"), demonstrations="shown.npz")
model.learn(0, reset_num_timesteps=False).save("loaded")
model.learn(64, reset_num_timesteps=False).save("resumed")
"""


def saved(model):
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    return file


def assert_same_state(first, second):
    first, second = first.get_parameters(), second.get_parameters()
    assert first.keys() == second.keys()
    for name, state in first.items():
        key = "state" if name.endswith("optimizer") else None
        th.testing.assert_close(state.get(key, state), second[name].get(key, second[name]), rtol=0, atol=0)


def assert_same_actions(first, second, space):
    for observation in (space.sample() for _ in range(3)):
        np.testing.assert_array_equal(*(x.predict(observation, deterministic=True)[0] for x in (first, second)))


@pytest.mark.parametrize("setup", SETUPS)
def test_a_saved_model_a_saved_policy_and_ppo_all_act_the_same(algorithm, setup, tmp_path):
    env, arguments = SETUPS[setup]
    model = quick(algorithm, env, **arguments).learn(STEPS)
    model.policy.save(tmp_path / "policy")
    alike = {"policy_kwargs": model.policy_kwargs, "use_sde": model.use_sde, "device": "cpu"}
    ppo = PPO(type(model.policy), env, n_steps=64, n_epochs=1, **alike)
    ppo.policy.load_state_dict(model.policy.state_dict())
    for other in (algorithm.load(saved(model), device="cpu"), type(model.policy).load(tmp_path / "policy", "cpu"), ppo):
        assert_same_actions(model, other, env.observation_space)
    assert not th.equal(weights(ppo.learn(64).policy), weights(model.policy))


def test_it_goes_on_from_a_ppo_policy(algorithm):
    env = Noise(FAR, spaces.Box(-3, 5, (2,)))
    ppo = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, device="cpu").learn(64)
    ppos_network = {"net_arch": [64, 64], "activation_fn": th.nn.Tanh}
    for arguments in ({"policy": type(ppo.policy)}, {"policy_kwargs": ppos_network}):
        model = quick(algorithm, env, pretrain_steps=0, **arguments)
        model.policy.load_state_dict(ppo.policy.state_dict())
        assert_same_actions(model.learn(0), ppo, FAR)
        assert learns(model)


def test_training_resumes_in_a_new_process_with_all_that_was_learned(algorithm, tmp_path):
    model = quick(algorithm, gym.make("CartPole-v1")).learn(STEPS)
    model.save(tmp_path / "saved")
    model.demonstrations.save(tmp_path / "shown.npz")
    subprocess.run([sys.executable, "-c", RESUME, algorithm.__name__], cwd=tmp_path, check=True)

    assert_same_state(algorithm.load(tmp_path / "loaded", device="cpu"), model)
    learner = "head" if algorithm is SAIL else "critic"
    resumed = algorithm.load(tmp_path / "resumed", device="cpu")
    assert resumed.num_timesteps == 2 * STEPS
    for name in (f"{learner}.optimizer", "comparison.ratio_model.optimizer"):
        before, after = (x.get_parameters()[name]["state"][0]["step"] for x in (model, resumed))
        assert 0 < before < after


@pytest.mark.parametrize("head_kwargs", [{}, {"solver": "td"}])
def test_the_linear_head_comes_back_and_needs_one_rollout(head_kwargs):
    model = quick(SAIL, head="linear", head_kwargs=head_kwargs, seed=None).learn(STEPS)
    loaded = SAIL.load(saved(model), Noise(), "cpu", demonstrations=model.demonstrations)
    assert_same_state(loaded, model)
    assert ("solver.omega" in loaded.head.state_dict()) == bool(head_kwargs)
    with pytest.raises(ValueError, match="needs one rollout"):
        loaded.state_distribution_gradient(np.zeros(3))
    assert loaded.learn(32).state_distribution_gradient(np.zeros(3))["log_std"].any()


def test_the_zip_has_a_version_and_neither_demonstrations_nor_buffers(algorithm):
    model = quick(algorithm).learn(STEPS)
    data = json.loads(zipfile.ZipFile(saved(model)).read("data"))
    assert data["format_version"] == 8
    assert not {"demonstrations", "rollout_buffer", "replay_buffer"} & set(data)
    longer = quick(algorithm, demonstrations=[model.demonstrations] * 100).learn(STEPS)
    assert len(saved(longer).read()) == pytest.approx(len(saved(model).read()), abs=2000)
    model.format_version = 9
    with pytest.raises(ValueError, match="Upgrade"):
        algorithm.load(saved(model))


def test_without_its_demonstrations_a_model_predicts_but_refuses_to_learn(algorithm):
    loaded = algorithm.load(saved(quick(algorithm).learn(STEPS)), Noise())
    assert np.isfinite(evaluate_policy(loaded, loaded.env, 2)[0])
    with pytest.raises(ValueError, match=r"load\(path, env, demonstrations=...\)"):
        loaded.learn(STEPS)


def test_set_env_and_another_number_of_environments(algorithm):
    model = quick(algorithm).learn(STEPS)
    loaded = algorithm.load(saved(model), demonstrations=model.demonstrations)
    with pytest.raises(ValueError, match="set_env"):
        loaded.learn(STEPS)
    loaded.set_env(Noise())
    assert learns(loaded)
    assert learns(algorithm.load(saved(model), make_vec_env(Noise, 4), demonstrations=model.demonstrations))


def test_load_takes_new_arguments_and_checks_them(algorithm):
    model = quick(algorithm).learn(STEPS)
    loaded = algorithm.load(saved(model), custom_objects={"learning_rate": 0.125}, state_coef=3.0)
    assert (loaded.lr_schedule(0.5), loaded.state_coef) == (0.125, 3.0)
    with pytest.raises(ValueError, match="`state_coef`"):
        algorithm.load(saved(model), state_coef=-1)


def test_set_parameters_carries_everything_and_cloning_does_not_undo_it(algorithm):
    trained, fresh = quick(algorithm).learn(STEPS), quick(algorithm, seed=1)
    fresh.set_parameters(trained.get_parameters())
    assert_same_state(fresh.learn(0), trained)


def test_a_saved_replay_buffer_lets_updates_resume_at_once(tmp_path):
    model = quick(ReplaySAIL, learning_starts=40, demonstrations=random_demonstrations(Noise())).learn(STEPS)
    model.save_replay_buffer(tmp_path / "buffer")
    empty, filled = (ReplaySAIL.load(saved(model), Noise(), demonstrations=model.demonstrations) for _ in range(2))
    filled.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_array_equal(filled.replay_buffer.observations, model.replay_buffer.observations)
    gained = [x.learn(16, reset_num_timesteps=False)._n_updates - model._n_updates for x in (empty, filled)]
    assert gained == [0, 2]


def test_torch_export_keeps_the_scaling(algorithm):
    class Actor(th.nn.Module):
        def __init__(self, policy):
            super().__init__()
            self.policy = policy

        def forward(self, observations):
            return self.policy(observations, deterministic=True)[0]

    model = quick(algorithm, SETUPS["scaled"][0]).learn(0)
    observations = th.tensor([[110.0, 150.0, 190.0]])
    exported = th.export.export(Actor(model.policy), (th.zeros(1, 3),)).module()
    expected = model.predict(observations.numpy(), deterministic=True)[0]
    np.testing.assert_allclose(exported(observations).detach(), expected, rtol=1e-6)
