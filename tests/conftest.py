import os

import pytest

import sb3_sail

# Small networks are fastest on one thread, and the suite runs one process a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


@pytest.fixture
def short_warm_up(monkeypatch):
    """Let ReplaySAIL reach its policy updates within a few steps."""
    monkeypatch.setattr("sb3_sail.replay_sail.algorithm.CRITIC_WARM_UP", 2)
    monkeypatch.setattr("sb3_sail.replay_sail.algorithm.UPDATES_PER_LOG", 2)


@pytest.fixture(params=["SAIL", "ReplaySAIL"])
def algorithm(request, short_warm_up):
    return getattr(sb3_sail, request.param)
