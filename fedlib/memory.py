"""How much memory this process may still take, and the refusal of work that needs more."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from fedlib.errors import InputError

GROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available() -> int:
    """The machine's free memory, or less under a container's, a job's or a shell's limit."""
    return max(0, min([psutil.virtual_memory().available, *_left_under_limits()]))


def _left_under_limits() -> Iterator[int]:
    if not MEMBERSHIP.exists():
        return
    process = psutil.Process()
    if (most := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        yield most - process.memory_info().vms
    for line in MEMBERSHIP.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in ("", "memory"):
            continue
        names = ("limit_in_bytes", "usage_in_bytes") if controller else ("max", "current")
        for level in (Path(group), *Path(group).parents):
            folder = GROUPS / controller / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # no limit is set at this level
                limit, used = (int((folder / f"memory.{name}").read_text()) for name in names)
                parts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = parts.get("total_inactive_file", parts.get("inactive_file", 0))
                yield limit - used + int(cached)


def check_memory(what: str, needed: float, remedy: str, free: float | None = None) -> None:
    free = available() if free is None else free
    if needed > free:
        raise InputError(
            f"{what} needs {needed / 2**30:,.2f} GiB, "
            f"but {max(0, free) / 2**30:,.2f} GiB of memory is free; {remedy}"
        )


def check_data_fits(what: str, needed: float) -> None:
    check_memory(what, needed, "use fewer samples, or a smaller image_size")
