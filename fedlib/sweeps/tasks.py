"""A job made ready to run: its settings and key settled, and its data held if that could change."""

import dataclasses
import warnings
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fedlib.data import sources
from fedlib.runs import keys
from fedlib.store import records
from fedlib.store.identity import digest
from fedlib.sweeps.jobs import AnyJob, Record

SKIPPED: Record = {"status": "skipped", "error": "the time budget ran out"}


class Task:
    def __init__(self, job: AnyJob, folder: Path, fresh: bool, any_copy: bool, read: dict) -> None:
        """`read` holds what the sweep's other jobs have read."""
        data = job.federation.data
        seed = job.federation.seed
        if sources.is_built_in(data):
            if sources.is_at_hand(data) and not any_copy and (data, seed) not in read:
                read[data, seed] = sources.load_once(data, seed, read).digest
            self.data_digest = read.get((data, seed))
            federation = job.federation.reread()
        else:
            # A user's data is read now and travels with the job, so it cannot change under its key.
            if (id(data), seed) not in read:  # the seed draws its hold-out
                read[id(data), seed] = sources.load_once(data, seed, read)
            self.data_digest = read[id(data), seed].digest
            federation = job.federation.reread(read[id(data), seed])
        placed = job.on(federation)
        self.job = dataclasses.replace(placed, recipe=placed.resolved_recipe())
        self.specification = self.fresh_job().whole_specification()
        self.key = digest(self.specification)
        self.folder = folder
        self.partial = folder.absolute() / ".partial"
        self.fresh = fresh
        self.handed_back = False  # by a process that could not do it
        self._lock = FileLock(self.partial / f"{self.key}.lock", timeout=0)

    def fresh_job(self) -> AnyJob:
        """A copy whose splits, and whose built-in data, are freed when it is dropped."""
        federation = self.job.federation
        held = None if sources.is_built_in(federation.data) else federation.source
        return self.job.on(federation.reread(held))

    def recorded(self, replay: bool | None) -> Record | None:
        """One that rests on a promise of `replay=True` is served only under that promise."""
        if self.fresh:
            return None
        same = keys.synonyms(self.specification, self.job.federation)
        found = (records.find(self.folder, digest(whole), self.data_digest) for whole in same)
        return next((r for r in found if r and (replay or not r.get("vouched"))), None)

    def unrecorded(self, result: Record) -> Record:
        return {"specification": self.specification} | result

    def write(self, result: Record, checkpoint: Path | None) -> Record:
        """The record. If it cannot be written, the caller still gets its scores."""
        if result == SKIPPED:
            return self.unrecorded(result)
        try:
            record = records.write(self.folder, self.specification, result)
        except OSError as error:
            warnings.warn(f"a result is in the table, but has no record: {error}", stacklevel=2)
            return self.unrecorded(result)
        if checkpoint:
            checkpoint.unlink(missing_ok=True)
        return record

    def lock(self) -> bool:
        """False if another sweep has this job. A lock dies with the process that holds it."""
        with suppress(Timeout):
            self._lock.acquire()
        return self._lock.is_locked

    def unlock(self) -> None:
        if self._lock.is_locked:
            self._lock.release()
            with suppress(OSError):  # whoever comes next finds the record
                Path(self._lock.lock_file).unlink()
