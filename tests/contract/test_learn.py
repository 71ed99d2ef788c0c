import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_sail import SAIL, ReplaySAIL
from sb3_sail.replay_sail.sampling import sample_runs
from tests.toys import IMAGE, STEPS, Counter, Log, Noise, learns, quick, random_demonstrations, weights


class Events(callbacks.BaseCallback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def _on_training_start(self):
        self.seen.append("training start")

    def _on_rollout_start(self):
        self.seen.append("rollout start")

    def _on_step(self):
        self.seen.append("step")
        assert {"self", "env", "actions", "new_obs", "rewards", "dones", "infos"} <= set(self.locals)
        return True

    def _on_rollout_end(self):
        self.seen.append("rollout end")

    def _on_training_end(self):
        self.seen.append("training end")


class Broken(Noise):
    def __init__(self, part, step):
        super().__init__()
        self.part, self.step_to_break = part, step

    def step(self, action):
        result = list(super().step(action))
        if (self.n_episodes, self.n_steps) == (7, self.step_to_break):
            result[self.part] *= np.nan
        return tuple(result)


def test_callbacks_come_in_order(algorithm):
    events = Events()
    model = quick(algorithm, **({"n_steps": 2} if algorithm is SAIL else {"train_freq": 2}))
    assert model.learn(4, events, log_interval=None) is model
    assert events.seen == ["training start", *["rollout start", "step", "step", "rollout end"] * 2, "training end"]


def test_a_callback_that_returns_false_stops_it_and_it_can_go_on(algorithm):
    model = quick(algorithm)
    assert model.learn(1000, lambda *_: model.num_timesteps < 40).num_timesteps == 40
    assert model.learn(STEPS, reset_num_timesteps=False).num_timesteps == 40 + STEPS
    assert model.learn(STEPS).num_timesteps == STEPS


def test_without_the_guard_the_policy_is_the_running_mean_of_the_learners_weights(algorithm):
    pace = {"n_steps": 16} if algorithm is SAIL else {"train_freq": 16, "gradient_steps": 4}
    model = quick(algorithm, **pace, average_last=0.5).learn(0)
    expected = weights(model.policy)
    for steps in range(16, 129, 16):
        expected.lerp_(weights(model.learn(16, reset_num_timesteps=False).learner), 16 / (16 + steps / 4))
    th.testing.assert_close(weights(model.policy), expected)
    assert not th.allclose(weights(model.learner), expected)


def test_sb3s_own_callbacks(algorithm, tmp_path):
    stop = callbacks.StopTrainingOnRewardThreshold(-np.inf)
    evaluation = callbacks.EvalCallback(Monitor(Noise()), stop, eval_freq=50, best_model_save_path=tmp_path, verbose=0)
    model = quick(algorithm).learn(1000, [evaluation, callbacks.CheckpointCallback(20, tmp_path)])
    assert model.num_timesteps == 50
    assert algorithm.load(tmp_path / "rl_model_40_steps").num_timesteps == 40
    assert th.equal(weights(algorithm.load(tmp_path / "best_model", device="cpu").policy), weights(model.policy))
    assert model.learn(1000, callbacks.StopTrainingOnMaxEpisodes(3)).num_timesteps == 21


def test_cloning_runs_once_with_a_progress_bar_of_its_own(algorithm, capsys):
    model = quick(algorithm)
    fresh = weights(model.policy)
    cloned = weights(model.learn(0, progress_bar=True).policy)
    assert "Cloning" in capsys.readouterr().err
    assert model.num_timesteps == 0 and not th.equal(cloned, fresh)
    assert th.equal(weights(model.learn(0).policy), cloned)


def test_tensorboard_has_every_figure_on_one_axis(algorithm, tmp_path):
    model = quick(algorithm, tensorboard_log=tmp_path, reward_coef=0.1, weight_decay=1e-3)
    model.learn(2 * STEPS, log_interval=1, tb_log_name="mine")
    model.logger.close()
    events = EventAccumulator(str(tmp_path / "mine_1")).Reload()
    expected = """
        rollout/ep_rew_mean rollout/ep_len_mean time/fps train/learning_rate train/std train/loss
        sail/action_loss sail/state_loss sail/reward_loss sail/prior_loss sail/td_error sail/ratio_accuracy
        sail/action_gradient_norm sail/state_gradient_norm sail/reward_gradient_norm sail/prior_gradient_norm
        sail/gradient_cosine sail/demonstration_distance
    """
    expected = expected.split()
    if algorithm is SAIL:
        expected += [f"train/{name}" for name in ("approx_kl", "clip_fraction", "entropy_loss", "policy_gradient_loss")]
    assert set(expected) <= set(events.Tags()["scalars"])
    last = events.Scalars("time/fps")[-1].step
    for tag in expected:
        assert all(np.isfinite(event.value) for event in events.Scalars(tag)), tag
        # ReplaySAIL works out its costlier figures less often than this run is long.
        assert (last - 32 if algorithm is SAIL else 1) <= events.Scalars(tag)[-1].step <= 2 * STEPS, tag
    assert events.Scalars("sail/action_loss")[0].step == 0


def test_log_interval_none_logs_nothing_after_cloning(algorithm):
    model = quick(algorithm)
    log = Log(model)
    model.learn(STEPS, log_interval=None)
    assert [set(row) for row in log.rows] == [{"sail/action_loss"}]


def test_a_rollout_keeps_last_observations_and_tells_time_limits_from_terminations():
    model = quick(SAIL, Counter(), demonstrations=None, reward_coef=1).learn(32)
    rollout = model._read_rollout()
    assert rollout.observations[rollout.after[:, 0], 0].tolist() == [step % 7 + 1 for step in range(32)]
    assert rollout.done[:, 0].nonzero().flatten().tolist() == [6, 13, 20, 27]
    assert rollout.terminal[rollout.after[:, 0]].nonzero().flatten().tolist() == [13, 27]
    # PPO would add a value estimate at each time limit.
    paid = model.rollout_buffer.actions.clip(-2, 2).sum(-1)
    np.testing.assert_allclose(model.rollout_buffer.rewards, paid, rtol=1e-5)


@pytest.mark.parametrize("buffer_size", [17, 500])
def test_replayed_runs_stop_at_episode_ends_resets_and_the_newest_step(buffer_size):
    model = quick(ReplaySAIL, Counter(), demonstrations=None, reward_coef=1, buffer_size=buffer_size)
    model.learn(17).learn(10)  # Episodes of 7 (cut off), 7 (terminated), 3 (reset), 7 (terminated), 3 (unfinished).
    runs = sample_runs(model.replay_buffer, 2000, 3, None)
    reached = runs.reached[:, 0].view(3, -1)
    assert th.equal(reached[runs.valid], (runs.observations[:, 0] + th.arange(1, 4)[:, None])[runs.valid])
    assert set(reached[runs.valid & runs.terminal].tolist()) == {7}
    assert (runs.valid & ~runs.terminal & (reached == 7)).any() == (buffer_size == 500)
    assert set(runs.valid.sum(0).tolist()) == {1, 2, 3}


def test_the_seed_decides_the_weights(algorithm):
    first, again, other = (weights(quick(algorithm, seed=seed).learn(STEPS).policy) for seed in (1, 1, 2))
    assert th.equal(first, again) and not th.equal(first, other)


def test_two_models_do_not_affect_each_other_or_their_demonstrations(algorithm):
    shared = random_demonstrations(Noise(action_space=spaces.Box(-3, 3, (2,))))
    copies = [(episode.observations.copy(), episode.actions.copy()) for episode in shared]
    with pytest.warns(UserWarning, match="clipped"):
        alone = quick(algorithm, demonstrations=shared).learn(STEPS).learn(STEPS)
        first, second = (quick(algorithm, demonstrations=shared, seed=seed) for seed in (0, 1))
    for _ in range(2):
        second.learn(STEPS)
        first.learn(STEPS)
    assert th.equal(weights(first.policy), weights(alone.policy))
    for episode, (observations, actions) in zip(shared, copies, strict=True):
        np.testing.assert_array_equal(episode.observations, observations)
        np.testing.assert_array_equal(episode.actions, actions)


@pytest.mark.parametrize("pay", [-1000.0, np.nan])
def test_the_environments_reward_changes_nothing_until_it_has_a_weight(algorithm, pay):
    def trained(pay, **kwargs):
        model = quick(algorithm, Noise(pay=pay), demonstrations=random_demonstrations(Noise()), **kwargs)
        return weights(model.learn(STEPS).policy)

    assert th.equal(trained(pay), trained(1.0))
    assert not th.equal(trained(-1.0, reward_coef=1), trained(1.0, reward_coef=1))


@pytest.mark.parametrize(("part", "step", "name"), [(0, 3, "observation"), (0, 7, "observation"), (1, 3, "reward")])
def test_nan_from_the_environment_stops_training_with_the_policy_intact(algorithm, part, step, name):
    model = quick(algorithm, Broken(part, step), demonstrations=random_demonstrations(Noise()), reward_coef=1)
    with pytest.raises(ValueError, match=f"NaN or infinity in its .*{name}"):
        model.learn(1000)
    assert weights(model.policy).isfinite().all()


def test_predict_refuses_nan(algorithm):
    with pytest.raises(ValueError, match="NaN"):
        quick(algorithm).predict(np.array([0, np.nan, 0]))


def test_features_that_are_not_finite_stop_training_with_the_policy_intact():
    model = quick(SAIL, head="linear", head_kwargs={"features": lambda states: states.log()}).learn(0)
    cloned = weights(model.policy)
    with pytest.raises(FloatingPointError, match="NaN"):
        model.learn(STEPS)
    assert th.equal(weights(model.policy), cloned)


@pytest.mark.parametrize("features", [th.zeros_like, th.ones_like, lambda states: states.repeat(1, 30)])
def test_a_singular_solve_is_harmless(features):
    assert learns(quick(SAIL, head="linear", head_kwargs={"features": features}, gamma=1.0))


@pytest.mark.parametrize(
    ("algorithm", "env", "arguments"),
    [
        *((algorithm, Noise(), {"reward_coef": 1}) for algorithm in (SAIL, ReplaySAIL)),
        *((algorithm, Noise(IMAGE, spaces.Discrete(2)), {"policy": "CnnPolicy"}) for algorithm in (SAIL, ReplaySAIL)),
        (SAIL, Noise(), {"head": "linear", "head_kwargs": {"solver": "td", "readout": "demonstrations"}}),
    ],
)
def test_no_tensor_is_made_on_the_default_device(algorithm, env, arguments):
    model = quick(algorithm, env, keep_best=True, **arguments)
    # A tensor made without naming its device would have no data here, as it would be on the wrong side of a GPU.
    with th.device("meta"):
        model.learn(3 * STEPS)
    assert model._n_updates > 0 and weights(model.policy).isfinite().all()


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
def test_a_model_moves_between_devices(algorithm, tmp_path):
    demonstrations = random_demonstrations(gym.make("Pendulum-v1"))
    model = quick(algorithm, make_vec_env("Pendulum-v1"), demonstrations=demonstrations, device="cuda")
    for device in ("cpu", "cuda"):
        model.learn(STEPS).save(tmp_path / "model")
        model = algorithm.load(tmp_path / "model", model.env, device, demonstrations=demonstrations)
        assert learns(model) and model.policy.device.type == device


@pytest.mark.parametrize("limit", [1e-3, 1e3])
def test_the_gradient_is_clipped_as_torch_clips_it(algorithm, limit):
    model = quick(algorithm, max_grad_norm=limit).learn(0)
    parameters = list(model.versions.actor.values())
    copies = [parameter.detach().clone() for parameter in parameters]
    for copy in copies:
        copy.grad = th.randn_like(copy)
    term = sum((parameter * copy.grad).sum() for parameter, copy in zip(parameters, copies, strict=True))
    model._policy_loss().descend(th.optim.SGD(parameters), {"linear": term})
    th.nn.utils.clip_grad_norm_(copies, limit)
    th.testing.assert_close([p.grad for p in parameters], [copy.grad for copy in copies], rtol=1e-4, atol=0)
