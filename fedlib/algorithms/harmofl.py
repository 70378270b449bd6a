"""HarmoFL, which harmonises images' amplitudes and seeks flat minima."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn

from fedlib.algorithms.base import Client, FedAvg, Server, Settings, Snapshot, Tensors, Terms
from fedlib.errors import check_choice, check_number

if TYPE_CHECKING:
    from fedlib.engine.replica import Replica

AMPLITUDE_DECAY = 0.1


@dataclass(frozen=True)
class HarmoFL(FedAvg):
    """x ← IFFT(A·exp(i·angle FFT x)); the gradient is taken at u + α·g/‖g‖.

    A is each client's running mean amplitude in round 1, and the clients' mean ever after.
    `amplitude` swaps the "zero-frequency" bin alone, as the authors' code does, the "full"
    spectrum, as their paper does, or nothing (None). Samples that are not C×H×W have none.
    Jiang, Wang and Dou, "HarmoFL: Harmonizing Local and Global Drifts in Federated Learning on
    Heterogeneous Medical Images".
    """

    alpha: float = 0.05
    amplitude: str | None = "zero-frequency"
    worth_trying: ClassVar[Settings] = {"alpha": (0.005, 0.05)}

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, "[0, inf)")
        if self.amplitude is not None:
            check_choice("amplitude", self.amplitude, ("zero-frequency", "full"))

    def begin(self, client: Client, server: Server) -> Terms:
        if "amplitude" in server.state:
            return {"amplitude": server.state["amplitude"]}
        if self.amplitude is None or len(server.shape) != 3:
            return {}
        shape = server.shape if self.amplitude == "full" else (server.shape[0], 1, 1)
        return {"amplitude": server.weights.new_zeros(shape), "rate": 1.0}

    def transform(self, x: Tensor, terms: Terms) -> Tensor:
        if "rate" in terms:
            own = spectrum(x, self.amplitude == "full").abs().mean(0)
            terms["amplitude"].lerp_(own, terms["rate"])
            terms["rate"].fill_(AMPLITUDE_DECAY)
        return with_amplitude(x, terms["amplitude"]) if terms else x

    def gradient(self, replica: "Replica", backward: Callable[[], Tensor]) -> Tensor:
        gradient = backward()
        with replica.restored():
            length = gradient.dot(gradient).sqrt() + 1e-12
            replica.weights.addcmul_(gradient, self.alpha / length)
            return backward()

    def finish(self, client: Client, trained: Snapshot, server: Server) -> Tensors:
        if "rate" not in client.terms:
            return {}
        return {"amplitude": client.terms["amplitude"] / server.cohort}

    def aggregate(self, server: Server, mean: Tensor, sums: Tensors) -> Tensor:
        server.state.update(sums)
        return mean

    def test_transform(self, server: Server) -> nn.Module | None:
        return SetAmplitude(server.state["amplitude"]) if server.state else None


class SetAmplitude(nn.Module):
    amplitude: Tensor

    def __init__(self, amplitude: Tensor) -> None:
        super().__init__()
        self.register_buffer("amplitude", amplitude.clone())

    def forward(self, x: Tensor) -> Tensor:
        return with_amplitude(x, self.amplitude)


def spectrum(x: Tensor, full: bool) -> Tensor:
    return torch.fft.fft2(x) if full else x.sum((2, 3), keepdim=True)


def with_amplitude(x: Tensor, amplitude: Tensor) -> Tensor:
    """Images with their own phases and this amplitude: C×H×W, or C×1×1 for bin zero alone."""
    full = amplitude.shape[1:] != (1, 1)
    own = spectrum(x, full)
    if full:
        return torch.fft.ifft2(torch.polar(amplitude, own.angle())).real
    return x + (amplitude.copysign(own) - own) / (x.shape[2] * x.shape[3])
