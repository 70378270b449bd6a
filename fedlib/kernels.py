"""FedKernel, from Zhang et al., "Large Sparse Kernels for Federated Learning".

A 3×3 convolution becomes three parallel ones, M×N, N×M and N×N, whose sum is a cross.
"""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedlib.errors import InputError, check_count


class SparseConv2d(nn.Module):
    """Parallel branches in place of `replaced`, with its output shape and output variance."""

    def __init__(self, replaced: nn.Conv2d, shapes: list[tuple[int, int]], norms: bool) -> None:
        super().__init__()
        self.size = max(map(max, shapes))
        self.in_channels, self.out_channels = replaced.in_channels, replaced.out_channels
        self.stride, self.dilation, self.groups = (
            replaced.stride,
            replaced.dilation,
            replaced.groups,
        )
        self.padding_mode = replaced.padding_mode
        by_name: dict[Any, Any] = {"same": self.dilation, "valid": (0, 0)}
        padding = by_name.get(replaced.padding, replaced.padding)
        reach = (self.size - 3) // 2
        self.padding = tuple(p + d * reach for p, d in zip(padding, self.dilation, strict=True))

        old, bias = replaced.weight.detach(), replaced.bias
        spread = (old.square().mean() * 9 / sum(h * w for h, w in shapes)).sqrt()
        self.branches = nn.ModuleList(self._conv(s, 0, old, bias is not None) for s in shapes)
        self.norms = nn.ModuleList(nn.BatchNorm2d(self.out_channels) for _ in shapes if norms)
        self.norms.to(old)
        with torch.no_grad():
            for branch in self.convs:
                branch.weight.normal_().mul_(spread)
                if branch.bias is not None and bias is not None:
                    branch.bias.copy_(bias / len(shapes))
            for norm in self.norms:
                cast(Tensor, norm.weight).fill_(len(shapes) ** -0.5)
        self.requires_grad_(replaced.weight.requires_grad).train(replaced.training)

    @property
    def convs(self) -> list[nn.Conv2d]:
        return cast(list[nn.Conv2d], list(self.branches))

    def _conv(self, shape: Any, padding: Any, like: Tensor, bias: bool) -> nn.Conv2d:
        geometry: Any = (
            shape,
            self.stride,
            padding,
            self.dilation,
            self.groups,
            bias,
            self.padding_mode,
        )
        conv = nn.Conv2d(self.in_channels, self.out_channels, *geometry)
        return conv.to(like)

    def kernel(self, height: int, width: int) -> tuple[Tensor, Tensor | None]:
        """The central height×width of the branches' sum, and the summed bias."""
        weights, biases = [], []
        for index, branch in enumerate(self.convs):
            weight: Tensor = branch.weight
            bias: Tensor | None = branch.bias
            if self.norms:
                norm: Any = self.norms[index]
                scale = norm.weight / (norm.running_var + norm.eps).sqrt()
                weight = weight * scale[:, None, None, None]
                bias = norm.bias + scale * ((0 if bias is None else bias) - norm.running_mean)
            rows, columns = (height - weight.shape[2]) // 2, (width - weight.shape[3]) // 2
            weights.append(F.pad(weight, (columns, columns, rows, rows)))
            biases += [] if bias is None else [bias]
        return sum(weights[1:], weights[0]), sum(biases[1:], biases[0]) if biases else None

    def branch_outputs(self, x: Tensor) -> list[Tensor]:
        """The paper's form of the layer, whose output is the sum of these."""
        x, outputs = self._padded(x), []
        for index, branch in enumerate(self.convs):
            spans = zip(branch.kernel_size, self.dilation, strict=True)
            rows, columns = (d * (k - self.size) // 2 for k, d in spans)
            output = branch(F.pad(x, (columns, columns, rows, rows)))
            outputs.append(self.norms[index](output) if self.norms else output)
        return outputs

    def _padded(self, x: Tensor) -> Tensor:
        rows, columns = self.padding
        mode = self.padding_mode.replace("zeros", "constant")
        return F.pad(x, (columns, columns, rows, rows), mode)

    def forward(self, x: Tensor) -> Tensor:
        if any(norm.training for norm in self.norms):
            return torch.stack(self.branch_outputs(x)).sum(0)
        # Convolution is linear in its kernel: one pass with the sum does the work of three.
        size, padding = [self.size] * 2, list(self.padding)
        if self.padding_mode != "zeros":
            x, padding = self._padded(x), [0, 0]
        for axis, (length, d) in enumerate(zip(x.shape[-2:], self.dilation, strict=True)):
            # Taps that reach past the whole feature map meet only zeros, and are left out.
            half = self.size // 2
            reach = length - 1 + padding[axis] - d * half
            idle = max(0, min(half - max(reach, 0) // d, padding[axis] // d))
            size[axis] -= 2 * idle
            padding[axis] -= d * idle
        return F.conv2d(x, *self.kernel(*size), self.stride, padding, self.dilation, self.groups)

    @torch.no_grad()
    def folded(self) -> nn.Conv2d:
        weight, bias = self.kernel(self.size, self.size)
        conv = self._conv(self.size, self.padding, weight, bias is not None)
        conv.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
        return conv.train(self.training)


def sparsify(
    model: nn.Module, size: int = 7, core: int = 3, branch_norm: bool = False
) -> nn.Module:
    """A copy whose 3×3 convolutions are freshly initialised size×core, core×size and core×core.

    The model's own BatchNorm follows their sum. `branch_norm` adds one to each branch.
    """
    _check_sizes(size, core)
    shapes = [(size, core), (core, size), (core, core)]
    return _replace_3x3(model, lambda conv: SparseConv2d(conv, shapes, branch_norm))


def enlarge(model: nn.Module, size: int = 7) -> nn.Module:
    """The control for `sparsify`: a copy with dense size×size kernels, initialised alike."""
    _check_sizes(size, 1)
    return _replace_3x3(model, lambda conv: SparseConv2d(conv, [(size, size)], False))


def fold(model: nn.Module) -> nn.Module:
    """A copy for inference, with each set of branches as one `nn.Conv2d`."""
    return _replace(
        model, lambda layer: layer.folded() if isinstance(layer, SparseConv2d) else None
    )


def _check_sizes(size: int, core: int) -> None:
    check_count("size", size)
    check_count("core", core)
    if size <= core or not size % 2 or not core % 2:
        raise InputError(f"size and core must be odd, with size > core, not {size} and {core}")


def _replace_3x3(model: nn.Module, make: Callable[[nn.Conv2d], nn.Module]) -> nn.Module:
    sparse = [layer for layer in model.modules() if isinstance(layer, SparseConv2d)]
    if sparse:
        raise InputError("the model has sparse kernels already")

    def wanted(layer: nn.Module) -> bool:
        return isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3)

    targets = [(name, layer) for name, layer in model.named_modules() if wanted(layer)]
    if not targets:
        raise InputError("the model has no 3×3 convolution to replace")
    for name, layer in targets:
        if type(layer).forward is not nn.Conv2d.forward:
            raise InputError(f"layer {name!r} has a forward of its own, which branches would lose")
    return _replace(model, lambda layer: make(layer) if wanted(layer) else None)


def _replace(model: nn.Module, make: Callable[[Any], nn.Module | None]) -> nn.Module:
    # deepcopy takes what its memo holds as already copied, so shared layers stay shared.
    made = {id(layer): make(layer) for layer in model.modules()}
    return copy.deepcopy(model, {key: layer for key, layer in made.items() if layer is not None})
