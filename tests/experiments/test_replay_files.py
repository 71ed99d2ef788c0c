import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer

from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.replay_files import fill_buffer, save_buffer


def empty(width=2):
    return DictReplayBuffer(5, spaces.Dict(place=spaces.Box(0, 9, (width,))), spaces.Discrete(9), "cpu")


@pytest.mark.parametrize(("n_steps", "pos", "held"), [(3, 3, [1, 2, 3, 0, 0]), (7, 2, [6, 7, 3, 4, 5])])
def test_a_buffer_comes_back_as_it_was_also_once_it_has_wrapped(tmp_path, n_steps, pos, held):
    buffer, again = empty(), empty()
    for step in np.arange(1, n_steps + 1)[:, None]:
        buffer.add({"place": 0 * step}, {"place": step}, step, step, np.zeros(1), [{}])
    save_buffer(buffer, tmp_path / "buffer.npz")
    fill_buffer(again, tmp_path / "buffer.npz")
    assert (again.pos, again.size()) == (pos, min(n_steps, 5))
    assert again.next_observations["place"][:, 0, 1].tolist() == again.actions.ravel().tolist() == held
    with pytest.raises(UsageError, match="replay buffer"):
        fill_buffer(empty(width=3), tmp_path / "buffer.npz")
