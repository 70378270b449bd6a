"""What the machine offers, and torch's global state, borrowed and given back."""

import ctypes
import importlib.util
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
from fedlib.errors import InputError

GPU_LANES = 10
TORCH_STREAMS = 32
CUDNN = {"deterministic": True, "benchmark": False}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
CPU = torch.device("cpu")

# Held for whatever only one thread may do: use the global generator, compile, or capture.
turn = threading.RLock()
_settings_lock, _settings, _settings_users, _cores = threading.Lock(), ExitStack(), 0, 1
_idle_streams: dict[torch.device, list[Any]] = {}
_drawing: list[torch.Generator] = []  # by the thread whose turn it is
_stream_returned = threading.Condition()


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


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def most_lanes(device: torch.device) -> int:
    if device.type == "cuda":
        return GPU_LANES
    with _settings_lock:
        return _cores if _settings_users else torch.get_num_threads()


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return memory.available()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def has_compiler(device: torch.device) -> bool:
    return device.type != "cuda" or importlib.util.find_spec("triton") is not None


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} CPU"


def wait(device: torch.device) -> None:
    """Let this thread's stream finish, so that other streams may use what it wrote."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def share(tensors: Iterable[Any]) -> None:
    """This thread's stream reads these: their memory must not be reused until it has."""
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


@contextmanager
def own_streams(device: torch.device, most: int, leaving: int = 0) -> Iterator[list[Any]]:
    """From one to `most` streams that nobody else holds. It waits until it can leave that many."""
    with _stream_returned:
        if device not in _idle_streams:
            # torch deals its streams round and round, so a 33rd would be the first again.
            made = (torch.cuda.Stream(device) for _ in range(TORCH_STREAMS))
            _idle_streams[device] = list({stream.cuda_stream: stream for stream in made}.values())
        idle = _idle_streams[device]
        _stream_returned.wait_for(lambda: len(idle) > leaving)
        taken = [idle.pop() for _ in range(min(most, len(idle) - leaving))]
    try:
        yield taken
    finally:
        with _stream_returned:
            idle += reversed(taken)
            _stream_returned.notify_all()


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Dropout and initialisers know only the global generator: make it this one, in turns."""
    shared = default_generator(generator.device)
    with turn, ExitStack() as stack:
        if _drawing and _drawing[-1] is generator:
            yield
            return
        _drawing.append(generator)
        stack.callback(_drawing.pop)
        if generator.device.type == "cuda":
            before = shared.graphsafe_get_state()
            shared.graphsafe_set_state(generator.graphsafe_get_state())
            try:
                yield
            finally:
                shared.graphsafe_set_state(before)
        else:
            state = shared.get_state()
            shared.set_state(generator.get_state())
            try:
                yield
            finally:
                generator.set_state(shared.get_state())
                shared.set_state(state)


def _borrow(owner: Any, **settings: Any) -> None:
    for name, value in settings.items():
        _settings.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def _keep_freed_memory() -> None:
    """Or every step pays page faults for its activations: a quarter of its time."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(M_TRIM_THRESHOLD, 128 * 2**20)


@contextmanager
def engine_settings() -> Iterator[None]:
    """torch as the engine expects it, whatever the caller has set; one core for this thread."""
    global _settings_users, _cores
    with _settings_lock:
        if not _settings_users:
            _cores = torch.get_num_threads()
            _settings.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            if torch.cuda.is_available():  # repeatable, and true float32
                _borrow(torch.backends.cudnn, enabled=True, **CUDNN)
                # The older switch raises once a user has touched the newer ones.
                with suppress(RuntimeError):
                    _borrow(torch.backends.cudnn, allow_tf32=False)
            # vmap loops over an operator that it has no rule for, which is right and no news.
            warn = torch._C._functorch._set_vmap_fallback_warning_enabled  # type: ignore[attr-defined]
            warn(False)
            _settings.callback(warn, True)
            _keep_freed_memory()
        _settings_users += 1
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
        with _settings_lock:
            _settings_users -= 1
            torch.set_num_threads(before if _settings_users else _cores)
            if not _settings_users:
                _settings.close()
