"""Environments and models small enough to train in a fraction of a second."""

import io
from copy import deepcopy

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger

from sb3_sail import SAIL, Demonstrations, ReplaySAIL
from sb3_sail.imitation.action_term import ActionTerm
from sb3_sail.imitation.features import Features

VECTOR = spaces.Box(-1, 1, (3,))
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
TORQUE = spaces.Box(-2, 2, (2,))
STEPS = 64
# Too short a run to judge a policy would keep the clone.
LATEST = {"keep_best": False, "average_last": 0.0, "learning_rate": 1e-3}
QUICK = {
    SAIL: {"n_steps": 32, "batch_size": 16, "n_epochs": 2, "pretrain_steps": 5, **LATEST},
    ReplaySAIL: {
        "buffer_size": 500,
        "learning_starts": 8,
        "critic_warm_up": 2,
        "batch_size": 16,
        "pretrain_steps": 5,
        **LATEST,
    },
}


class Noise(gym.Env):
    """Shows random observations from any space, and checks the actions. Episodes alternate in how they end."""

    def __init__(self, observation_space=VECTOR, action_space=TORQUE, pay=1.0):
        self.observation_space, self.action_space = deepcopy(observation_space), deepcopy(action_space)
        self.pay, self.n_episodes = pay, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.n_steps, self.n_episodes = 0, self.n_episodes + 1
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action).astype(self.action_space.dtype)), action
        self.n_steps += 1
        ended, falls = self.n_steps == 7, self.n_episodes % 2 == 0
        reward = self.pay * float(np.sum(action))
        return self.observation_space.sample(), reward, ended and falls, ended and not falls, {}


class Counter(Noise):
    """Shows the number of steps taken in the episode."""

    def reset(self, **kwargs):
        return 0 * super().reset(**kwargs)[0], {}

    def step(self, action):
        _, *rest = super().step(action)
        return np.full(3, self.n_steps, np.float32), *rest


class Reach(gym.Env):
    """Move a point to a goal. The reward is 1 for each step spent near it."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal, self.n_steps = np.zeros(2), self.np_random.uniform(-1, 1, 2), 0
        return self.observe(), {}

    def step(self, action):
        self.position = self.position + 0.2 * self.velocity(action)
        self.n_steps += 1
        return self.observe(), float(abs(self.goal - self.position).max() < 0.2), False, self.n_steps == 20, {}

    def observe(self):
        return np.concatenate([self.position, self.goal - self.position], dtype=np.float32)

    def velocity(self, action):
        return action

    def expert(self, _):
        return np.clip(5 * (self.goal - self.position), -1, 1)


class DictReach(Reach):
    observation_space = spaces.Dict(position=spaces.Box(-9, 9, (2,)), offset=spaces.Box(-9, 9, (2,)))

    def observe(self):
        return dict(zip(("position", "offset"), super().observe().reshape(2, 2), strict=True))


class MultiDiscreteReach(Reach):
    action_space = spaces.MultiDiscrete([3, 3])

    def velocity(self, action):
        return action - 1

    def expert(self, observation):
        return super().expert(observation).round() + 1


class FarBoundsReach(Reach):
    action_space = spaces.Box(np.float32([1000, -0.003]), np.float32([3000, -0.001]))

    def velocity(self, action):
        return (action - [2000, -0.002]) / [1000, 0.001]

    def expert(self, observation):
        return super().expert(observation) * [1000, 0.001] + [2000, -0.002]


def random_demonstrations(env):
    actions = deepcopy(env.action_space)
    actions.seed(0)
    return Demonstrations.record(lambda _: actions.sample(), env, 3, seed=0)


def quick(algorithm, env=None, policy="MlpPolicy", **kwargs):
    """A model that clones a few random episodes, and makes a few updates within STEPS."""
    env = Noise() if env is None else env
    if "demonstrations" not in kwargs:
        kwargs["demonstrations"] = random_demonstrations(env)
    return algorithm(policy, env, **{"seed": 0, "device": "cpu", **QUICK[algorithm], **kwargs})


def weights(module):
    return th.nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def learns(model, steps=STEPS):
    """Whether the steps after cloning bring the policy nearer to the demonstrated actions, when those weigh most."""

    def action_loss():
        with th.random.fork_rng(), th.no_grad():
            th.manual_seed(0)
            term = ActionTerm(Features(model.policy, model.comparison.demonstrations))
            return sum(term.loss(model.policy) for _ in range(4))

    model.learn(0).action_coef = 100.0
    cloned = action_loss()
    model.learn(steps)
    return bool(action_loss() < cloned)


class Log(KVWriter):
    """Keeps what a model logs."""

    def __init__(self, model):
        self.rows = []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(dict(key_values))

    def __getitem__(self, key):
        return [row[key] for row in self.rows if key in row]


def reacher(algorithm, n_envs=4, **arguments):
    """A quick model of ``Reach``, with the guard on."""
    env = Reach()
    arguments = {"demonstrations": Demonstrations.record(env.expert, env, 10, seed=0), "keep_best": True} | arguments
    return quick(algorithm, make_vec_env(Reach, n_envs), **arguments)


def seldom(algorithm):
    """Arguments for few updates in many steps."""
    return {"n_steps": 96, "batch_size": 96} if algorithm is SAIL else {"train_freq": 96, "gradient_steps": 16}


def reloaded(model, **arguments):
    model.save(file := io.BytesIO())
    return type(model).load(io.BytesIO(file.getvalue()), device="cpu", **arguments)
