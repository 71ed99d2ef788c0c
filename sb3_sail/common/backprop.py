"""Forward and backward passes through a small network, for losses whose slope in the outputs is known.

At these sizes autograd's bookkeeping takes as long as the arithmetic, so plain perceptrons go without it.
"""

from collections.abc import Callable, Iterable

import torch as th
from torch import Tensor, nn
from torch.nn import functional as F

# Each activation, and the slope in its input given the slope in its output, its input and its output.
ACTIVATIONS: dict[type[nn.Module], tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor, Tensor], Tensor]]] = {
    nn.ReLU: (th.relu, lambda slope, x, _: th.ops.aten.threshold_backward(slope, x, 0)),
    nn.SiLU: (F.silu, lambda slope, x, _: th.ops.aten.silu_backward(slope, x)),
    nn.Tanh: (th.tanh, lambda slope, _, y: th.ops.aten.tanh_backward(slope, y)),
}


class AutogradBackprop:
    """Runs any modules, one after another, through autograd."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._network = nn.Sequential(*modules)

    @th.enable_grad()
    def forward(self, inputs: Tensor) -> Tensor:
        """Return the outputs, and keep what ``backward`` needs."""
        self._outputs = self._network(inputs)
        return self._outputs.detach()

    def backward(self, slope: Tensor) -> None:
        """Set each parameter's ``grad``, given the loss's slope in the last outputs."""
        self._network.zero_grad()
        self._outputs.backward(slope)


class PerceptronBackprop:
    """The same for linear layers with one kind of activation between them. Call it with gradients off."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        modules = list(modules)
        self._layers = [(layer.get_parameter("weight"), layer.get_parameter("bias")) for layer in modules[::2]]
        self._activate, self._slope_before = ACTIVATIONS[type(modules[1]) if len(modules) > 1 else nn.ReLU]

    @staticmethod
    def suits(modules: list[nn.Module]) -> bool:
        kinds = {type(module) for module in modules[1::2]}
        layers = [layer for layer in modules[::2] if type(layer) is nn.Linear and layer.bias is not None]
        alternates = len(modules) == 2 * len(layers) - 1 and len(kinds) <= 1 and kinds <= ACTIVATIONS.keys()
        all_learn = all(parameter.requires_grad for layer in layers for parameter in layer.parameters())
        return alternates and all_learn and not any(map(has_hooks, modules))

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs, self._sums = [inputs], []
        for weight, bias in self._layers[:-1]:
            self._sums.append(F.linear(self._inputs[-1], weight, bias))
            self._inputs.append(self._activate(self._sums[-1]))
        return F.linear(self._inputs[-1], *self._layers[-1])

    def backward(self, slope: Tensor) -> None:
        self._set_gradients(self._layer_slopes(slope), len(slope))

    def backward_with_penalty(self, slope: Tensor, coefs: Tensor) -> None:
        """As ``backward``, plus a penalty on the rows that ``slope`` leaves over. It needs ReLU and one output.

        :param coefs: The weight of the output's squared derivative in each input.
        """
        n = len(slope)
        slopes = self._layer_slopes(th.cat([slope, slope.new_ones(len(self._inputs[0]) - n, 1)]))
        # Around each row the network is linear. So the penalty has the gradient of the output's change along the
        # penalty's own slope, and that change takes the place of each layer's inputs.
        changes = [(slopes[0][n:] @ self._layers[0][0]).mul_(2 * coefs)]
        for (weight, _), sums in zip(self._layers[:-1], self._sums, strict=True):
            changes.append(self._slope_before(F.linear(changes[-1], weight), sums[n:], sums[n:]))
        self._inputs = [th.cat([inputs[:n], change]) for inputs, change in zip(self._inputs, changes, strict=True)]
        self._set_gradients(slopes, n)

    def _layer_slopes(self, slope: Tensor) -> list[Tensor]:
        """Return the slope in each linear layer's outputs."""
        slopes = [slope]
        for (weight, _), sums, inputs in zip(self._layers[:0:-1], self._sums[::-1], self._inputs[:0:-1], strict=True):
            slopes.append(self._slope_before(slopes[-1] @ weight, sums, inputs))
        return slopes[::-1]

    def _set_gradients(self, slopes: list[Tensor], n_biased_rows: int) -> None:
        for (weight, bias), slope, inputs in zip(self._layers, slopes, self._inputs, strict=True):
            weight.grad, bias.grad = product(slope.T, inputs), slope[:n_biased_rows].sum(0)


def backprop_through(modules: Iterable[nn.Module]) -> AutogradBackprop | PerceptronBackprop:
    """Return the faster of the two that gives these modules' gradients."""
    modules = list(modules)
    return PerceptronBackprop(modules) if PerceptronBackprop.suits(modules) else AutogradBackprop(modules)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right``. MKL can take four times as long over a tall, narrow result as over its transpose."""
    return left @ right if left.shape[0] <= right.shape[1] else (right.T @ left.T).T.contiguous()


def has_hooks(network: nn.Module) -> bool:
    """Whether any of its modules or parameters has a hook, which only an ordinary pass would call."""
    on_modules = any(m._forward_pre_hooks or m._forward_hooks or m._backward_hooks for m in network.modules())
    return on_modules or any(parameter._backward_hooks for parameter in network.parameters())
