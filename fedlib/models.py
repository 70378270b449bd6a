"""The built-in networks, each fitted to the input's size and channels."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from fedlib import ensemble, kernels
from fedlib.errors import InputError, check_choice, check_count
from fedlib.specs import build, later

Shape = tuple[int, ...]
NORMS: dict[str, Callable[[int], nn.Module]] = {
    "batch": nn.BatchNorm2d,
    "group": lambda channels: nn.GroupNorm(math.gcd(2, channels), channels),
}


def cnn(classes: int, shape: Shape = (3, 32, 32), width: int = 64) -> nn.Sequential:
    """The two-convolution network of FedDyn: 797,962 parameters on CIFAR-10."""
    return _two_convolutions(classes, shape, (width, width), (6 * width, 3 * width))


def small_cnn(classes: int, shape: Shape = (3, 32, 32), width: int = 16) -> nn.Sequential:
    """NIID-Bench's network: 62,006 parameters on CIFAR-10."""
    return _two_convolutions(classes, shape, (max(1, width * 3 // 8), width), (120, 84))


def mlp(classes: int, shape: Shape, width: int = 200) -> nn.Sequential:
    """Two hidden layers, for samples that are not images."""
    return nn.Sequential(nn.Flatten(), *_dense(math.prod(shape), width, width, classes))


def resnet18(
    classes: int, shape: Shape = (3, 84, 84), width: int = 64, stem: int = 7, norm: str = "batch"
) -> nn.Sequential:
    return _resnet(classes, shape, width, (2, 2, 2, 2), stem, norm)


def resnet34(
    classes: int, shape: Shape = (3, 84, 84), width: int = 64, stem: int = 7, norm: str = "batch"
) -> nn.Sequential:
    return _resnet(classes, shape, width, (3, 4, 6, 3), stem, norm)


def with_projection_head(model: nn.Sequential, size: int = 256) -> nn.Sequential:
    """MOON's head in place of the last layer: d→d, ReLU, d→256, then the classifier."""
    last = model[-1]
    if not isinstance(last, nn.Linear):
        raise InputError("a projection head replaces a last nn.Linear, and the model has none")
    head = _dense(last.in_features, last.in_features, size)
    return nn.Sequential(*model[:-1], *head, nn.Linear(size, last.out_features))


BY_NAME: dict[str, Callable[..., Any]] = {
    "cnn": cnn,
    "small-cnn": small_cnn,
    "mlp": mlp,
    "resnet18": resnet18,
    "resnet34": resnet34,
    "ensemble": ensemble.Ensemble,
    "linear": ensemble.Linear,
}


@dataclass(frozen=True)
class Network:
    """A built-in model with its options, for `Recipe(model=…)`.

    `head` adds MOON's projection head. `kernel` turns 3×3 convolutions into sparse ones of that
    size, or into full ones with `dense`. `norm` is "batch", which the ResNets have anyway, or
    "group", in two groups. A ResNet with `stem=3` keeps a small image's size into its first stage.
    With `offsets=False`, the sites of "ensemble" and "linear" keep nothing of their own.
    """

    name: str = "cnn"
    width: int | None = None
    head: bool = False
    kernel: int | None = None
    dense: bool = False
    stem: int = later(7)
    norm: str | None = later(None)
    offsets: bool = later(True)

    def __post_init__(self) -> None:
        check_choice("model", self.name, BY_NAME)
        if self.width is not None:
            check_count("width", self.width)
        for name in ("head", "dense", "offsets"):
            if getattr(self, name) not in (True, False):
                raise InputError(f"{name} must be true or false, not {getattr(self, name)!r}")
        check_choice("stem", str(self.stem), ("3", "7"))
        if self.norm is not None:
            check_choice("norm", self.norm, NORMS)
        if self.stem != 7 and not self.name.startswith("resnet"):
            raise InputError(f"stem is a setting of the ResNets, not of {self.name}")
        taken = {"ensemble": {"width", "offsets"}, "linear": {"offsets"}}
        usual = vars(self).keys() - {"offsets"}
        if others := self._changes().keys() - taken.get(self.name, usual):
            raise InputError(f"{min(others)} is not a setting of {self.name}")

    @classmethod
    def parse(cls, text: str) -> "Network":
        return build(text, {name: partial(cls, name) for name in BY_NAME}, "model")

    def build(self, classes: int, shape: Shape) -> nn.Module:
        options = {k: v for k, v in self._changes().items() if k in ("width", "stem", "norm")}
        added = None if self.name.startswith("resnet") else options.pop("norm", None)
        model = BY_NAME[self.name](classes, shape, **options)
        if added:
            model = _with_norms(model, added)
        if self.head:
            model = with_projection_head(model)
        if self.kernel is None:
            return model
        return (kernels.enlarge if self.dense else kernels.sparsify)(model, self.kernel)

    def _changes(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "name" and v != getattr(Network, k)}

    def __str__(self) -> str:
        options = [f"{key}={value}" for key, value in self._changes().items()]
        return f"{self.name}:{','.join(options)}".rstrip(":").lower()


def _with_norms(model: nn.Sequential, norm: str) -> nn.Sequential:
    layers: list[nn.Module] = []
    for layer in model[:-1]:
        layers.append(layer)
        if isinstance(layer, nn.Conv2d):
            layers.append(NORMS[norm](layer.out_channels))
        elif isinstance(layer, nn.Linear):
            layers.append((nn.BatchNorm1d if norm == "batch" else NORMS[norm])(layer.out_features))
    return nn.Sequential(*layers, model[-1])


def _dense(*sizes: int) -> Sequence[nn.Module]:
    pairs = zip(sizes, sizes[1:], strict=False)
    return [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())][:-1]


def _check_image(shape: Shape) -> None:
    if len(shape) != 3 or (shape[2] in (1, 3) and shape[0] > 4):
        raise InputError(
            f"this model reads C×H×W images, but the samples have shape {shape}; give images as "
            "uint8, or use model='mlp' or a model of your own"
        )


def _two_convolutions(classes: int, shape: Shape, widths: Shape, hidden: Shape) -> nn.Sequential:
    _check_image(shape)
    channels, *sides = shape
    size, padding = (5, 0) if min(sides) >= 20 else (3, 0) if min(sides) >= 14 else (3, 1)
    layers: list[nn.Module] = []
    for stage, width in enumerate(widths):
        sides = [side + 2 * padding - size + 1 for side in sides]
        # Large images pool harder at the end, which bounds the first dense layer.
        pool = [max(min(2, side), side // 6 if stage else 0) for side in sides]
        # Pooling before the ReLU gives the same values for a quarter of its work.
        layers += [nn.Conv2d(channels, width, size, padding=padding)]
        layers += [nn.MaxPool2d((pool[0], pool[1])), nn.ReLU()]
        channels, sides = width, [side // step for side, step in zip(sides, pool, strict=True)]
    features = channels * math.prod(sides)
    return nn.Sequential(*layers, nn.Flatten(), *_dense(features, *hidden, classes))


def _resnet(
    classes: int, shape: Shape, width: int, depths: Shape, stem: int, norm: str
) -> nn.Sequential:
    """torchvision's network, with its layer names; its own class has no setting for width."""
    from torchvision.models.resnet import BasicBlock

    _check_image(shape)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(shape[0], width, stem, 2 if stem == 7 else 1, stem // 2, bias=False),
        bn1=NORMS[norm](width),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, stride=2, padding=1) if stem == 7 else nn.Identity(),
    )
    block = partial(BasicBlock, norm_layer=NORMS[norm])
    for stage, depth in enumerate(depths):
        blocks = []
        if stage:
            shrink = nn.Conv2d(width, 2 * width, 1, stride=2, bias=False)
            shortcut = nn.Sequential(shrink, NORMS[norm](2 * width))
            blocks.append(block(width, 2 * width, 2, shortcut))
            width *= 2
        blocks += [block(width, width) for _ in range(depth - len(blocks))]
        layers[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    model = nn.Sequential(OrderedDict(layers, fc=nn.Linear(width, classes)))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return model
