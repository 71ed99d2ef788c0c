"""What SB3's users do without a thought must give the result that they expect."""

import io
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_sail import SAIL, Demonstrations, ReplaySAIL
from sb3_sail.policies import Extractor
from sb3_sail.replay_sail.sampling import sample_runs
from tests.toys import STEPS, Counter, Log, Noise, Reach, quick, weights


def saved(model):
    model.save(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def reaching(scale=1.0):
    env = Reach()
    episodes = Demonstrations.record(env.expert, env, 5, seed=0)
    return [{"observations": np.float32(scale * e.observations), "actions": e.actions} for e in episodes]


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**12, 2.0 ** np.array([-12, 0, 9, -3])], ids=str)
def test_the_units_of_observations_do_not_matter(algorithm, scale):
    env = TransformObservation(Reach(), lambda seen: np.float32(scale * seen), Reach.observation_space)
    plain = quick(algorithm, Reach(), demonstrations=reaching()).learn(STEPS)
    scaled = quick(algorithm, env, demonstrations=reaching(scale)).learn(STEPS)
    th.testing.assert_close(weights(scaled.policy), weights(plain.policy))


def test_bounds_far_wider_than_the_demonstrated_actions_do_not_matter(algorithm):
    wide = TransformAction(Reach(), lambda action: action.clip(-1, 1), spaces.Box(-500, 500, (2,)))
    models = [quick(algorithm, env, demonstrations=reaching(), pretrain_steps=200) for env in (Reach(), wide)]
    states = reaching()[0]["observations"]
    plain, loose = (model.learn(STEPS).predict(states, deterministic=True)[0] for model in models)
    assert np.abs(loose - plain).mean() < 0.1
    th.testing.assert_close(*(model.policy.log_std for model in models), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"head": "linear"},
        {"head": "nonsense"},
        {"learning_rat": 1.0},
        {"policy": "CnnPolicy"},
        {"head_kwargs": {"net_arch": [3]}},
        {"head_kwargs": {"solver": "td"}},
        {"ratio_kwargs": {"net_arch": [3]}},
        {"ratio_kwargs": {"steadiness": 0}},
        {"keep_best": None},
    ],
    ids=str,
)
def test_load_refuses_by_name_what_it_cannot_apply(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}`"):
        SAIL.load(saved(quick(SAIL).learn(32)), **arguments)


def test_load_applies_a_rollout_size_without_an_environment():
    assert SAIL.load(saved(quick(SAIL)), rollout_size=512).n_steps == 512


def test_load_applies_the_heads_and_the_ratio_models_arguments():
    model = quick(SAIL).learn(STEPS)
    changes = {"head_kwargs": {"learning_rate": 0.25, "momentum": 0.125}, "ratio_kwargs": {"learning_rate": 0.5}}
    loaded = SAIL.load(saved(model), Noise(), demonstrations=model.demonstrations, head="mlp", **changes).learn(32)
    head, ratio = (part.optimizer.param_groups[0] for part in (loaded.head, loaded.comparison.ratio_model))
    assert (head["lr"], head["betas"][0], ratio["lr"]) == (0.25, 0.125, 0.5)
    assert loaded.head_kwargs["weight_decay"] == model.head_kwargs["weight_decay"]


@pytest.mark.parametrize(("stored", "given", "expected"), [(None, -1, 49), (-1, None, 6)])
def test_load_gives_gradient_steps_the_constructors_meaning(stored, given, expected):
    model = quick(ReplaySAIL, gradient_steps=stored, learning_starts=15)
    loaded = ReplaySAIL.load(saved(model), Noise(), demonstrations=model.demonstrations, gradient_steps=given)
    assert loaded.learn(64)._n_updates == expected


def test_setting_one_tensor_leaves_the_scaling_and_an_exact_match_needs_it(algorithm):
    model = quick(algorithm).learn(0)
    expected = {name: value.clone() for name, value in model.policy.state_dict().items()} | {"log_std": th.ones(2)}
    model.set_parameters({"policy": {"log_std": th.ones(2)}}, exact_match=False)
    model.set_parameters({"policy": dict(model.policy.named_parameters())}, exact_match=False)
    th.testing.assert_close(dict(model.policy.state_dict()), expected)
    parameters = model.get_parameters()
    del parameters["policy"]["standardizer.parts.0.mean"]
    with pytest.raises(RuntimeError, match=r"Missing key.*standardizer"):
        model.set_parameters(parameters)


def test_a_compiled_policy_learns_the_same(algorithm):
    model = quick(algorithm)
    model.policy = th.compile(model.policy, backend="eager")
    model.set_parameters(model.learn(STEPS).get_parameters())
    expected = quick(algorithm).learn(STEPS).policy.state_dict()
    th.testing.assert_close(algorithm.load(saved(model), device="cpu").policy.state_dict(), expected)


def test_numpys_numbers_are_stored_as_plain_ones():
    rate = np.float64(0.125)
    model = quick(SAIL, head_kwargs={"learning_rate": rate}, policy_kwargs={"optimizer_kwargs": {"eps": rate}})
    parameters = load_from_zip_file(saved(model.learn(32)))[1]
    assert parameters["head.optimizer"]["param_groups"][0]["lr"] == 0.125


def test_numpys_numbers_in_a_stored_optimizer_load():
    model, file = quick(SAIL), io.BytesIO()
    state = model.policy.optimizer.state_dict()
    state["param_groups"][0]["eps"] = np.float64(0.125)
    with zipfile.ZipFile(saved(model)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            with new.open(name, "w") as member:
                th.save(state, member) if name == "policy.optimizer.pth" else member.write(old.read(name))
    assert SAIL.load(file).policy.optimizer.param_groups[0]["eps"] == 0.125


def test_a_buffer_that_saves_memory_still_tells_time_limits_from_terminations():
    model = quick(ReplaySAIL, Counter(), demonstrations=None, reward_coef=1, optimize_memory_usage=True).learn(28)
    buffer = model.replay_buffer
    assert np.flatnonzero(buffer.dones * (1 - buffer.timeouts)).tolist() == [13, 27]
    runs = sample_runs(buffer, 500, 1, None)
    assert (runs.reached[:, 0] == (runs.observations[:, 0] + 1).clamp(max=6)).all()


def test_hindsight_replay_is_refused_by_name():
    with pytest.raises(ValueError, match="HerReplayBuffer"):
        quick(ReplaySAIL, replay_buffer_class=HerReplayBuffer)


def test_a_model_on_the_cpu_leaves_the_gpus_generator_alone(algorithm, monkeypatch):
    seeds = []
    monkeypatch.setattr(th.cuda, "manual_seed_all", seeds.append)
    quick(algorithm).learn(STEPS)
    th.manual_seed(7)
    assert seeds == [7]


def test_success_is_logged_under_either_of_its_names(algorithm):
    class EverySecond(gym.Wrapper):
        def step(self, action):
            *result, _ = self.env.step(action)
            return *result, {"success": self.env.n_episodes % 2}

    model = quick(algorithm, EverySecond(Noise()))
    log = Log(model)
    model.learn(32)
    assert log["rollout/success_rate"][0] == 0.5


class Offsets(Extractor):
    """Shows the offset to the goal first, on the demonstrations' scale, and counts the rows that it is run on."""

    n_ratio_features = 2

    def __init__(self, space):
        super().__init__(space, 4)
        self.register_buffer("scale", th.ones(()))
        self.n_rows = 0

    def fit(self, observations):
        self.scale.copy_(observations.abs().max())

    def forward(self, observations):
        self.n_rows += len(observations)
        return observations.roll(2, 1) / self.scale


def test_a_users_extractor_is_fitted_run_once_a_state_and_chooses_what_the_ratio_sees():
    shown = reaching()
    model = quick(SAIL, Reach(), demonstrations=shown, policy_kwargs={"features_extractor_class": Offsets}).learn(32)
    extractor = model.learner.features_extractor
    assert model.policy.features_extractor.scale == max(np.abs(episode["observations"][1:]).max() for episode in shown)
    extractor.n_rows = 0
    model.learn(32)
    assert extractor.n_rows == 32 + 2  # The rollout, an episode's end and the last state: no demonstrated step again.
    plain, moved, nearer = model.log_ratio(np.float32([[0, 0, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0]]))
    assert plain == moved != nearer


def test_layers_that_the_user_freezes_stay_as_they_are(algorithm):
    model = quick(algorithm).learn(0)
    hidden, output = model.policy.mlp_extractor.policy_net.requires_grad_(False), model.policy.action_net
    before = weights(hidden), weights(output)
    model.learn(STEPS)
    assert th.equal(weights(hidden), before[0]) and not th.equal(weights(output), before[1])


def test_a_policy_put_in_the_place_of_the_models_own_is_refused(algorithm):
    model = quick(algorithm)
    model.policy = quick(algorithm).policy
    with pytest.raises(ValueError, match="load_state_dict"):
        model.learn(STEPS)


def test_load_takes_the_policy_kwargs_that_built_the_model_and_no_others():
    model = quick(SAIL, Noise(action_space=spaces.Discrete(2)), policy_kwargs={"net_arch": [8]})
    assert SAIL.load(saved(model), policy_kwargs={"net_arch": [8]}).policy_kwargs == model.policy_kwargs
    with pytest.raises(ValueError, match="policy_kwargs"):
        SAIL.load(saved(model), policy_kwargs={"net_arch": [9]})


def test_there_is_no_ratio_before_its_first_update():
    model = quick(ReplaySAIL, learning_starts=100).learn(20)
    with pytest.raises(ValueError, match="not known"):
        model.log_ratio(np.zeros(3))
