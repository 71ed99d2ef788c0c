"""A recording that does not fit its simulator is refused, with the cause."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_sail import SAIL, DemonstrationError, Demonstrations, ReplaySAIL
from sb3_sail.demonstrations import Episode
from tests.toys import Reach, quick

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def swing(seen):
    return np.array([2 * np.sin(3 * seen[0] + seen[2])])


def pendulum(dt=0.05, **body):
    env = gym.make("Pendulum-v1", max_episode_steps=round(10 / dt), **body)
    env.unwrapped.dt = dt
    return Demonstrations.record(swing, env, 4, seed=0)


def changed(demos, change):
    return Demonstrations([Episode(*change(episode.observations, episode.actions)) for episode in demos])


def first_steps(demos, env="Pendulum-v1", algorithm=SAIL, wrap=lambda env: env, **arguments):
    idle = {"n_steps": 256, "n_epochs": 1, "batch_size": 2048} if algorithm is SAIL else {"gradient_steps": 0}
    model = quick(algorithm, wrap(make_vec_env(env, 8)), demonstrations=demos, **idle | arguments)
    return model.learn(2048)


MISTAKES = {
    "shift=1": lambda seen, taken: (seen[1:], taken[:-1]),
    "VecNormalize": lambda seen, taken: ((seen - seen.mean(0)) / seen.std(0), taken),
    "never change": lambda seen, taken: (seen[-1:].repeat(len(seen), 0), taken),
}


@pytest.mark.parametrize("algorithm", [SAIL, ReplaySAIL])
@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named(algorithm, cause):
    with pytest.raises(DemonstrationError, match=cause):
        first_steps(changed(pendulum(), MISTAKES[cause]), algorithm=algorithm)


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize, lambda env: VecFrameStack(env, 3)])
def test_the_remedies_are_found_and_work_also_under_wrappers(wrap):
    for demos, remedy in ((changed(pendulum(), MISTAKES["shift=1"]), "shift=1"), (pendulum(dt=0.05 / 4), "stride=4")):
        with pytest.raises(DemonstrationError, match=remedy):
            first_steps(demos, wrap=wrap)
        name, value = remedy.split("=")
        assert first_steps(Demonstrations.load(demos, **{name: int(value)}), wrap=wrap).num_timesteps == 2048


def test_states_alone_show_a_wrong_rate_too():
    with pytest.raises(DemonstrationError, match="stride=4"):
        first_steps(pendulum(dt=0.05 / 4).without_actions())


@pytest.mark.parametrize("gravity", [3.0, 20.0])
def test_states_of_another_body_are_no_mistake(gravity):
    assert first_steps(pendulum(g=gravity).without_actions()).num_timesteps == 2048


def test_the_check_takes_no_steps_of_its_own_and_can_be_turned_off():
    class Counting(gym.Wrapper):
        n_steps = 0

        def step(self, action):
            Counting.n_steps += 1
            return super().step(action)

    first_steps(pendulum(), lambda: Counting(gym.make("Pendulum-v1")))
    assert Counting.n_steps == 2048
    assert first_steps(changed(pendulum(), MISTAKES["shift=1"]), check_fit=False).num_timesteps == 2048


def test_a_change_of_scale_that_keeps_every_law_is_doubted():
    demos = Demonstrations.record(lambda seen: int(seen[2] + 0.5 * seen[3] > 0), "CartPole-v1", 2, seed=0)
    with pytest.warns(UserWarning, match="no episode begins as the simulator's do"):
        first_steps(changed(demos, lambda seen, taken: (seen + np.float32([5, 0, 0, 0]), taken)), "CartPole-v1")


class Filmed(Reach):
    observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)

    def observe(self):
        frame = np.zeros((8, 8, 3), np.uint8)
        frame[:3, :, 2] = 200  # The sky.
        frame[5, int(np.clip(4 + 3 * self.position[0], 0, 7))] = 255
        return frame


@pytest.mark.parametrize(("axes", "cause"), [((), None), (1, "upside down"), (3, "BGR")])
def test_frames_that_are_turned_are_named(axes, cause):
    env = Filmed()
    demos = changed(Demonstrations.record(env.expert, env, 3, seed=0), lambda seen, taken: (np.flip(seen, axes), taken))
    if cause is None:
        assert first_steps(demos, Filmed).num_timesteps == 2048
    else:
        with pytest.raises(DemonstrationError, match=cause):
            first_steps(demos, Filmed)


@pytest.mark.parametrize("seed", range(3))
def test_a_slippery_grid_raises_no_alarm(seed):
    best = [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]
    demos = Demonstrations.record(lambda seen: best[seen], "FrozenLake-v1", 20, seed=seed)
    assert first_steps(demos, "FrozenLake-v1", seed=seed).num_timesteps == 2048


def test_a_normaliser_that_still_drifts_raises_no_alarm():
    assert first_steps("bundled:hopper-fast", "Hopper-v5", wrap=VecNormalize, pretrain_steps=0).num_timesteps == 2048


def test_other_demonstrations_of_the_same_size_are_checked_again():
    model = first_steps(pendulum())
    model.demonstrations = changed(pendulum(), MISTAKES["never change"])
    with pytest.raises(DemonstrationError, match="never change"):
        model.learn(2048)
