"""Two faults of oneDNN, which runs convolutions on a CPU (seen in torch 2.14)."""

from typing import Any

import torch
from torch import Tensor

from fedlib.engine.fast.internals import Operator, OperatorMode

FORWARD = torch.ops.aten.convolution.default
BACKWARD = torch.ops.aten.convolution_backward.default
AVX2_CHANNELS = 8


class SafeConvolutions(OperatorMode):
    """Steers round the first fault, and notes both.

    With AVX2, a strided 1×1 convolution of fewer than eight channels that lie channels-last writes
    past its buffer. Such a one is done here in float64, which oneDNN leaves to torch's own code.
    In bfloat16, the weight gradient on a map narrower than the stride reads unwritten memory.
    """

    met_overrun = False
    met_narrow_map = False

    def __torch_dispatch__(
        self, operator: Operator, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if operator not in (FORWARD, BACKWARD) or not args[0].is_cpu:
            return operator(*args, **kwargs or {})
        x, weight, _, stride = args[:4] if operator is FORWARD else args[1:5]
        self.met_narrow_map |= x.dtype == torch.bfloat16 and x.shape[-1] < stride[-1]
        pointwise = weight.shape[2:].numel() == 1 and max(stride) > 1
        if not (pointwise and min(weight.shape[:2]) < AVX2_CHANNELS and x.dtype == torch.float32):
            return operator(*args, **kwargs or {})
        self.met_overrun = True
        exact = operator(*(a.double() if isinstance(a, Tensor) else a for a in args))
        if operator is FORWARD:
            return exact.float()
        return tuple(None if gradient is None else gradient.float() for gradient in exact)
