"""FedAvg, whose methods are the hooks that every other algorithm overrides or passes on."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedlib.algorithms.context import Client, Server, Snapshot, Tensors, Terms, Upload
from fedlib.errors import InputError
from fedlib.recipe import Recipe

if TYPE_CHECKING:
    from fedlib.engine.replica import Replica

Settings = dict[str, Sequence[Any]]
STEP_HOOKS = ("transform", "loss", "gradient", "correct")
CLIENT_HOOKS = ("begin", "finish", "send", "test_transform")
HOOKS = ("personal", *CLIENT_HOOKS, *STEP_HOOKS, "select", "combine", "aggregate", "scored")


@dataclass(frozen=True)
class FedAvg:
    """w ← Σ p_i·u_i, where u_i is w after client i's local SGD.

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data".
    """

    # Raise it when the algorithm comes to compute something else, so that old records miss.
    revision: ClassVar[int] = 1
    assumes_sgd: ClassVar[bool] = False
    # Its formula is wrong if the server has anything but the true mean of the clients' models.
    assumes_mean: ClassVar[bool] = False
    # Its own `loss` does not favour any class, so its probabilities are still calibrated.
    calibrated: ClassVar[bool] = False
    # The promise of docs/training.md, "Your own code". A class that adds methods must repeat it.
    replayable: ClassVar[bool] = True
    # Entries of `server.state` that no client reads, so that are not sent. A subclass that
    # adds a client's hook must repeat it.
    server_only: ClassVar[tuple[str, ...]] = ()
    # The values of its settings that `search` and `compare` try, beside those that it has.
    worth_trying: ClassVar[Settings] = {}
    # Nothing unnoised may shape its model: neither validation data nor the classes' shares.
    is_private: ClassVar[bool] = False

    # The settings that were passed to it. As a slot, it is no part of a record's key.
    __slots__ = ("__dict__", "__weakref__", "_given")
    _given: ClassVar[set[str]]

    def __new__(cls, *values: Any, **named: Any) -> Self:
        algorithm = super().__new__(cls)
        object.__setattr__(algorithm, "_given", {*cls.__match_args__[: len(values)], *named})
        return algorithm

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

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

    # The client's half of a round

    def begin(self, client: Client, server: Server) -> Terms:
        """The terms of a client's steps. A `Snapshot` reaches them as a frozen model."""
        return {}

    def transform(self, x: Tensor, terms: Terms) -> Tensor:
        """A training batch, as [0, 1] pixels before they are standardised."""
        return x

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, terms: Terms) -> Tensor:
        return F.cross_entropy(model(x), y)

    def gradient(self, replica: "Replica", backward: Callable[[], Tensor]) -> Tensor:
        """The flat gradient to step with. `backward()` gives it at the replica's weights."""
        return backward()

    def correct(self, gradient: Tensor, weights: Tensor, terms: Terms) -> Tensor | None:
        """Change the clipped gradient for the optimiser: in place, or by returning it."""
        return None

    def finish(self, client: Client, trained: Snapshot, server: Server) -> Tensors:
        """Update `client.state`, and return tensors for the server to sum over the round."""
        return {}

    def send(self, client: Client, upload: Upload, server: Server) -> Upload:
        """What leaves the client in place of this upload."""
        return upload

    # The server's half

    def select(self, server: Server, drawn: list[int]) -> Iterable[int]:
        """This round's clients, given those that the recipe drew. Any may be chosen, or none."""
        return drawn

    def combine(self, server: Server, uploads: list[Upload]) -> Upload:
        """One upload that stands for all of the round's. Overriding it keeps them all in memory."""
        return weighted_mean(server, uploads, sum(upload.samples for upload in uploads))

    def aggregate(self, server: Server, mean: Tensor, sums: Tensors) -> Tensor:
        """The next global weights, given those of the combined upload, and its summed extras.

        `mean` is Σ p_i·u_i, unless `combine` or the uploads' `importance` weighs them otherwise.
        """
        return mean

    def scored(self, server: Server) -> Tensor:
        """The weights to evaluate and hand to the user."""
        return server.weights

    def test_transform(self, server: Server) -> nn.Module | None:
        """What `transform` becomes in the trained model."""
        return None


@dataclass(frozen=True)
class Wrapper(FedAvg):
    """It passes every hook that it does not override to the `algorithm` inside."""

    algorithm: FedAvg = FedAvg()

    def __post_init__(self) -> None:
        from fedlib.algorithms import resolve  # the names include the wrappers' own

        object.__setattr__(self, "algorithm", resolve(self.algorithm))
        if self.algorithm.is_private:
            raise self.refusal("its noise is measured for a plain sum, so Private goes outermost")
        if self.assumes_mean:
            raise self.refusal("its formula needs the true mean of the clients' models")

    @property
    def name(self) -> str:
        return f"{super().name}+{self.algorithm.name}"

    @property
    def worth_trying(self) -> Settings:  # type: ignore[override]
        return {"algorithm": variants_of(self.algorithm)}

    def check(self, recipe: Recipe) -> None:
        self.algorithm.check(recipe)

    def check_clients(self, clients: int, cohort: int) -> None:
        """Refuse a federation of this size, or this usual size of a round."""

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{type(self).__name__} cannot wrap {self.algorithm.name}: {reason}")


def _passed_on(hook: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self.algorithm, hook)(*arguments)


for _hook in HOOKS:
    setattr(Wrapper, _hook, _passed_on(_hook))
for _trait in ("assumes_sgd", "assumes_mean", "calibrated"):
    setattr(Wrapper, _trait, property(operator.attrgetter(f"algorithm.{_trait}")))


def parts_of(algorithm: FedAvg) -> list[FedAvg]:
    """Its wrappers, the outermost first, and then what they wrap."""
    inner = parts_of(algorithm.algorithm) if isinstance(algorithm, Wrapper) else []
    return [algorithm, *inner]


def variants_of(algorithm: FedAvg) -> list[FedAvg]:
    """With each value that it says is worth trying, of the settings that nobody gave."""
    defaults = {field.name: field.default for field in fields(algorithm)}
    found = []
    for name, values in algorithm.worth_trying.items():
        if name not in defaults:
            raise InputError(f"{algorithm.name} has no field {name!r}; is it a dataclass?")
        held = getattr(algorithm, name)
        is_open = name not in algorithm._given and held == defaults[name]
        if is_open or isinstance(held, FedAvg):  # what it wraps has left out its own given ones
            found += [replace(algorithm, **{name: value}) for value in values]
    return found


def weighted_mean(
    server: Server, uploads: Iterable[Upload], samples: int, dtype: torch.dtype | None = None
) -> Upload:
    """The mean by size of uploads that hold so many `samples`, taken one upload at a time.

    Extras are summed, and counters take the maximum. A buffer that nobody changed keeps its bits.
    The mean of no uploads is the server's own model. It has no loss.
    """
    weights = torch.zeros_like(server.weights, dtype=dtype)
    buffers = torch.zeros_like(server.buffers)
    changed = torch.zeros_like(buffers, dtype=torch.bool)
    counters: list[Tensor] = []
    sums: Tensors = {}
    shares = []
    total = 0.0
    for upload in uploads:
        share = upload.samples / samples
        importance = share if upload.importance is None else upload.importance
        weights.add_(upload.weights, alpha=importance)
        total += importance
        if len(buffers):
            buffers.add_(upload.buffers, alpha=share)
            changed |= upload.buffers != server.buffers
        counters = list(map(torch.maximum, counters or upload.counters, upload.counters))
        for name, tensor in upload.extras.items():
            sums[name] = sums[name].add_(tensor) if name in sums else tensor.clone()
        shares.append(share)
    no_loss = torch.tensor(torch.nan)
    if not shares:
        return Upload(server.weights.clone(), server.buffers, server.counters, {}, no_loss, 0)
    buffers = (buffers / sum(shares)).where(changed, server.buffers)
    return Upload(weights.div_(total), buffers, counters, sums, no_loss, samples)


def is_calibrated(algorithm: FedAvg) -> bool:
    """A loss that weighs or shifts the classes may have allowed for their priors already."""
    return algorithm.calibrated or not overrides(algorithm, "loss")


def decides_by_prior(algorithm: FedAvg, recipe: Recipe) -> bool:
    return (
        is_calibrated(algorithm)
        and recipe.metric == "balanced_accuracy"
        and not algorithm.is_private
    )


def overrides(algorithm: FedAvg, *hooks: str) -> bool:
    """Whether it, or what it wraps, does more in any of these hooks than FedAvg does."""
    if isinstance(algorithm, Wrapper):
        return overrides(algorithm.algorithm, *hooks) or departs(algorithm, Wrapper, *hooks)
    return departs(algorithm, FedAvg, *hooks)


def departs(algorithm: FedAvg, base: type, *hooks: str) -> bool:
    """Whether any of these hooks is another than the one that this base has."""
    kind = type(algorithm)
    return any(h in vars(algorithm) or getattr(kind, h) is not getattr(base, h, 0) for h in hooks)
