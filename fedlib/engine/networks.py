"""The model of round 0: built, checked on a few samples, and asked what it reads."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fedlib.data.dataset import Dataset
from fedlib.data.preparation import to_pixels
from fedlib.engine import hardware
from fedlib.engine.fast.internals import SafeConvolutions
from fedlib.engine.feed import Draw, torch_seed
from fedlib.errors import InputError
from fedlib.memory import check_memory
from fedlib.models import Network
from fedlib.recipe import Recipe
from fedlib.runs.model import logits_in, parts_of

COPIES_IN_TRAINING = 12


def initial_model(recipe: Recipe, data: Dataset, seed: int) -> nn.Module:
    """It depends on the seed, and on no global generator."""
    network, generator = recipe.network, torch.Generator().manual_seed(torch_seed(seed, Draw.MODEL))
    with hardware.engine_settings(), hardware.drawing_from(generator):
        if isinstance(network, Network):
            if (network.width or 0) * max(network.width or 0, data.x_train[0].size) > 2**17:
                with torch.device("meta"):
                    size = sum(
                        p.nbytes for p in network.build(data.classes, data.shape).parameters()
                    )
                check_memory(f"training {network}", COPIES_IN_TRAINING * size, "lower its width")
            return network.build(data.classes, data.shape)
        model = network if isinstance(network, nn.Module) else _call(network, data.classes)
        if not isinstance(model, nn.Module):
            raise InputError(f"model must give an nn.Module, not {type(model).__name__}")
        try:
            model = copy.deepcopy(model).cpu().float()
        except Exception as error:
            raise InputError(
                f"the model cannot be copied, as each client needs: {error}"
            ) from error
        held = _held_in_eval(model)
        _check_logits(model.eval(), data)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("the model has no parameter to train")
    model.train()
    for layer in held:
        layer.training = False
    return model


def _call(make: Callable[..., Any], classes: int) -> Any:
    """torchvision's and timm's first argument asks for pretrained weights, not for classes."""
    parameters = inspect.signature(make).parameters
    first = next(iter(parameters.values()), None)
    if first is None:
        return make()
    by_name = first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD) or "num_classes" in parameters
    return (
        make(num_classes=classes)
        if by_name or first.name in ("weights", "pretrained")
        else make(classes)
    )


def _held_in_eval(part: nn.Module, parent_trains: bool = False) -> list[nn.Module]:
    """The layers that are in eval mode on purpose: frozen parts, and single layers put there."""
    parameters, children = list(part.parameters()), list(part.children())
    frozen = bool(parameters) and not any(parameter.requires_grad for parameter in parameters)
    if not part.training and (frozen or parent_trains and not children):
        return [layer for layer in part.modules() if not layer.training]
    return [layer for child in children for layer in _held_in_eval(child, part.training)]


def _run(model: nn.Module, x: Tensor) -> tuple[Any, bool]:
    """The output, and whether the model took integers alone."""
    with SafeConvolutions():
        try:
            return model(to_pixels(x).float().contiguous()), False
        except Exception:
            if x.dtype != torch.int64:
                raise
            return model(x), True


def _check_logits(model: nn.Module, data: Dataset) -> None:
    try:  # this also gives lazy layers their shapes
        output = _run(model, data.tensors[0][[0, -1]])[0]
    except Exception as error:
        raise InputError(f"the model cannot read samples of {data.shape}: {error}") from error
    logits = logits_in(output, data.classes)
    if logits.shape != (2, data.classes):
        raise InputError(
            f"the model must give 2×{data.classes} logits for 2 samples, not {tuple(logits.shape)}"
        )
    last = logits.grad_fn.name() if logits.grad_fn else ""
    adds_up = (logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-5).all()
    if adds_up or last.startswith(("Softmax", "Sigmoid")):
        raise InputError("the model gives probabilities; remove its last softmax or sigmoid")
    named = hasattr(output, "logits") or isinstance(output, dict) and "logits" in output
    for other in [] if named or output is logits else parts_of(output):
        forms = (other, other.softmax(1)) if other.shape == logits.shape else ()
        if forms and not any(form.allclose(logits.softmax(1)) for form in forms):
            raise InputError("two of the model's outputs could be its logits; call one `logits`")
    for layer in model.modules():  # what a layer keeps of its last batch could not be copied
        for name, value in vars(layer).items():
            if isinstance(value, Tensor) and value.grad_fn is not None:
                vars(layer)[name] = value.detach()


def inputs_of(model: nn.Module, data: Dataset) -> tuple[bool, Tensor | None]:
    """Whether the model takes integers alone, and which of a sample's values it looks up."""
    x = data.tensors[0][:: 1 + len(data.y_train) // 1000]
    if data.is_images or not (whole := ((x % 1 == 0) & (x >= 0)).all(0, keepdim=True)).any():
        return x.dtype == torch.int64 and _run(copy.deepcopy(model).eval(), x[:2])[1], None
    # No gradient flows back to a value that is used as an index.
    model, generator = copy.deepcopy(model).eval(), torch.Generator().manual_seed(0)
    with hardware.drawing_from(generator):
        if _run(model, x[:2])[1]:
            return True, None
        flags = (
            torch.randint(2, (8, *data.shape))
            .float()
            .minimum(x.amax(0).abs().ceil())
            .requires_grad_()
        )
        logits = logits_in(_run(model, flags)[0], data.classes)
        if not logits.requires_grad:
            return False, None
        with SafeConvolutions():
            [gradient] = torch.autograd.grad(
                (logits * torch.rand_like(logits)).sum(), flags, allow_unused=True
            )
    if gradient is None:
        return x.dtype == torch.int64, whole
    tokens = whole & (gradient == 0).all(0, keepdim=True)
    return False, tokens if gradient.any() and tokens.any() and x.ndim == 2 else None


def layers_as_called(model: nn.Module, x: Tensor) -> dict[str, nn.Module]:
    """The layers that hold tensors of their own. Those that are never called come first."""
    twin, called = copy.deepcopy(model).eval(), list[str]()
    for name, layer in twin.named_modules():
        layer.register_forward_pre_hook(lambda *_, name=name: called.append(name))
    with torch.no_grad(), hardware.drawing_from(torch.Generator()):
        _run(twin, x)
    last_call = {name: place for place, name in enumerate(called)}
    holders = [
        (n, m) for n, m in model.named_modules() if [*m.parameters(False), *m.buffers(False)]
    ]
    return dict(sorted(holders, key=lambda pair: last_call.get(pair[0], -1)))


def convolves(model: nn.Module) -> bool:
    return any(parameter.ndim > 3 for parameter in model.parameters())
