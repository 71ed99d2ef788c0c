import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pygame
import pytest
from sb3_contrib import MaskablePPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_sail import Demonstrations
from sb3_sail.demonstrations import recording
from sb3_sail.experiments.evaluation import EVALUATION_SEED
from sb3_sail.experiments.run_folder import RunFolder
from tests.demonstrations.test_recording import Clock

SMALL = {"buffer_size": 10}


def assert_same_episodes(path, expected):
    for found, wanted in zip(Demonstrations.load(path), expected, strict=True):
        np.testing.assert_allclose(found.actions, wanted.actions, atol=1e-6)
        np.testing.assert_allclose(found.observations, wanted.observations, atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "env_id", "arguments"),
    [
        (PPO, "Line-v0", {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (A2C, "CartPole-v1", {}),
        (SAC, "Line-v0", SMALL),
        (TD3, "Line-v0", SMALL),
        (DQN, "CartPole-v1", SMALL),
    ],
)
def test_any_sb3_model_is_recorded_without_naming_its_algorithm(command, toy_envs, algorithm, env_id, arguments):
    model = algorithm("MlpPolicy", env_id, seed=0, device="cpu", **arguments)
    model.save("model")
    command(f"record --model model.zip --env {env_id} --episodes 2 --seed 4 --out out.npz")
    assert_same_episodes("out.npz", Demonstrations.record(model, env_id, 2, seed=4))


def test_a_maskable_model_is_recorded_with_its_masks_until_it_is_cut_off(command, monkeypatch):
    monkeypatch.setitem(gym.registry, "Clock-v0", gym.envs.registration.EnvSpec("Clock-v0", Clock))
    monkeypatch.setattr(recording, "FALLBACK_TIME_LIMIT", 4)
    MaskablePPO("MlpPolicy", "Clock-v0", device="cpu").save("model")
    assert "no time limit" in command("record --model model.zip --env Clock-v0 --episodes 2 --out out.npz").err
    assert [episode.actions.tolist() for episode in Demonstrations.load("out.npz")] == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize("order", ["unstacked", "normalise first", "stack first"])
def test_a_model_acts_under_its_statistics(command, refused, toy_envs, order):
    env = make_vec_env("Line-v0", seed=0)
    env = VecNormalize(VecFrameStack(env, 2) if order == "stack first" else env, clip_obs=1.5)
    env = VecFrameStack(env, 2) if order == "normalise first" else env
    model = PPO("MlpPolicy", env, n_steps=16, batch_size=16, n_epochs=1, seed=0).learn(16)
    model.save("model")
    model.get_vec_normalize_env().save("stats.pkl")
    line = "record --model model --env Line-v0 --vec-normalize stats.pkl --trusted --out out.npz"
    if order != "unstacked":
        assert "(4,)" in refused(line)
        line += " --frame-stack 2"
    command(line)
    assert_same_episodes("out.npz", Demonstrations.record(model, env, 1, seed=0))


def test_statistics_are_not_unpickled_unless_trusted(refused):
    class Trap:
        def __reduce__(self):
            return Path("sprung").touch, ()

    PPO("MlpPolicy", "CartPole-v1").save("model")
    Path("stats.pkl").write_bytes(pickle.dumps(Trap()))
    line = "record --model model.zip --env CartPole-v1 --vec-normalize stats.pkl --out out.npz"
    assert "--trusted" in refused(line)
    assert not Path("sprung").exists()
    assert "not a VecNormalize" in refused(f"{line} --trusted")
    assert Path("sprung").exists()


def test_a_function_is_recorded_under_a_wrapper(command, toy_envs):
    wrapped = "--env Line-v0 --env-arg as_dict=true --wrapper gymnasium.wrappers.FlattenObservation"
    command(f"record --model toy_envs:walk_home {wrapped} --episodes 2 --out out.npz")
    for episode in Demonstrations.load("out.npz"):
        assert episode.observations.shape == (11, 4)
        assert episode.actions[:, 0].tolist() == np.where(episode.observations[:-1, 0] > 50, -0.5, 0.5).tolist()
    assert command(f"inspect out.npz {wrapped} --json").json["fits"] == "Line-v0"


def test_a_run_is_recorded_as_it_was_evaluated(command, line_run):
    command(f"record --model {line_run} --seed {EVALUATION_SEED} --out run.npz")
    (episode,) = recorded = Demonstrations.load("run.npz")
    assert episode.rewards.sum() == pytest.approx(RunFolder(line_run).evaluations()[-1]["returns"][0], abs=1e-4)
    files = f"--model {line_run}/model.zip --vec-normalize {line_run}/normalization.npz"
    command(f"record {files} --env Line-v0 --seed {EVALUATION_SEED} --out zip.npz")
    assert_same_episodes("zip.npz", recorded)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env CartPole-v1", "either --model or --keyboard"),
        ("--model model.zip", "needs --env"),
        ("--model model.zip --env Acrobot-v1", "Box(4,)"),
        ("--model missing.zip --env CartPole-v1", "no model at missing.zip"),
        ("--model taken.npz --env CartPole-v1", "Stable-Baselines3 model"),
        ("--model model.zip --env CartPole-v1 --out taken.npz", "--overwrite"),
        ("--model model.zip --env CartPole-v1 --out out.csv", ".npz"),
        ("--model model.zip --env CartPole-v1 --fps 3", "--fps cannot"),
        ("--model math:nothing --env CartPole-v1", "cannot import 'math:nothing'"),
        ("--model math:pi --env CartPole-v1", "not a function"),
        ("--model numpy:abs --env CartPole-v1", "not an action of Discrete(2)"),
        ("--model numpy:argmax --env CartPole-v1 --stochastic", "with a function"),
        ("--keyboard --env CartPole-v1 --key left=7", "not an action"),
        ("--keyboard --env CartPole-v1 --key left=0.5", "not an action"),
        ("--keyboard --env CartPole-v1 --key lefty=0", "unknown key"),
        ("--keyboard --env FrozenLake-v1", "no default keys"),
    ],
)
def test_mistakes(refused, flags, cause):
    PPO("MlpPolicy", "CartPole-v1").save("model")
    Path("taken.npz").write_text("mine")
    assert cause in refused(f"record --out out.npz {flags}")
    assert Path("taken.npz").read_text() == "mine" and not Path("out.npz").exists()


@pytest.fixture
def player(monkeypatch):
    """Script the keyboard: a list of (event type, key) for each frame."""

    def script(*frames):
        remaining, real_events = list(frames), pygame.event.get

        def events():
            scripted = remaining.pop(0) if remaining else []
            return [*real_events(), *(pygame.event.Event(kind, key=key) for kind, key in scripted)]

        monkeypatch.setattr(pygame.event, "get", events)

    return script


def test_keyboard_episodes_replay_exactly(command, player):
    player([], [], [(pygame.KEYDOWN, pygame.K_RIGHT)])
    command("record --keyboard --env CartPole-v1 --episodes 2 --seed 7 --fps 1000 --out out.npz")
    env = gym.make("CartPole-v1")
    episodes = Demonstrations.load("out.npz")
    assert len(episodes) == 2
    for index, episode in enumerate(episodes):
        assert episode.terminated and set(episode.actions.tolist()) == {1}
        replayed = [env.reset(seed=7 + index)[0], *(env.step(1)[0] for _ in episode.actions)]
        np.testing.assert_array_equal(episode.observations, replayed)


@pytest.mark.parametrize(
    ("flags", "key", "actions"),
    [
        ("--env Pendulum-v1", pygame.K_LEFT, [[0], [2], [2]]),
        ("--env MountainCar-v0 --key none=1 --key a=0", pygame.K_a, [1, 0, 0]),
        ("--env PongNoFrameskip-v4", pygame.K_d, [0, 2, 2]),
    ],
)
def test_escape_keeps_what_was_played(command, player, flags, key, actions):
    player([], [(pygame.KEYDOWN, key)], [], [(pygame.KEYDOWN, pygame.K_ESCAPE)])
    command(f"record --keyboard {flags} --fps 1000 --out out.npz")
    (episode,) = Demonstrations.load("out.npz")
    assert episode.actions.tolist() == actions and not episode.terminated
    command(f"inspect out.npz {' '.join(flags.split()[:2])}")
