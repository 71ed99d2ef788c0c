import pytest

from sb3_sail import SAIL, ReplaySAIL


@pytest.fixture(params=[SAIL, ReplaySAIL])
def algorithm(request):
    return request.param


@pytest.fixture(autouse=True)
def short_warm_up(monkeypatch):
    """Let ReplaySAIL reach its policy updates within a few steps."""
    monkeypatch.setattr("sb3_sail.replay_sail.algorithm.CRITIC_WARM_UP", 2)
    monkeypatch.setattr("sb3_sail.replay_sail.algorithm.UPDATES_PER_LOG", 2)
