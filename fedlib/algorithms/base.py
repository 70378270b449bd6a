"""FedAvg, whose methods are the hooks that every other algorithm overrides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from fedlib.recipe import Recipe
from fedlib.replica import Replica, Snapshot

Tensors = dict[str, Tensor]
Terms = dict[str, Any]


@dataclass
class Server:
    """The global model, flat. `state` lasts for the run; only `aggregate` may change it."""

    weights: Tensor
    buffers: Tensor
    counters: list[Tensor]
    recipe: Recipe
    clients: int
    shape: tuple[int, ...]  # of one sample
    round: int = 0
    cohort: int = 0  # how many clients train in this round
    state: Tensors = field(default_factory=dict)

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.weights, self.buffers)


@dataclass
class Client:
    """One client in one round. `state` is empty at first, and lasts between its rounds."""

    index: int
    label_counts: Tensor
    share: float  # q: its part of all samples
    weight: float  # p: its part of this round's samples
    steps: int
    state: Tensors
    terms: Terms = field(default_factory=dict)


@dataclass(frozen=True)
class FedAvg:
    """w ← Σ p_i·u_i, where u_i is w after client i's local SGD.

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data".

    `transform`, `loss`, `gradient` and `correct` make up the local step, which a GPU records
    once and replays: whatever differs between clients or rounds must reach them through `terms`.
    """

    # Raise it when the algorithm comes to compute something else, so that old records miss.
    revision: ClassVar[int] = 1

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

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

    def correct(self, gradient: Tensor, weights: Tensor, terms: Terms) -> None:
        """Change the gradient in place: after clipping, before weight decay and momentum."""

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
