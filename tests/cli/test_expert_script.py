from sb3_sail.experiments.tasks import Task
from scripts.train_expert import record_full_episode, train_expert


def test_the_expert_learns_from_reward_and_stops_once_good(toy_envs, monkeypatch):
    monkeypatch.setattr("scripts.train_expert._KeepBest.EVALUATE_EVERY", 4096)
    task, lines = Task("Line-v0"), []
    # Standing still returns ten times the start, which is negative on some of the evaluation's seeds.
    expert = train_expert(task, max_steps=40_000, good_return=-2.0, report=lines.append)
    assert expert.worst_return >= -2.0 and 1 < len(lines) < 9
    (episode,) = record_full_episode(expert, task)
    assert episode.n_steps == 10 and episode.actions.mean() > 0
    assert episode.observations[:, 0].min() > 30
