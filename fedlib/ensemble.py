"""The models for tables: five members in one module, each of which holds out a fold."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MEMBERS = 5
WAVES = 2  # sines and cosines of each input, which let a small network bend sharply
MOST_INPUTS_WITH_WAVES = 64
SOFT_LIMIT = 4  # deviations, which an outlier approaches but never passes
DROPOUT = 0.1
MASKS = 64


class Layers(nn.Module):
    """A linear layer for each member, on members × samples × inputs."""

    def __init__(self, inputs: int, outputs: int, scale: float = 1) -> None:
        super().__init__()
        bound = scale / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(MEMBERS, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(MEMBERS, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class Linear(nn.Module):
    """Logistic regression. A site may keep `offsets` of its own, which are added to the logits.

    In training, sample i of a batch goes to member i mod 5. Otherwise their logits are averaged.
    """

    def __init__(self, classes: int, shape: tuple[int, ...], hidden_offsets: int = 0) -> None:
        super().__init__()
        self.classes = classes
        self.line = Layers(math.prod(shape), classes, scale=0)
        self.offsets = nn.Parameter(torch.zeros(MEMBERS, 1, classes + hidden_offsets))

    def start_from(self, class_counts: Tensor) -> None:
        """Begin by answering with the base rates."""
        self.line.bias.data += (class_counts / class_counts.sum()).log()

    def forward(self, x: Tensor, offsets: Tensor | None = None, apart: bool = False) -> Tensor:
        """`offsets` are each sample's own site's, flat, where the samples are of many sites."""
        if self.training or apart:
            return self.apart(x, offsets)[0]
        own = self.offsets if offsets is None else offsets.view(len(x), MEMBERS, -1).transpose(0, 1)
        return self.of_members(x.flatten(1)[None], own)[0].mean(0)

    def apart(self, x: Tensor, offsets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The logits, and the features that they are read from, with each sample at its member."""
        samples, rows, own = len(x), x.flatten(1), self.offsets[:]
        if samples % MEMBERS:
            rows = F.pad(rows, (0, 0, 0, -samples % MEMBERS))
        if offsets is not None:
            own = (
                offsets.view(samples // MEMBERS, MEMBERS, MEMBERS, -1)
                .diagonal(0, 1, 2)
                .movedim(2, 0)
            )
        logits, features = self.of_members(rows.unflatten(0, (-1, MEMBERS)).transpose(0, 1), own)
        # The loss is a mean over all members' samples. Each gets the gradient of its own mean.
        logits = logits.detach().lerp(logits, MEMBERS)
        return _in_turn(logits)[:samples], _in_turn(features)[:samples]

    def of_members(self, x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        return self.line(x) + offsets, x


class Ensemble(Linear):
    """The linear model, plus a network of two hidden layers. A site's offsets reach the first."""

    def __init__(self, classes: int, shape: tuple[int, ...], width: int = 64) -> None:
        super().__init__(classes, shape, hidden_offsets=width)
        inputs = math.prod(shape)
        waves = WAVES if inputs <= MOST_INPUTS_WITH_WAVES else 0
        self.frequencies = nn.Parameter(torch.randn(MEMBERS, 1, waves, inputs)) if waves else None
        self.first = Layers(inputs * (1 + 2 * waves), width)
        self.second = Layers(width, width)
        self.last = Layers(width, classes, scale=0.1)
        # Dropout by a sample's place in the batch, which is random. A draw could not be stacked.
        masks = F.dropout(torch.ones(2, MEMBERS, MASKS, width), DROPOUT)
        self.masks = nn.Parameter(masks, requires_grad=False)

    def of_members(self, x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        of_logits, of_hidden = offsets.tensor_split([self.classes], 2)
        inputs = x = x / (1 + (x / SOFT_LIMIT).square()).sqrt()
        if self.frequencies is not None:
            angles = (x[:, :, None] * self.frequencies).flatten(2)
            inputs = torch.cat([x.expand(MEMBERS, -1, -1), angles.sin() / 2, angles.cos() / 2], 2)
        hidden = self._dropped(0, (self.first(inputs) + of_hidden).relu())
        hidden = self._dropped(1, self.second(hidden).relu())
        return self.line(x) + self.last(hidden) + of_logits, hidden

    def _dropped(self, layer: int, hidden: Tensor) -> Tensor:
        if not self.training:
            return hidden
        samples, masks = hidden.shape[1], self.masks[layer]
        if samples > MASKS:
            masks = masks.repeat(1, math.ceil(samples / MASKS), 1)
        return hidden * masks[:, :samples]


def _in_turn(of_members: Tensor) -> Tensor:
    return of_members.transpose(0, 1).flatten(0, 1)
