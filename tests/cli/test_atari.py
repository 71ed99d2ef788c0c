from functools import cache

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import FireResetEnv, NoopResetEnv

from sb3_sail import SAIL, Demonstrations
from sb3_sail.envs import atari
from sb3_sail.envs.atari import make_atari, make_atari_vec
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.settings import TrainSettings
from sb3_sail.experiments.tasks import Task

SMALL_CNN = "import:sb3_sail.cnn.SmallCNN"
NOOP, FIRE = 0, 1


def play(env, action):
    """Hold one action for a whole episode. Return the rewards, and whether the game was over."""
    env.reset(seed=0)
    rewards, terminated, truncated = [], False, False
    while not (terminated or truncated):
        _, reward, terminated, truncated, _ = env.step(action)
        rewards.append(reward)
    return rewards, terminated


@pytest.mark.parametrize("env_id", ["PongNoFrameskip-v4", "ALE/Pong-v5", "ale_py:Pong-v4"])
def test_a_step_is_four_console_frames_under_any_id(env_id):
    env = Task(env_id).make_env()
    observation, _ = env.reset(seed=0)
    before = env.unwrapped.ale.getEpisodeFrameNumber()
    env.step(NOOP)
    assert env.unwrapped.ale.getEpisodeFrameNumber() - before == 4
    assert (observation.shape, observation.dtype) == ((84, 84, 1), np.uint8)


def test_skipping_frames_twice_is_refused():
    with pytest.raises(UsageError, match="frameskip=1"):
        Task("ALE/Pong-v5", {"frameskip": 4}).make_env()


def test_a_player_who_never_serves_still_plays_a_whole_game():
    env = make_atari("BreakoutNoFrameskip-v4")
    rewards, terminated = play(env, NOOP)
    assert terminated and env.unwrapped.ale.lives() == 0
    assert len(rewards) < 1000


def test_games_start_in_different_places_and_a_seed_repeats_its_own():
    env = make_atari("BreakoutNoFrameskip-v4")
    paddles = [env.reset(seed=seed)[0][74:80].tobytes() for seed in [*range(8), 0]]
    assert len(set(paddles)) >= 6
    assert paddles[0] == paddles[-1]


def test_a_game_that_makes_no_progress_is_cut_off():
    env = make_atari("BreakoutNoFrameskip-v4")
    env.serve_after, env.cut_off_after = 10**9, 150
    rewards, terminated = play(env, NOOP)
    assert not terminated and env.unwrapped.ale.lives() == 4
    assert 150 < len(rewards) < 300


def test_rewards_are_the_games_own_score():
    rewards, _ = play(make_atari("SpaceInvadersNoFrameskip-v4", max_num_frames_per_episode=1000), FIRE)
    assert max(rewards) >= 5


def test_record_train_evaluate_and_plot_share_the_pipeline(command, quick):
    limit = {"max_num_frames_per_episode": 120}
    Demonstrations.record(lambda _: 2, make_atari("ALE/Pong-v5", **limit), 1, seed=0).save("pong.npz")
    small = "--set pretrain_steps=2 --set n_steps=8 --set batch_size=16 --eval-episodes 1"
    short = "--env-arg max_num_frames_per_episode=120"
    command(f"train --env ALE/Pong-v5 {short} --demos pong.npz --steps 16 {quick} {small} --out run")
    assert SAIL.load("run/model.zip").observation_space.shape == (4, 84, 84)
    command("evaluate run --episodes 1 --video pong.mp4")
    command("record --model run --out again.npz")
    assert Demonstrations.load("again.npz")[0].observations.shape[1:] == (84, 84, 1)
    command("inspect run --plot pong.png")


@pytest.mark.parametrize(
    ("frame_stack", "arguments", "kept"),
    [
        (None, {"policy_kwargs": {"features_extractor_class": SMALL_CNN}}, {"ratio_input", "freeze_convolutions"}),
        (None, {"policy_kwargs": {"features_extractor_class": "import:my_networks.Wide"}}, {"ratio_input"}),
        (None, {"pretrain_steps": 0}, {"ratio_input"}),
        (1, {}, {"freeze_convolutions"}),
        (1, {"ratio_input": "motion"}, {"ratio_input", "freeze_convolutions"}),
    ],
)
def test_the_preset_leaves_out_what_the_users_network_or_frames_cannot_do(frame_stack, arguments, kept):
    settings = TrainSettings(Task("ALE/Pong-v5", frame_stack=frame_stack), None, algo_kwargs=arguments)
    completed = settings.with_preset(random_game("Riverraid"))
    assert completed.algo_kwargs.keys() & {"ratio_input", "freeze_convolutions"} == kept


@cache
def random_game(game):
    env = make_atari(f"ALE/{game}-v5", max_num_frames_per_episode=2400)
    env.action_space.seed(0)
    return Demonstrations.record(lambda _: env.action_space.sample(), env, 1, seed=0)


@pytest.mark.parametrize(
    ("settings", "extractor"),
    [
        ({}, "SpriteFeatures"),
        ({"task": Task("ALE/Riverraid-v5")}, "SmallCNN"),
        ({"algo_kwargs": {"policy_kwargs": {"net_arch": [32]}, "state_coef": 0}}, "SpriteFeatures"),
        ({"algo_kwargs": {"ratio_input": "features"}}, "SmallCNN"),
        ({"algo_kwargs": {"freeze_convolutions": False}}, "SmallCNN"),
        ({"algo_kwargs": {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 64}}}}, "SmallCNN"),
        ({"algo_kwargs": {"reward_coef": 1}}, "SmallCNN"),
        ({"algo_kwargs": {"pretrain_steps": 0}}, "SmallCNN"),
        ({"task": Task("ALE/Pong-v5", frame_stack=1)}, "SmallCNN"),
    ],
)
def test_the_preset_tracks_a_ball_unless_there_is_none_or_the_settings_need_a_cnn(settings, extractor):
    settings = TrainSettings(**{"task": Task("ALE/Pong-v5"), "demonstrations": None} | settings)
    completed = settings.with_preset(random_game(settings.task.env_id[4:-3]))
    assert completed.algo_kwargs["policy_kwargs"]["features_extractor_class"].endswith(extractor)
    assert completed.algo_kwargs["action_coef"] == {"SpriteFeatures": 0.05, "SmallCNN": 0.5}[extractor]


@pytest.mark.parametrize(("flag", "is_frozen"), [("", True), ("--states-only", False)])
def test_convolutions_that_nothing_has_cloned_are_not_frozen(command, quick, flag, is_frozen):
    Demonstrations.record(lambda _: 2, make_atari("ALE/Pong-v5", max_num_frames_per_episode=120), 1).save("pong.npz")
    small = "--set pretrain_steps=1 --eval-episodes 1 --env-arg max_num_frames_per_episode=120"
    cnn = f"--set policy_kwargs.features_extractor_class={SMALL_CNN}"
    command(f"train --env ALE/Pong-v5 --demos pong.npz {flag} --steps 0 {quick} {small} {cnn} --out run")
    assert SAIL.load("run/model.zip").freeze_convolutions == is_frozen


@pytest.mark.parametrize("game", ["Pong", "Freeway", "Carnival"])  # Carnival's screen is taller.
def test_the_threaded_emulator_shows_the_frames_that_are_recorded(game, monkeypatch):
    # Without their random starts, both play the same game.
    monkeypatch.setattr(atari, "RANDOM_START_STEPS", 0)
    monkeypatch.setattr(NoopResetEnv, "reset", gym.Wrapper.reset)
    monkeypatch.setattr(FireResetEnv, "reset", gym.Wrapper.reset)
    env_id, actions = f"{game}NoFrameskip-v4", np.random.default_rng(0).integers(3, size=40)
    single, games = make_atari(env_id), make_atari_vec(env_id, 1, n_threads=1, noop_max=0, use_fire_reset=False)
    single.reset(seed=0)
    games.seed(0)
    games.reset()
    recorded = np.array([single.step(action)[0][..., 0] for action in actions])
    stacks = np.array([games.step(action[None])[0][0] for action in actions])
    np.testing.assert_array_equal(stacks[:, -1], recorded)
    np.testing.assert_array_equal(stacks[-1], recorded[-4:])


def test_the_threaded_emulator_takes_any_seed_that_sb3_draws():
    games = make_atari_vec("ALE/Pong-v5", 2, n_threads=1)
    for seed in (2**31 - 1, 2**32 - 2):
        games.seed(seed)
        assert games.reset().shape == (2, 4, 84, 84)


@pytest.mark.parametrize("wrappers", [(), ("gymnasium.wrappers.ClipReward={max_reward: 1}",)])
@pytest.mark.parametrize(("game", "n_terminal", "n_cut_off"), [("Breakout", 5, 0), ("Pong", 0, 1), ("Surround", 0, 1)])
def test_in_training_only_a_lost_life_is_terminal(game, n_terminal, n_cut_off, wrappers):
    games, endings = Task(f"ALE/{game}-v5", wrappers=wrappers).make_training_env(1, 0, None, 1), []
    games.reset()
    while not any("episode" in info for info in endings):
        _, _, (done,), (info,) = games.step(np.array([FIRE]))
        endings += [info] if done else []
    is_cut_off = [info.get("TimeLimit.truncated", False) for info in endings]
    assert (is_cut_off.count(False), is_cut_off.count(True)) == (n_terminal, n_cut_off)
    assert all(info["terminal_observation"].shape == games.observation_space.shape for info in endings)


def test_single_frames_fit_a_vector_environment_that_stacks_by_itself():
    shown = random_game("Pong")
    model = SAIL("CnnPolicy", gym.make_vec("ALE/Pong-v5", 2), demonstrations=shown)
    stack = model.comparison.demonstrations.observations(np.array([50]))[0]
    np.testing.assert_array_equal(stack, shown[0].observations[47:51, ..., 0])
