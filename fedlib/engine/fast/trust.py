"""What is known to be safe to replay and to stack. No trial could tell, so nothing is tried."""

from torch import nn

from fedlib.algorithms import authorship
from fedlib.algorithms.base import FedAvg, parts_of
from fedlib.algorithms.personal import BATCH_NORMS
from fedlib.engine.fast.internals import hooks_on

# These read along an axis that may be the batch's.
ACROSS_SAMPLES = (nn.MultiheadAttention, nn.RNNBase, nn.Softmax2d, *BATCH_NORMS)


def has_own_layers(model: nn.Module) -> bool:
    return any(authorship.own_classes(layer) or _is_patched(layer) for layer in model.modules())


def unvouched(algorithm: FedAvg, model: nn.Module) -> list[str]:
    """The names of the classes that run a user's code, for which nobody has vouched."""
    # A wrapper is named only if what it wraps is vouched for.
    innermost = [part for part in parts_of(algorithm) if not authorship.is_vouched_for(part)][-1:]
    parts = [*innermost, *(layer for layer in model.modules() if not _is_vouched_for(layer))]
    return list(dict.fromkeys(type(part).__name__ for part in parts))


def keeps_samples_apart(model: nn.Module) -> bool:
    """Whether each sample's logits are known to depend on that sample alone."""
    if has_own_layers(model):
        return False
    for layer in model.modules():
        axis = getattr(layer, "dim", getattr(layer, "start_dim", 1))
        within_a_sample = isinstance(axis, int) and (axis > 0 or axis == -1)
        if isinstance(layer, ACROSS_SAMPLES) or not within_a_sample:
            return False
    return True


def _is_vouched_for(layer: nn.Module) -> bool:
    if authorship.own_classes(layer):  # its author knows what functions it holds
        return authorship.is_vouched_for(layer) and not hooks_on(layer)
    return not _is_patched(layer)


def _is_patched(layer: nn.Module) -> bool:
    """Whether it was given a hook, or a function that is not torch's, such as an activation."""
    functions = [value for value in vars(layer).values() if callable(value)]
    torchs = [*vars(nn).values(), *vars(nn.functional).values()]
    return hooks_on(layer) or any(all(f is not known for known in torchs) for f in functions)
