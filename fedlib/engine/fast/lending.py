"""Running a user's model and loss under vmap, on weights that are not the model's own."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedlib.engine.replica import Replica


class Together(nn.ModuleList):
    """Several models, so that `functional_call` can lend weights to all of them for one call."""

    def forward(self, call: Callable[[], Tensor]) -> Tensor:
        return call()


class PlainRules(TorchFunctionMode):
    """vmap's own rules for these two spend many operators on options that are seldom used."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and len(args) == 3 and args[2] is not None:
            return args[0] @ args[1].mT + args[2]
        usual = {"ignore_index": -100, "reduction": "mean", "label_smoothing": 0}
        if function is F.cross_entropy and args[0].ndim == 2 and args[1].shape == (1,):
            options = {name: value for name, value in kwargs.items() if value is not None}
            if options.keys() == usual.keys() and options == usual:
                return -args[0].log_softmax(1).gather(1, args[1][:, None]).view(())
        return function(*args, **kwargs or {})


def lending(
    replicas: list[Replica], values: list[list[Tensor]], call: Callable[[], Tensor]
) -> Tensor:
    """What `call` gives while the replicas' parameters have these values."""
    named = {
        f"{place}.{name}": value
        for place, replica in enumerate(replicas)
        for name, value in zip(replica.named, values[place], strict=True)
    }
    return functional_call(Together(replica.model for replica in replicas), named, call)
