"""Tables: one with a client column, or one for each client."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedlib.data import names
from fedlib.data.dataset import Dataset
from fedlib.data.labels import UNLABELLED
from fedlib.data.names import Reading
from fedlib.data.tables import cells, columns, sheets
from fedlib.errors import InputError

MOST_CLASSES = 100  # above this, a label that is seldom repeated is a measurement or an id


def read(root: Path, files: list[Path], reading: Reading) -> Dataset:
    sheets.check_size(root, files)
    places = names.locate(root, files, reading.layout)
    return from_frames(
        root, {f: (sheets.read_sheet(f, reading.label_names), *places[f]) for f in places}, reading
    )


def splits_of(source: Any, frame: Any, split: str | None) -> np.ndarray:
    """Each row's split: by a column called `split`, or else by its file's name."""
    column = names.find(source, frame.columns, ["split"])
    if column is not None:
        said = {value: names.split_in(str(value))[0] for value in frame[column].unique()}
        if all(said.values()):
            return frame[column].map(said).to_numpy(object)
        if any(said.values()):
            stranger = next(value for value, name in said.items() if not name)
            raise InputError(f"{source}: the split {stranger!r} is not train, validation or test")
    return np.full(len(frame), split or "train", object)


def from_frames(root: Any, given: dict[Any, tuple], reading: Reading) -> Dataset:
    """`given` has each source's frame, its split and the client that its name stands for."""
    for option in ("ignore", "categories"):
        for name in getattr(reading, option):
            names.find(root, [c for frame, *_ in given.values() for c in frame], [name], option)
    several = len({owner for _, split, owner in given.values() if split in (None, "train")}) > 1
    features, roles, owner_column = {}, [], None
    for source, (frame, split, owner) in given.items():
        if split == "test" and columns.find(frame, *reading.label_names) is None:
            warnings.warn(f"{source} has no labels, and is not used", stacklevel=2)
            continue
        label = names.find_labels(source, frame.columns, reading)
        client = names.find_clients(source, frame.columns, reading, split in (None, "train"))
        splits = splits_of(source, frame, split)
        owners = (owner if several and owner else None) if client is None else frame[client]
        roles.append(pd.DataFrame({"y": frame[label], "split": splits, "client": owners}))
        said = columns.find(frame, "split") if set(splits) != {split or "train"} else None
        unused = [label, client, said, *(columns.find(frame, name) for name in reading.ignore)]
        labelled = cells.as_text(frame[label], cells.NO_LABEL).notna().to_numpy()
        try:
            kept = frame.loc[labelled, [name for name in frame if name not in unused]]
            features[source] = columns.typed(kept, reading.categories).reindex(frame.index)
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        owner_column = owner_column or client
    if not features:
        raise InputError(f"{root} has a test split but nothing to train on")
    x, about = _joined(features), pd.concat(roles, ignore_index=True)
    x.attrs = next(iter(features.values())).attrs | {"client_column": owner_column, "typed": True}
    x.attrs["reordered"] = list(x) != sorted(x, key=cells.column_key)
    x.attrs["left_out"] = dict.fromkeys(reading.ignore, "it is in `ignore`")

    y, owners = (
        cells.as_text(about["y"], cells.NO_LABEL),
        cells.as_text(about["client"], cells.BLANK),
    )
    if y.nunique() > min(max(MOST_CLASSES, len(y) / 20), max(10, len(y) / 3)):
        raise InputError(
            f"{label!r} has {y.nunique():,} values in {len(y):,} rows: too many for classes"
        )
    parts = {}
    for split in {"train", "validation", "test"} & set(about["split"]):
        rows = (about["split"] == split).to_numpy()
        unowned = owners[rows & y.notna()].isna()
        if unowned.any() and not unowned.all():
            raise InputError(
                f"{root}: {unowned.sum():,} rows name no client; fill them in or remove them"
            )
        clients = None if unowned.all() else owners[rows].fillna(owners.dropna().iloc[0]).to_numpy()
        parts[split] = x[rows], y[rows].fillna(str(UNLABELLED)).to_numpy(), clients
    return names.assemble(root, parts)


def _joined(frames: dict[Any, pd.DataFrame]) -> pd.DataFrame:
    """The files' rows under the first file's names. A column is of one kind in all of them."""
    (first, model), joined = next(iter(frames.items())), {}
    for source, frame in frames.items():
        for has, lacks, a, b in ((first, source, model, frame), (source, first, frame, model)):
            if absent := [name for name in a if columns.find(b, name) is None]:
                raise InputError(
                    f"{has} has a column {absent[0]!r} that {lacks} lacks; "
                    "rename it, or name it in `ignore`"
                )
    for name in model:
        pieces = {source: frame[columns.find(frame, name)] for source, frame in frames.items()}
        filled = {p.dtype.kind: (s, p.dropna()) for s, p in pieces.items() if p.notna().any()}
        if len(filled) > 1:
            shown = " but ".join(f"{str(p.iloc[0])!r} in {source}" for source, p in filled.values())
            raise InputError(
                f"column {name!r} holds {shown}; write both alike, or name it in `ignore`"
            )
        kind = next(iter(filled.values()))[1].dtype if filled else float
        alike = (p if p.notna().any() else pd.Series(None, p.index, kind) for p in pieces.values())
        joined[name] = pd.concat(alike, ignore_index=True)
    return pd.DataFrame(joined)
