"""The model of round 0: built, checked on a few samples, and asked what it reads."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedlib import ensemble
from fedlib.data.dataset import Dataset
from fedlib.data.preparation import to_pixels
from fedlib.engine import hardware
from fedlib.engine.fast.convolutions import SafeConvolutions
from fedlib.engine.randomness import Draw, Generators, derived_seed
from fedlib.engine.replica import copy_of
from fedlib.errors import InputError
from fedlib.memory import check_memory
from fedlib.models import Network
from fedlib.recipe import Recipe
from fedlib.store.identity import describe

COPIES_IN_TRAINING = 12
WIDE_FROM = 2**17  # values in one layer


def initial_model(recipe: Recipe, data: Dataset, seed: int, private: bool = False) -> nn.Module:
    """It depends on the seed, and on no global generator."""
    network = recipe.network
    with hardware.engine_settings(), Generators(seed=derived_seed(seed, Draw.MODEL)):
        if isinstance(network, Network):
            _check_width(network, data)
            built = network.build(data.classes, data.shape)
            if isinstance(built, ensemble.Linear):
                built.start_from(data.tensors[1].bincount())
            return built
        model = own_model(network, data.classes)
        try:
            original, model = model, copy_of(model).cpu()
        except Exception as error:
            message = f"the model cannot be copied, as each client needs: {error}"
            raise InputError(message) from error
        if any(parameter.is_complex() for parameter in model.parameters()):
            raise InputError("the model has complex parameters; keep them as pairs of real ones")
        held = _held_in_eval(model)
        _check_own_weights(_checked_logits(model.float().eval(), data), original)
        if private:
            _check_keeps_no_trace(original, data)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("the model has no parameter to train")
    model.train()
    for layer in held:
        layer.training = False
    return model


def own_model(given: nn.Module | Callable[..., nn.Module], classes: int) -> nn.Module:
    """A user's module, or what their function builds."""
    model = given if isinstance(given, nn.Module) else _call_builder(given, classes)
    if not isinstance(model, nn.Module):
        raise InputError(f"model must give an nn.Module, not {type(model).__name__}")
    return model


def logits_in(output: Any, classes: int) -> Tensor:
    """A model's output itself, its `logits`, or the first of its parts with a column a class."""
    if isinstance(output, Tensor):
        return output
    named = _named_logits(output)
    for part in _parts_of(output) if named is None else [named]:
        if part.ndim == 2 and part.shape[1] == classes:
            return part
    raise InputError(f"the model's {type(output).__name__} holds no logits for {classes} classes")


def run_on(model: nn.Module, x: Tensor) -> tuple[Any, bool]:
    """The output for samples as a data set holds them, and whether the model took only integers."""
    with SafeConvolutions():
        try:
            return model(to_pixels(x).float().contiguous()), False
        except Exception:
            if x.dtype != torch.int64:
                raise
            return model(x), True


def inputs_of(recipe: Recipe, model: nn.Module, data: Dataset) -> tuple[bool, Tensor | None]:
    """Whether the model takes integers alone, and which of a sample's values it looks up."""
    if isinstance(recipe.network, Network) or data.is_images:
        return False, None
    x = data.tensors[0][:: 1 + len(data.y_train) // 1000]
    whole = ((x % 1 == 0) & (x >= 0)).all(0, keepdim=True)
    model = copy_of(model).eval()
    with Generators():
        if x.dtype == torch.int64 and run_on(model, x[:2])[1]:
            return True, None
        if not whole.any():
            return False, None
        # No gradient flows back to a value that is used as an index.
        flags = torch.randint(2, (8, *data.shape)).float().minimum(x.amax(0).abs().ceil())
        logits = logits_in(run_on(model, flags.requires_grad_().clone())[0], data.classes)
        if not logits.requires_grad:
            return False, None
        with SafeConvolutions():
            total = (logits * torch.rand_like(logits)).sum()
            [gradient] = torch.autograd.grad(total, flags, allow_unused=True)
    if gradient is None:
        return x.dtype == torch.int64, whole
    tokens = whole & (gradient == 0).all(0, keepdim=True)
    return False, tokens if gradient.any() and tokens.any() and x.ndim == 2 else None


def normalises(model: nn.Module) -> bool:
    """Whether it holds torchvision's `Normalize`, and so expects pixels from 0 to 1."""
    held = [value for layer in model.modules() for value in (layer, *vars(layer).values())]
    composed = [
        step for value in held for step in getattr(value, "__dict__", {}).get("transforms", ())
    ]
    kinds = {kind for value in held + composed for kind in type(value).__mro__}
    return any(k.__name__ == "Normalize" and k.__module__.startswith("torchvision") for k in kinds)


def layers_as_called(model: nn.Module, data: Dataset) -> dict[str, nn.Module]:
    """The layers that hold tensors of their own. Those that are never called come first."""
    twin = copy_of(model).eval()
    calls: list[nn.Module] = []
    for layer in twin.modules():
        layer.register_forward_pre_hook(lambda layer, _: calls.append(layer))
    with torch.no_grad(), Generators():
        run_on(twin, data.tensors[0][[0, -1]])
    names = {layer: name for name, layer in twin.named_modules()}
    last_call = {names[layer]: place for place, layer in enumerate(calls)}
    holders = {
        name: layer
        for name, layer in model.named_modules()
        if [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
    }
    return dict(sorted(holders.items(), key=lambda pair: last_call.get(pair[0], -1)))


def _check_width(network: Network, data: Dataset) -> None:
    width = network.width or 0
    if width * max(width, data.x_train[0].size) > WIDE_FROM:
        with torch.device("meta"):
            size = sum(p.nbytes for p in network.build(data.classes, data.shape).parameters())
        check_memory(f"training {network}", COPIES_IN_TRAINING * size, "lower its width")


def _call_builder(build: Callable[..., nn.Module], classes: int) -> nn.Module:
    """torchvision's and timm's first argument asks for pretrained weights, not for classes."""
    parameters = inspect.signature(build).parameters
    first = next(iter(parameters.values()), None)
    if first is None:
        return build()
    by_name = first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD) or "num_classes" in parameters
    if by_name or first.name in ("weights", "pretrained"):
        return build(num_classes=classes)
    return build(classes)


def _held_in_eval(part: nn.Module, parent_trains: bool = False) -> list[nn.Module]:
    """The layers that are in eval mode on purpose: frozen parts, and single layers put there."""
    parameters, children = list(part.parameters()), list(part.children())
    frozen = bool(parameters) and not any(parameter.requires_grad for parameter in parameters)
    if not part.training and (frozen or parent_trains and not children):
        return [layer for layer in part.modules() if not layer.training]
    return [layer for child in children for layer in _held_in_eval(child, part.training)]


def _named_logits(output: object) -> Tensor | None:
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)


def _parts_of(output: Any) -> list[Tensor]:
    if isinstance(output, Mapping):
        output = output.values()
    elif not isinstance(output, tuple | list):
        output = getattr(output, "__dict__", {}).values()
    return [part for part in output if isinstance(part, Tensor)]


def _check_own_weights(logits: Tensor, original: nn.Module) -> None:
    theirs = [p for p in original.parameters() if p.requires_grad and not is_lazy(p)]
    if theirs and logits.requires_grad:
        with SafeConvolutions():
            gradients = torch.autograd.grad(logits.sum(), theirs, allow_unused=True)
        if any(gradient is not None for gradient in gradients):
            raise InputError(
                "a copy of the model still uses the original's layers, which would never train; "
                "call them from a method, and not from a lambda or a global"
            )


def _check_keeps_no_trace(original: nn.Module, data: Dataset) -> None:
    """Reading two samples must leave it as reading blank ones does, which allows lazy shapes."""
    samples = data.tensors[0][[0, -1]]
    states = []
    for x in (samples, torch.zeros_like(samples)):
        twin = copy_of(original).cpu().float().eval()
        with Generators():
            run_on(twin, x)
        states.append(describe(twin))
    if states[0] != states[1]:
        raise InputError(
            "this model changes when it reads samples, as Embedding(max_norm=…) or a start that "
            "depends on the data does, and under Private that would reach it without noise"
        )


def _checked_logits(model: nn.Module, data: Dataset) -> Tensor:
    try:  # this also gives lazy layers their shapes
        output = run_on(model, data.tensors[0][[0, -1]])[0]
    except Exception as error:
        raise InputError(f"the model cannot read samples of {data.shape}: {error}") from error
    logits = logits_in(output, data.classes)
    if logits.shape != (2, data.classes):
        raise InputError(
            f"the model must give 2×{data.classes} logits for 2 samples, not {tuple(logits.shape)}"
        )
    if _are_probabilities(logits):
        raise InputError("the model gives probabilities; remove its last softmax or sigmoid")
    if output is not logits and _named_logits(output) is None:
        rivals = [part for part in _parts_of(output) if part.shape == logits.shape]
        same = logits.softmax(1)
        if not all(part.allclose(same) or part.softmax(1).allclose(same) for part in rivals):
            raise InputError("two of the model's outputs could be its logits; call one `logits`")
    for layer in model.modules():  # what a layer keeps of its last batch could not be copied
        for name, value in vars(layer).items():
            if isinstance(value, Tensor) and value.grad_fn is not None:
                vars(layer)[name] = value.detach()
    return logits


def _are_probabilities(output: Tensor) -> bool:
    last = output.grad_fn.name() if output.grad_fn else ""
    adds_up = (output >= 0).all() and ((output.sum(1) - 1).abs() < 1e-5).all()
    return bool(adds_up) or last.startswith(("Softmax", "Sigmoid"))
