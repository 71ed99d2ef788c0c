import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from sb3_sail.envs import racetrack
from sb3_sail.envs.noise import NoisyActions
from sb3_sail.envs.racetrack import Car, outcomes
from tests.toys import FarBoundsReach

KEEP, RIGHT, LEFT, UP, DOWN = range(5)


def test_the_racetrack_is_a_gymnasium_environment_that_draws_the_car():
    env = gym.make("Racetrack-v0", render_mode="rgb_array")
    check_env(env.unwrapped)
    assert env.spec.max_episode_steps == 500
    assert env.reset(seed=0)[0].tolist() == [1, 6, 2, 2]
    rows, columns = np.nonzero((env.render() == racetrack.CAR).all(-1))
    assert set(rows // racetrack.CELL_PIXELS) == {2} and set(columns // racetrack.CELL_PIXELS) == {1}


@pytest.mark.parametrize(
    ("car", "action", "grip", "reached", "reward", "finished"),
    [
        (Car(5, 6, 1, 0), RIGHT, 0.9, Car(6, 6, 2, 0), 0, False),
        (Car(5, 6, 2, 0), UP, 0.2, Car(7, 6, 2, 1), 0, False),
        (Car(32, 1, 2, 0), RIGHT, 0.2, Car(32, 1, 2, 0), -0.1, False),
        (Car(5, 6, 0, -1), LEFT, 0.9, Car(5, 5, -1, -1), -0.1, False),
        (Car(2, 5, 0, 1), KEEP, 0.9, Car(2, 6, 0, 1), 5, True),
        (Car(2, 6, 0, -1), DOWN, 0.9, Car(2, 5, 0, -2), -5, False),
    ],
)
def test_the_racetracks_rules(car, action, grip, reached, reward, finished):
    success, failure = outcomes(car, action)
    assert success == (grip, reached, reward, finished)
    assert failure == (1 - grip, reached._replace(vx=car.vx, vy=car.vy), reward, finished)


def test_value_iteration_predicts_the_experts_sampled_return():
    values = racetrack.optimal_action_values()
    env, expert, returns = gym.make("Racetrack-v0"), racetrack.RacetrackExpert(), []
    for seed in range(500):
        observation, finished, rewards = env.reset(seed=seed)[0], False, []
        while not finished:
            observation, reward, finished, cut_off, _ = env.step(expert(observation))
            rewards.append(reward)
            assert not cut_off
        returns.append(rewards @ 0.99 ** np.arange(len(rewards)))
    assert np.mean(returns) == pytest.approx(values[racetrack.START.observation].max(), abs=0.03)
    assert np.mean(returns) > 4


def test_action_noise_is_a_share_of_the_range_and_stays_in_bounds():
    env = NoisyActions(FarBoundsReach(), 0.1)
    env.reset(seed=0)
    actions = np.array([env.action(np.array([2000, -0.001])) for _ in range(2000)])
    assert actions[:, 0].std() == pytest.approx(100, rel=0.05)
    assert all(map(env.action_space.contains, actions)) and actions[:, 1].min() < -0.0012
    with pytest.raises(ValueError, match="bounded Box"):
        NoisyActions(gym.make("CartPole-v1"), 0.1)
