"""Whether demonstrations without an end flag stopped because the simulator ended them.

A small classifier learns from the simulator's own play what its endings look like. Demonstrations that stop in such
places ended there. The others were cut off, and the policy should go on.
"""

from collections import deque
from typing import Any

import numpy as np
import torch as th
from torch import Tensor
from torch.nn import functional as F

from sb3_sail.common.layers import descend, mlp
from sb3_sail.common.nested import take
from sb3_sail.common.observations import join, spread_out, to_tensors
from sb3_sail.common.steps import Step
from sb3_sail.imitation.comparison import Comparison

N_ENDINGS, N_OTHERS = 256, 2048
N_UPDATES, BATCH_SIZE, LASSO = 200, 64, 0.1
MIN_BELIEF = 1 / 3


class EndingEvidence:
    """Keeps the simulator's latest endings, and a sample of the states at which it went on."""

    def __init__(self) -> None:
        self._endings: deque[Any] = deque(maxlen=2 * N_ENDINGS)
        self._others: deque[Any] = deque(maxlen=N_OTHERS)
        self._n_steps = 0

    def observe(self, step: Step) -> None:
        for env in np.flatnonzero(step.terminal)[:N_ENDINGS, None]:
            # The state before counts too, since many logs lack an episode's last observation.
            self._endings += take(step.before, env), take(step.after, env)
        self._n_steps += 1
        # A quarter of the steps, so that they span several episodes.
        is_sampled = (np.arange(len(step.done)) + self._n_steps) % 4 == 0
        self._others += (take(step.before, env) for env in np.flatnonzero(is_sampled & ~step.terminal)[:16, None])

    @property
    def is_enough(self) -> bool:
        return bool(self._endings) and len(self._others) >= N_OTHERS // 4

    def judge(self, comparison: Comparison, stops: np.ndarray, passed: np.ndarray) -> np.ndarray:
        """Return which of these demonstrated last steps reach an ending.

        :param passed: Demonstrated steps from well before the last, after which the simulator surely went on.
        """
        encoder = comparison.encoder
        states = [
            encoder(to_tensors(join(*each), encoder.space, encoder.device)) for each in (self._endings, self._others)
        ]
        states += [comparison.encode(rows).encoded for rows in (spread_out(passed, N_OTHERS // 4), stops)]
        beliefs = ending_beliefs(*(each[:, : encoder.n_ratio_inputs] for each in states))
        # One stop among many may resemble a fall by chance, so the others have a say.
        return ((beliefs * beliefs.mean()).sqrt() > MIN_BELIEF).cpu().numpy()


@th.enable_grad()
def ending_beliefs(endings: Tensor, others: Tensor, passed: Tensor, stops: Tensor) -> Tensor:
    """Return for each stop the probability that it is an ending, from even odds."""
    with endings.device:
        network = mlp(endings.shape[1], 1, [64])
    optimizer = th.optim.Adam(network.parameters(), 1e-2, fused=True)
    counts = (BATCH_SIZE, BATCH_SIZE * 7 // 8, BATCH_SIZE // 8)
    labels = (th.arange(2 * BATCH_SIZE, device=endings.device) < BATCH_SIZE).float()
    for _ in range(N_UPDATES):
        kinds = zip((endings, others, passed), counts, strict=True)
        states = th.cat([rows[th.randint(len(rows), (n,), device=rows.device)] for rows, n in kinds])
        loss = F.binary_cross_entropy_with_logits(network(states + 0.1 * th.randn_like(states))[:, 0], labels)
        # A few endings would be learned by heart, on inputs that have nothing to do with them.
        descend(optimizer, loss + LASSO * len(endings) ** -0.5 * next(network.parameters()).norm(dim=0).sum())
    return network(stops).detach()[:, 0].sigmoid()
