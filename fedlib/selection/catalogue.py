"""Known federations: each under a recipe, with its fingerprint and every candidate's curve."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from fedlib.errors import InputError
from fedlib.metrics import score
from fedlib.selection.features import features
from fedlib.selection.fingerprints import Fingerprint
from fedlib.store.files import check_format, write_json

FORMAT = 1
SHIPPED = Path(__file__).with_name("catalogue.json")


@dataclass(frozen=True, eq=False)
class Entry:
    key: str  # of its fingerprint's record
    data: str
    partition: str
    recipe: dict[str, Any]
    fingerprint: Fingerprint
    curves: dict[str, list[float] | None]  # None where the run diverged
    hardware: str

    @cached_property
    def scores(self) -> dict[str, float]:
        """In points. A diverged run scores 0, and so loses to every other."""
        return {name: 100 * score(curve) if curve else 0.0 for name, curve in self.curves.items()}

    @cached_property
    def features(self) -> dict[str, float]:
        return features(self.fingerprint, self.recipe)

    @property
    def winner(self) -> str:
        return max(self.scores, key=self.scores.__getitem__)


class Catalogue:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        merged: dict[str, Entry] = {}
        for entry in entries:  # of one federation under one recipe, every curve is kept
            earlier = merged[entry.key].curves if entry.key in merged else {}
            merged[entry.key] = replace(entry, curves=earlier | entry.curves) if earlier else entry
        self.entries = list(merged.values())

    @classmethod
    def load(cls, path: str | os.PathLike = SHIPPED) -> "Catalogue":
        try:
            stored = json.loads(Path(path).read_bytes())
            check_format(Path(path), stored["format"], FORMAT)
            return cls(
                Entry(**entry | {"fingerprint": Fingerprint.from_json(entry["fingerprint"])})
                for entry in stored["entries"]
            )
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a readable catalogue: {error}") from error

    def save(self, path: str | os.PathLike) -> None:
        entries = []
        for entry in self.entries:
            stored = {field.name: getattr(entry, field.name) for field in fields(entry)}
            entries.append(stored | {"fingerprint": entry.fingerprint.to_json()})
        write_json(Path(path), {"format": FORMAT, "entries": entries})

    @property
    def candidates(self) -> list[str]:
        return list(dict.fromkeys(name for entry in self.entries for name in entry.curves))

    def scores(self) -> pd.DataFrame:
        """Entries × candidates, in points."""
        return pd.DataFrame([entry.scores for entry in self.entries])

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"data": e.data, "partition": e.partition, "clients": len(e.fingerprint.sizes)}
            | e.recipe
            | {"winner": e.winner}
            for e in self.entries
        )

    def __add__(self, other: "Catalogue") -> "Catalogue":
        return Catalogue(self.entries + other.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"Catalogue({len(self)} entries; {', '.join(self.candidates)})"
