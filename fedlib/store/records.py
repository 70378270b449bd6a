"""Finished jobs on disk: <hash of the specification>-<digest of the data>.json."""

import functools
import json
import platform
import subprocess
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedlib.store.files import as_json, check_format, write_json
from fedlib.store.identity import digest

FORMAT = 1


@functools.cache
def provenance() -> dict[str, Any]:
    checkout = Path(__file__).parents[2]
    commit = None
    if (checkout / ".git").exists():
        command = ["git", "-C", str(checkout), "rev-parse", "--short=12", "HEAD"]
        commit = subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    versions = {name: version(name) for name in ("fedlib", "torch", "numpy")}
    return {"versions": versions | {"python": platform.python_version()}, "commit": commit}


def write(folder: Path, specification: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    record = {"format": FORMAT, "specification": specification, **result}
    record = json.loads(as_json(record))
    record["checksum"] = digest(record)
    write_json(folder / f"{digest(specification)}-{record['data_digest'][:8]}.json", record)
    return record


def read(path: Path) -> dict[str, Any] | None:
    """The record, or None with a warning if it is damaged."""
    try:
        record = json.loads(path.read_bytes())
        newer = record["format"] > FORMAT
        content = {name: value for name, value in record.items() if name != "checksum"}
        named = path.name.startswith(digest(record.get("specification")))
        intact = named and record.get("checksum") == digest(content)
    except (ValueError, KeyError, TypeError):
        newer = intact = False
    if newer:
        check_format(path, record["format"], FORMAT)
    if not intact:
        warnings.warn(f"record {path} is damaged, and its job will be trained again", stacklevel=2)
    return record if intact else None


def find(folder: Path, key: str, data_digest: str | None) -> dict[str, Any] | None:
    """A job's record on this copy of the data or, without a digest, on any copy."""
    if data_digest is None:
        paths = sorted(folder.glob(f"{key}-*.json"))
    else:
        paths = [folder / f"{key}-{data_digest[:8]}.json"]
    return next(filter(None, (read(path) for path in paths if path.exists())), None)
