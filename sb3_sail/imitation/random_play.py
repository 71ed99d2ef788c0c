"""States that random actions led to. Beside them, a demonstrator's rare mistakes look like mistakes."""

import torch as th

from sb3_sail.imitation.ratio import EncodedStates


class RandomStates:
    """Keeps the entries of each encoding that the ratio model reads, in half precision since they are saved."""

    def __init__(self, n_inputs: int, device: th.device) -> None:
        self._n_inputs, self._device = n_inputs, device
        self.table = th.empty(0, n_inputs + 1, dtype=th.half, device=device)  # The last column marks terminal states.

    def __len__(self) -> int:
        return len(self.table)

    def add(self, states: EncodedStates) -> None:
        rows = th.cat([states.encoded[:, : self._n_inputs], states.terminal[:, None]], 1)
        self.table = th.cat([self.table.to(self._device), rows.half()])

    def read(self) -> EncodedStates | None:
        table = self.table.to(self._device)  # `load` may have put it on another.
        return EncodedStates(table[:, :-1].float(), table[:, -1].bool()) if len(self) else None
