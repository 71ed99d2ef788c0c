"""SB3's replay buffers: a ring of steps for each environment, with Box actions scaled to [-1, 1]."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_sail.common.nested import take
from sb3_sail.demonstrations.episode import DemonstrationError, Episode
from sb3_sail.demonstrations.splitting import split

# Fewer scaled actions than this may all lie within narrower bounds by chance.
_TELLING_COUNT = 32


def read_replay_buffer(buffer: Any) -> list[Episode]:
    """The episodes of the first environment from the oldest on, then those of the second, and so on."""
    rows = np.roll(np.arange(buffer.buffer_size), -buffer.pos) if buffer.full else np.arange(buffer.pos)
    if buffer.optimize_memory_usage and buffer.full:
        rows = rows[1:]  # The newest step's next observation has overwritten the oldest observation.
    actions = buffer.actions[rows].reshape(len(rows), buffer.n_envs, *buffer.action_space.shape)
    actions = _in_own_units(actions, buffer.action_space)
    episodes = []
    for env in range(buffer.n_envs):
        stored = {name: getattr(buffer, name, None) for name in ("observations", "next_observations", "rewards")}
        stored |= {"dones": buffer.dones, "timeouts": buffer.timeouts, "episode_terminals": buffer.dones}
        arrays = take({role: values for role, values in stored.items() if values is not None}, (rows, env))
        episodes += split(arrays | {"actions": actions[:, env]})
    return episodes


def _in_own_units(actions: np.ndarray, space: Any) -> np.ndarray:
    """SB3's algorithms store scaled actions, but a buffer that was filled by hand may hold the environment's."""
    from sb3_sail.common.layers import UNBOUNDED_WIDTH  # Imports torch.

    if not isinstance(space, spaces.Box) or not space.is_bounded():
        return actions
    is_unscaled = (np.abs(actions) > 1 + 1e-6).any()
    is_wide = space.high / 2 - space.low / 2 > UNBOUNDED_WIDTH / 2  # The whole width may overflow.
    # ReplaySAIL still scales the narrow parts of such a space, and shifts those that do not reach from -1 to 1.
    if is_wide.any() and not (is_unscaled and (is_wide & (space.low <= -1) & (space.high >= 1)).all()):
        raise DemonstrationError(
            f"its action space {space} has bounds more than {UNBOUNDED_WIDTH:,.0f} apart. SB3's algorithms scale such "
            "actions and ReplaySAIL does not, so their units are unknown. Record the policy with "
            "Demonstrations.record, or pass the actions in the environment's units to Demonstrations.from_arrays."
        )
    if is_unscaled:
        return actions
    is_narrower = (space.low > -1).any() or (space.high < 1).any()
    if is_narrower and len(actions) >= _TELLING_COUNT and ((space.low <= actions) & (actions <= space.high)).all():
        raise DemonstrationError(
            f"its actions all lie within {space}, so they may never have been scaled to [-1, 1] as SB3 scales them. "
            "Pass them in the environment's units to Demonstrations.from_arrays."
        )
    return space.low + 0.5 * (actions + 1) * (space.high - space.low)
