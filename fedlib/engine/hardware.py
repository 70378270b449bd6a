"""What the machine offers, and torch's global state, borrowed and given back."""

import os
import platform
import queue
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import torch

from fedlib.errors import InputError

GPU_LANES = 10
CPU = torch.device("cpu")

# Held for whatever only one thread may do: use the global generator, compile, or capture.
turn = threading.RLock()
_settings_lock, _settings, _settings_users, _cores = threading.Lock(), ExitStack(), 0, 1
_idle_streams: dict[torch.device, queue.SimpleQueue] = {}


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
    return torch.cpu._is_avx512_bf16_supported()


def most_lanes(device: torch.device) -> int:
    if device.type == "cuda":
        return GPU_LANES
    with _settings_lock:
        return _cores if _settings_users else torch.get_num_threads()


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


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


@contextmanager
def own_stream(device: torch.device) -> Iterator["torch.cuda.Stream | None"]:
    if device.type != "cuda":
        yield None
        return
    # torch deals its 32 streams round and round; reusing ours keeps two lanes off the same one.
    idle = _idle_streams.setdefault(device, queue.SimpleQueue())
    try:
        stream = idle.get_nowait()
    except queue.Empty:
        stream = torch.cuda.Stream(device)
    try:
        yield stream
    finally:
        idle.put(stream)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """Dropout and initialisers know only the global generator: make it this one, in turns."""
    shared = default_generator(generator.device)
    with turn:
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


@contextmanager
def engine_settings() -> Iterator[None]:
    """Repeatable, true-float32 cuDNN for as long as any run lasts; one core for this thread."""
    global _settings_users, _cores
    with _settings_lock:
        if not _settings_users:
            _cores = torch.get_num_threads()
            flags = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
            _settings.enter_context(flags)
        _settings_users += 1
    # After freeing a block this large, glibc keeps smaller ones instead of returning them to the
    # system. Otherwise every step pays page faults for its activations: a quarter of its time.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    torch.get_num_threads()  # a thread's first call resets its count, so make it now
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(_cores)
        with _settings_lock:
            _settings_users -= 1
            if not _settings_users:
                _settings.close()
