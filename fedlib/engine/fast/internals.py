"""Seeing each of torch's operators as a step calls it, and steering round those that are faulty."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
AVX2_CHANNELS = 8


class Watch(TorchDispatchMode):
    """A mode for this thread alone. torch's own sets global flags, and imports its compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)


class SafeConvolutions(Watch):
    """Two faults of oneDNN, which runs convolutions on a CPU (seen in torch 2.14).

    With AVX2, a strided 1×1 convolution of fewer than eight channels that lie channels-last writes
    past its buffer. Such a one is done here in float64, which oneDNN leaves to torch's own code.
    In bfloat16, the weight gradient on a map narrower than the stride reads unwritten memory.
    """

    met_overrun = met_narrow_map = False

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        backward = operator is aten.convolution_backward.default
        if (backward or operator is aten.convolution.default) and args[0].is_cpu:
            x, weight, _, stride = args[backward : backward + 4]
            self.met_narrow_map |= x.dtype == torch.bfloat16 and x.shape[-1] < stride[-1]
            pointwise = weight.shape[2:].numel() == 1 and max(stride) > 1
            if pointwise and min(weight.shape[:2]) < AVX2_CHANNELS and x.dtype == torch.float32:
                self.met_overrun = True
                found = operator(*(a.double() if isinstance(a, Tensor) else a for a in args))
                return (
                    tuple(t if t is None else t.float() for t in found)
                    if backward
                    else found.float()
                )
        return operator(*args, **kwargs or {})
