"""Whether an algorithm or a layer runs a user's own code, and whether anyone vouches for it."""

import difflib
import inspect
from collections.abc import Iterator

from fedlib.algorithms.base import CLIENT_HOOKS, HOOKS, FedAvg, Wrapper, departs, parts_of
from fedlib.algorithms.context import Tensors
from fedlib.algorithms.drift import FedNova
from fedlib.algorithms.regularised import FedDyn
from fedlib.errors import InputError

KNOWN_MODULES = ("fedlib.", "torch.nn.modules.")
KNOWN_CLASSES = {
    ("torchvision.models.resnet", name) for name in ("ResNet", "BasicBlock", "Bottleneck")
}
NO_PART_OF_TRAINING = ("name", "check", "extra_repr", "reset_parameters")
OFTEN_EXTENDED = ("select", "send", "combine", "aggregate")  # as in select_clients


def _methods(kind: type) -> dict[str, object]:
    return {
        name: member
        for name, member in vars(kind).items()
        if callable(member) or hasattr(member, "__get__") and not inspect.ismemberdescriptor(member)
        if name == "__call__" or not (name.startswith("__") or name in NO_PART_OF_TRAINING)
    }


def own_classes(thing: object) -> list[type]:
    """The classes that give it methods, other than the library's and torch's stock layers."""
    return [
        kind
        for kind in type(thing).__mro__
        if not kind.__module__.startswith(KNOWN_MODULES)
        and (kind.__module__, kind.__name__) not in KNOWN_CLASSES
        and _methods(kind)
    ]


def is_built_in(algorithm: FedAvg) -> bool:
    return not any(own_classes(part) or vars(part).keys() & HOOKS for part in parts_of(algorithm))


def read_by_clients(algorithm: FedAvg, state: Tensors) -> Tensors:
    """The part of the server's state that is sent. The library's wrappers read none of it."""
    own = {name for kind in own_classes(algorithm) for name in vars(kind)}
    if isinstance(algorithm, Wrapper) and own.isdisjoint(CLIENT_HOOKS):
        return read_by_clients(algorithm.algorithm, state)
    if not departs(algorithm, FedAvg, *CLIENT_HOOKS):
        return {}
    declarer = next(kind for kind in type(algorithm).__mro__ if "server_only" in vars(kind))
    unsent = () if departs(algorithm, declarer, *CLIENT_HOOKS) else algorithm.server_only
    return {name: value for name, value in state.items() if name not in unsent}


def is_vouched_for(thing: object) -> bool:
    """A class that sets `replayable` speaks for itself and its bases, and not for subclasses."""
    if "replayable" in vars(thing):
        return bool(vars(thing)["replayable"])
    if isinstance(thing, Wrapper) and not is_vouched_for(thing.algorithm):
        return False
    vouchers = [kind for kind in type(thing).__mro__ if vars(kind).get("replayable")]
    patched = any(hasattr(type(thing), name) and callable(v) for name, v in vars(thing).items())
    covered = all(any(issubclass(v, kind) for v in vouchers) for kind in own_classes(thing))
    return covered and not patched and getattr(thing, "replayable", True)


def check_spelling(algorithm: FedAvg) -> None:
    """Refuse a method that is nearly a hook's name, unless the class itself calls it."""
    methods = {k: v for kind in own_classes(algorithm) for k, v in _methods(kind).items()}
    called = {name for method in methods.values() for name in _names_in(method)}
    for name in methods.keys() - called - set(dir(FedAvg)):
        close = difflib.get_close_matches(name.lower(), HOOKS, n=1, cutoff=0.8)
        close += [hook for hook in OFTEN_EXTENDED if name.startswith(f"{hook}_")]
        if close and close[0] not in methods:
            raise InputError(
                f"{type(algorithm).__name__}.{name} would never be called; did you mean "
                f"`{close[0]}`? If it is no hook, give it another name"
            )


def check_upgrade(algorithm: FedAvg) -> None:
    """Refuse a subclass that may expect its parent's update in the sums of `finish`."""
    for kind in (FedDyn, FedNova):
        changes = isinstance(algorithm, kind) and departs(algorithm, kind, "finish", "aggregate")
        if changes and not departs(algorithm, kind, "send"):
            raise InputError(
                f"{kind.__name__}'s update is in `upload.weights` and `mean`, and no longer in "
                f"what `finish` returns. Give {type(algorithm).__name__} a `send` that returns "
                "super().send(client, upload, server), and make any change to the update there"
            )


def _names_in(code: object) -> Iterator[str]:
    code = getattr(code, "__code__", code)
    yield from getattr(code, "co_names", ())
    for constant in getattr(code, "co_consts", ()):
        yield from _names_in(constant)
