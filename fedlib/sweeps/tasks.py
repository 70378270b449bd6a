"""A job made ready to run: its key settled, and its data held where that could change."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedlib.data import sources
from fedlib.errors import InputError
from fedlib.runs import keys
from fedlib.store import records
from fedlib.store.identity import digest
from fedlib.sweeps.jobs import AnyJob, Record

SKIPPED: Record = {"status": "skipped", "error": "the time budget ran out"}


@dataclass
class Task:
    job: AnyJob
    specification: keys.Specification
    data_digest: str | None

    @classmethod
    def of(cls, job: AnyJob, any_copy: bool, read: dict[Any, Any]) -> "Task":
        """`read` holds what the sweep's other jobs have read."""
        data, seed = job.federation.data, job.federation.seed
        if not sources.is_built_in(data):
            # A user's data is read now and travels with the job, so it cannot change under its key.
            if id(data) not in read:
                read[id(data)] = sources.load_once(data, seed, read)
            job = job.on(job.federation.reread(read[id(data)]))
            return cls(job, job.whole_specification(), job.federation.source.digest)
        if sources.is_at_hand(data) and not any_copy and (data, seed) not in read:
            read[data, seed] = sources.load_once(data, seed, read).digest
        return cls(
            job, job.on(job.federation.reread()).whole_specification(), read.get((data, seed))
        )

    @cached_property
    def key(self) -> str:
        return digest(self.specification)

    def fresh_job(self) -> AnyJob:
        """A copy whose splits, and whose built-in data, are freed when it is dropped."""
        federation = self.job.federation
        held = None if sources.is_built_in(federation.data) else federation.source
        return self.job.on(federation.reread(held))

    def recorded(self, folder: Path) -> Record | None:
        same = keys.synonyms(self.specification, self.job.federation)
        found = (records.find(folder, digest(whole), self.data_digest) for whole in same)
        return next(filter(None, found), None)

    def write(self, folder: Path, result: Record, checkpoint: Path | None = None) -> Record:
        """The record. If it cannot be written, the caller still gets its scores."""
        try:
            record = records.write(folder, self.specification, result)
        except OSError as error:
            warnings.warn(f"a result is in the table, but has no record: {error}", stacklevel=2)
            return {"specification": self.specification, **result}
        if checkpoint:
            checkpoint.unlink(missing_ok=True)
        return record


def failure(job: AnyJob, error: BaseException) -> Record:
    reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    warnings.warn(f"{job.algorithm.name} on {job.federation} failed: {reason}", stacklevel=2)
    return {"status": "failed", "error": reason}
