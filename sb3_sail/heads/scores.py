"""The scores of a batch, the gradients of ``log pi(a | s)``, in the forms that the heads ask for."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_sail.common.layers import BLOCK_ROWS
from sb3_sail.common.nested import take
from sb3_sail.common.observations import CHUNK_SIZE, has_images

N_PROJECTIONS = 4
# A batched backward pass holds this many copies of the activations' gradients.
MAX_PARALLEL_GRADIENTS = 32


@dataclass(frozen=True)
class Scores:
    """The steps of one rollout, flattened in time-major order, and the policy that took them."""

    policy: ActorCriticPolicy
    parameters: Sequence[nn.Parameter]
    observations: PyTorchObs
    actions: Tensor
    old_log_prob: Tensor

    def __len__(self) -> int:
        return len(self.actions)

    def likelihood_ratio(self, rows: slice) -> Tensor:
        """Return ``pi / pi_old``. Its gradient is the score, and keeps a zero mean after the policy has moved."""
        log_prob = self.policy.get_distribution(take(self.observations, rows)).log_prob(self.actions[rows])
        return (log_prob - self.old_log_prob[rows]).exp()

    @th.enable_grad()
    def weighted_sums(self, weights: Tensor, start: int = 0) -> Tensor:
        """Return ``weights.T @ scores``, shape (m, parameters), for weights (n, m) of the steps from ``start`` on."""
        sums = weights.new_zeros(weights.shape[1], sum(parameter.numel() for parameter in self.parameters))
        for offset in range(0, len(weights), CHUNK_SIZE):
            part = weights[offset : offset + CHUNK_SIZE].T
            ratio = self.likelihood_ratio(slice(start + offset, start + offset + part.shape[1]))
            for total, columns in zip(*(x.split(MAX_PARALLEL_GRADIENTS) for x in (sums, part)), strict=True):
                gradients = th.autograd.grad(ratio, self.parameters, columns, retain_graph=True, is_grads_batched=True)
                total += th.cat([gradient.reshape(len(columns), -1) for gradient in gradients], 1)
        return sums

    def projections(self) -> Tensor:
        """Return each score along a few fixed random directions, with unit spread, shape (n, N_PROJECTIONS).

        The directions lie among the output layer's weights, where one forward pass gives every step's projection.
        """
        seen: list[Tensor] = []

        def cut_graph(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            seen[:] = inputs[0].detach(), output.detach().requires_grad_()
            return seen[1]

        parts = []
        chunk_size = CHUNK_SIZE if has_images(self.policy.observation_space) else BLOCK_ROWS
        with self.policy.action_net.register_forward_hook(cut_graph):
            for start in range(0, len(self), chunk_size):
                ratio = self.likelihood_ratio(slice(start, start + chunk_size))
                latent, output = seen
                (slope,) = th.autograd.grad(ratio.sum(), output)
                shape = (N_PROJECTIONS, output.shape[1], latent.shape[1])
                directions = th.randn(shape, generator=th.Generator().manual_seed(0), device="cpu").to(latent)
                parts.append(((latent @ directions.flatten(0, 1).T).unflatten(1, shape[:2]) * slope[:, None]).sum(2))
        projected = th.cat(parts)
        return projected / projected.square().mean(0).sqrt().clamp_min(1e-8)
