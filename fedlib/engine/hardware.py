"""What the machine offers, and torch's global settings, borrowed and given back."""

import ctypes
import os
import platform
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from fedlib import memory
from fedlib.engine.fast.internals import without_vmap_warnings
from fedlib.engine.randomness import CPU
from fedlib.errors import InputError

GPU_LANES = 10
MEMORY_SHARE = 0.8
CUDNN = {"deterministic": True, "benchmark": False}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def pick_device(name: str | torch.device | None = None) -> torch.device:
    name = str(name or os.environ.get("FEDLIB_DEVICE") or "")
    if name == "cpu" or not (name or torch.cuda.is_available()):
        return CPU
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if gpus and name in ("", "cuda"):
        return torch.device("cuda", torch.cuda.current_device())
    if name not in gpus:
        raise InputError(f"device {name!r} is not here; choose from {', '.join(['cpu', *gpus])}")
    return torch.device(name)


def most_lanes(device: torch.device) -> int:
    if device.type == "cuda":
        return GPU_LANES
    with _Borrowed.lock:
        return _Borrowed.cores if _Borrowed.users else torch.get_num_threads()


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return memory.available()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def usable_memory(device: torch.device) -> float:
    return MEMORY_SHARE * free_memory(device)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} CPU"


def record_stream(tensors: Iterable[object]) -> None:
    """This thread's stream reads these: their memory must not be reused until it has."""
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


class _Borrowed:
    """The settings of the whole process are changed by the first run, and restored by the last."""

    lock = threading.Lock()
    undo = ExitStack()
    users = 0
    cores = 1


@contextmanager
def engine_settings() -> Iterator[None]:
    """torch as the engine expects it, whatever the caller has set; one core for this thread."""
    with _Borrowed.lock:
        if not _Borrowed.users:
            _Borrowed.cores = torch.get_num_threads()
            _borrow_process_settings(_Borrowed.undo)
        _Borrowed.users += 1
    before = torch.get_num_threads()  # a thread's first call resets its count, so make it now
    torch.set_num_threads(1)
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(kind, enabled=False))
            if torch.get_default_device() != CPU:
                stack.enter_context(CPU)
            yield
    finally:
        with _Borrowed.lock:
            _Borrowed.users -= 1
            torch.set_num_threads(before if _Borrowed.users else _Borrowed.cores)
            if not _Borrowed.users:
                _Borrowed.undo.close()


def _borrow_process_settings(undo: ExitStack) -> None:
    def restore(owner: object, name: str) -> None:
        undo.callback(setattr, owner, name, getattr(owner, name))

    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    undo.enter_context(without_vmap_warnings())
    _keep_freed_memory()

    # True float32. Torch's older switches set its newer ones too, and cannot be read once a user
    # has set those.
    backends: Any = torch.backends
    for owner in (backends.cuda.matmul, backends.mkldnn.matmul):
        restore(owner, "fp32_precision")
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    if torch.cuda.is_available():
        for name, value in ({"enabled": True, "allow_tf32": False} | CUDNN).items():
            with suppress(RuntimeError):
                restore(backends.cudnn, name)
            setattr(backends.cudnn, name, value)


def _keep_freed_memory() -> None:
    """Or every step pays page faults for its activations: a quarter of its time."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(M_TRIM_THRESHOLD, 128 * 2**20)
