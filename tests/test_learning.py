"""What the algorithms learn, on tasks that take seconds."""

import gymnasium as gym
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_sail import SAIL, Demonstrations, ReplaySAIL
from sb3_sail.common.nested import take
from sb3_sail.demonstrations import Episode
from sb3_sail.envs import gantry
from sb3_sail.heads import NeuralHead
from tests.toys import DictReach, FarBoundsReach, MultiDiscreteReach


def mean_return(model, env, n_episodes=20):
    return evaluate_policy(model, make_vec_env(env, 10, seed=1000), n_eval_episodes=n_episodes)[0]


def balance(observation):
    return int(observation @ [0.1, 0.5, 10, 2] > 0)


def cartpole_episodes(policy, n_episodes):
    return Demonstrations.record(policy, gym.make("CartPole-v1"), n_episodes, seed=0)


@pytest.mark.parametrize(
    ("algorithm", "env_class", "steps"),
    [
        (SAIL, DictReach, 30_000),
        (SAIL, MultiDiscreteReach, 30_000),
        (SAIL, FarBoundsReach, 30_000),
        (ReplaySAIL, DictReach, 12_000),
        (ReplaySAIL, FarBoundsReach, 12_000),
    ],
)
def test_states_alone_teach_it_to_reach_the_goal(algorithm, env_class, steps):
    env = env_class()
    demonstrations = Demonstrations.record(env.expert, env, 30, seed=0).without_actions()
    policy = "MultiInputPolicy" if env_class is DictReach else "MlpPolicy"
    model = algorithm(policy, make_vec_env(env_class, 8), demonstrations=demonstrations, seed=0)
    assert mean_return(model.learn(0), env_class) < 4
    assert mean_return(model.learn(steps), env_class) > 14  # The expert spends 17 of 20 steps at the goal.


def test_the_linear_head_solves_cartpole_from_states_alone():
    demonstrations = cartpole_episodes(balance, 1).without_actions()
    model = SAIL("MlpPolicy", make_vec_env("CartPole-v1", 16), demonstrations=demonstrations, head="linear", seed=0)
    assert mean_return(model.learn(60_000), "CartPole-v1") >= 475


def test_without_demonstrations_it_solves_cartpole_from_reward():
    with pytest.warns(UserWarning, match="reward alone"):
        model = SAIL("MlpPolicy", make_vec_env("CartPole-v1", 16), seed=0)
    assert mean_return(model.learn(60_000), "CartPole-v1") >= 475


@pytest.mark.parametrize(("algorithm", "steps"), [(SAIL, 20_000), (ReplaySAIL, 10_000)])
@pytest.mark.parametrize("with_actions", [True, False])
def test_a_bad_demonstrator_gives_an_equally_bad_learner(algorithm, steps, with_actions):
    always_left = cartpole_episodes(lambda _: 0, 5)
    demonstrations = always_left if with_actions else always_left.without_actions()
    model = algorithm("MlpPolicy", make_vec_env("CartPole-v1", 8), demonstrations=demonstrations, seed=0).learn(steps)
    # Pushing left falls in 8 to 11 steps. The sampled returns show it too: a random policy lasts 22.
    assert mean_return(model, "CartPole-v1") < 11
    assert sum(episode["r"] for episode in model.ep_info_buffer) / len(model.ep_info_buffer) < 12


@pytest.mark.parametrize(
    ("algorithm", "n_envs", "steps", "least"), [(SAIL, 16, 60_000, 0.8), (ReplaySAIL, 8, 30_000, 0.6)]
)
def test_on_new_goals_it_succeeds_far_more_often_than_its_clone(algorithm, n_envs, steps, least):
    demonstrations = Demonstrations.record(gantry.expert, "Gantry-v0", 5, seed=0)
    model = algorithm("MultiInputPolicy", make_vec_env("Gantry-v0", n_envs), demonstrations=demonstrations, seed=0)
    cloned = mean_return(model.learn(0), "Gantry-v0", 100)  # The reward is 1 for a success.
    assert mean_return(model.learn(steps), "Gantry-v0", 100) > max(least, cloned + 0.25)


class Contrary(NeuralHead):
    def state_gradient(self, demonstrated):
        return super().state_gradient(demonstrated).times(-1)


@pytest.mark.parametrize("sabotage", [{"state_coef": 0}, {"head": Contrary}], ids=["zeroed", "flipped"])
def test_that_gain_is_the_state_terms(sabotage):
    demonstrations = Demonstrations.record(gantry.expert, "Gantry-v0", 5, seed=0)
    arguments = {"demonstrations": demonstrations, "seed": 0, "keep_best": False, **sabotage}
    model = SAIL("MultiInputPolicy", make_vec_env("Gantry-v0", 16), **arguments)
    cloned = mean_return(model.learn(0), "Gantry-v0", 100)
    assert mean_return(model.learn(60_000), "Gantry-v0", 100) < max(0.8, cloned + 0.25)


def test_a_log_without_end_flags_teaches_the_same():
    episodes = Demonstrations.record(gantry.expert, "Gantry-v0", 5, seed=0)
    log = Demonstrations([Episode(take(episode.observations, slice(-1)), episode.actions) for episode in episodes])
    model = SAIL("MultiInputPolicy", make_vec_env("Gantry-v0", 16), demonstrations=log, seed=0, keep_best=False)
    assert mean_return(model.learn(60_000), "Gantry-v0", 100) > 0.8
