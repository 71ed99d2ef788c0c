import os

import pytest

import sb3_sail

# Small networks are fastest on one thread, and the suite runs one process a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


@pytest.fixture(params=["SAIL", "ReplaySAIL"])
def algorithm(request):
    return getattr(sb3_sail, request.param)
