"""Where things are kept, and writes that never leave half a file."""

import json
import os
import platform
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs
import psutil

from fedlib.errors import InputError

ABANDONED_AFTER_SECONDS = 24 * 3600


def data_folder() -> Path:
    return Path(os.environ.get("FEDLIB_DATA") or "data").expanduser()


def results_folder() -> Path:
    return Path(os.environ.get("FEDLIB_RESULTS") or "data/results").expanduser()


def cache_folder() -> Path:
    return Path(os.environ.get("FEDLIB_CACHE") or platformdirs.user_cache_dir("fedlib"))


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old file or the whole new one, whatever stops the writer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = f"{platform.node()}.{os.getpid()}"
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.{writer}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def clear_drafts(path: Path) -> None:
    """Delete what killed writers of this file left. Another machine's are known by their age."""
    for draft in path.parent.glob(f".{path.name}.*.tmp"):
        start, _, pid = draft.stem.rpartition(".")
        killed = start.endswith(f".{platform.node()}") and not psutil.pid_exists(int(pid))
        with suppress(FileNotFoundError):  # its writer has just finished
            if killed or time.time() - draft.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                draft.unlink()


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as file:
        file.write(as_json(content))


def as_json(content: Any) -> bytes:
    text = json.dumps(content, default=lambda a: a.tolist(), separators=(",", ":"), allow_nan=False)
    return f"{text}\n".encode()


def check_writable(folder: Path) -> None:
    """Find out before the work, and not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"?")
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from error


def check_format(path: Path, found: int, supported: int) -> None:
    if found > supported:
        raise InputError(f"{path} has format {found}, from a newer fedlib; upgrade to read it")
