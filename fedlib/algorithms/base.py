"""FedAvg, whose methods are the hooks that every other algorithm overrides."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from fedlib.algorithms.context import Client, Server, Tensors, Terms
from fedlib.engine.replica import Replica, Snapshot
from fedlib.errors import InputError
from fedlib.recipe import Recipe

Settings = dict[str, Sequence[Any]]


@dataclass(frozen=True)
class FedAvg:
    """w ← Σ p_i·u_i, where u_i is w after client i's local SGD.

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data".

    `transform`, `loss`, `gradient` and `correct` make up the local step, which may be recorded
    once and replayed: whatever differs between clients or rounds must reach them through `terms`.
    """

    # Raise it when the algorithm comes to compute something else, so that old records miss.
    revision: ClassVar[int] = 1
    assumes_sgd: ClassVar[bool] = False
    # The values of its settings that `search` and `compare` try, beside those that it has.
    worth_trying: ClassVar[Settings] = {}
    # Model-sized tensors that it sends in a round, beyond the model down and the model up.
    also_sends: ClassVar[int] = 0

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def check(self, recipe: Recipe) -> None:
        if self.assumes_sgd and recipe.optimiser != "sgd":
            raise InputError(
                f"{self.name}'s formula assumes SGD, and is wrong under {recipe.optimiser}"
            )

    def personal(self, layers: dict[str, nn.Module]) -> Iterable[str]:
        """The layers, parameters or buffers that stay on each client, by name.

        `layers` are those that hold tensors of their own, in the order that the model calls them.
        """
        return ()

    def begin(self, client: Client, server: Server) -> Terms:
        """The terms of a client's steps. A `Snapshot` reaches them as a frozen model."""
        return {}

    def transform(self, x: Tensor, terms: Terms) -> Tensor:
        """A training batch, as [0, 1] pixels before they are standardised."""
        return x

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, terms: Terms) -> Tensor:
        return F.cross_entropy(model(x), y)

    def gradient(self, replica: Replica, backward: Callable[[], Tensor]) -> Tensor:
        """The flat gradient to step with. `backward()` gives it at the replica's weights."""
        return backward()

    def correct(self, gradient: Tensor, weights: Tensor, terms: Terms) -> Tensor | None:
        """Change the clipped gradient for the optimiser: in place, or by returning it."""
        return None

    def finish(self, client: Client, trained: Snapshot, server: Server) -> Tensors:
        """Update `client.state`, and return tensors for the server to sum over the round."""
        return {}

    def aggregate(self, server: Server, mean: Tensor, sums: Tensors) -> Tensor:
        """The next global weights, given Σ p_i·u_i and the sums of what `finish` returned."""
        return mean

    def scored(self, server: Server) -> Tensor:
        """The weights to evaluate and hand to the user."""
        return server.weights

    def test_transform(self, server: Server) -> nn.Module | None:
        """What `transform` becomes in the trained model."""
        return None


def overrides(algorithm: FedAvg, *hooks: str) -> bool:
    return any(getattr(type(algorithm), hook) is not getattr(FedAvg, hook) for hook in hooks)
