"""A trained model, with all that it needs to answer on samples as users hold them."""

import copy
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fedlib import ensemble, metrics
from fedlib.data.images.folders import SUFFIXES as IMAGE_SUFFIXES
from fedlib.data.labels import rows_of_each
from fedlib.data.names import files_under
from fedlib.data.preparation import Images, Numbers, Preparation, Standardise, to_pixels
from fedlib.data.tables.cells import look_up
from fedlib.data.tables.columns import Encoded, Table
from fedlib.display import NamedTable
from fedlib.engine.networks import logits_in
from fedlib.errors import InputError, check_choice


class Model(nn.Sequential):
    """What was done to the inputs in training, and then the network, which is `model[-1]`.

    Called, it reads a batch as tensors: N×C×H×W pixels from 0 to 1, or numbers in their own units.
    `predict` reads raw rows, images, files or a folder. A personalised model needs the client too.
    """

    class_names: tuple[str, ...] = ()
    preparation: Preparation
    integers = False  # the network reads tokens
    prior: np.ndarray | None = None  # if given, `predict` chooses by probability over prior
    personal: dict[str, dict[str, Tensor]] = {}  # each client's own tensors, by name
    has_shared = False  # those are only offsets, so any other client gets the shared model

    def forward(self, x: Tensor) -> Any:
        if self.personal and not self.has_shared:
            raise InputError("each client has its own model: give client=, or use model.of(client)")
        output = super().forward(x)
        return logits_in(output, len(self.class_names)) if self.class_names else output

    def of(self, client: Any) -> "Model":
        """The model of one client, by name."""
        if not self.personal:
            return self
        [name] = self._names_of([client])
        return self._become(copy.deepcopy(self, {id(self.personal): {}}), name)

    def _names_of(self, clients: Iterable[Any]) -> list[str | None]:
        names = list(self.personal)
        clients = list(clients)
        positions = look_up(clients, names)
        if -1 in positions and not self.has_shared:
            check_choice("client", str(clients[positions.index(-1)]), names[:50])
        if -1 in positions:
            stranger = str(clients[positions.index(-1)])
            warnings.warn(
                f"site {stranger!r} never trained; it gets the shared model", stacklevel=2
            )
        return [None if position < 0 else names[position] for position in positions]

    def _become(self, model: "Model", client: str | None) -> "Model":
        """Give a copy of this model the client's own tensors."""
        shared, tensors = _tensors_of(self[-1]), _tensors_of(model[-1])
        own = {} if client is None else self.personal[client]
        for name in next(filter(None, self.personal.values()), {}):
            tensors[name].data.copy_(own.get(name, shared[name]).view(tensors[name].shape))
        return model

    @property
    def coefficients(self) -> pd.DataFrame:
        """For "linear": each class's log odds against the first, for a unit of each input.

        The intercept is the shared one. `model.of(site).coefficients` has a site's own.
        """
        network = self[-1]
        if type(network) is not ensemble.Linear:
            raise InputError('only the model "linear" has coefficients')
        slopes = network.line.weight.detach().mean(0)
        intercept = (network.line.bias + network.offsets).detach().mean(0)
        for scaling in (step for step in self if isinstance(step, Standardise)):
            slopes = slopes / scaling.deviation.reshape(-1, 1)
            intercept = intercept - scaling.mean.reshape(1, -1) @ slopes
        logits = torch.cat([intercept, slopes]).double()
        inputs = getattr(self.preparation, "inputs", range(len(slopes)))
        index = pd.Index(["(intercept)", *inputs], name="input")
        columns = pd.Index(self.class_names[1:], name=f"log odds against {self.class_names[0]}")
        return NamedTable((logits[:, 1:] - logits[:, :1]).numpy(), index, columns)

    def predict(self, x: Any, client: Any = None) -> np.ndarray:
        """Each sample's class, by name."""
        return self._classes(self.predict_proba(x, client))

    def _classes(self, probabilities: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.array(self.class_names)[metrics.decide(np.log(probabilities), self.prior)]

    @torch.no_grad()
    def predict_proba(self, x: Any, client: Any = None) -> np.ndarray:
        """Samples × classes, in the order of `class_names`.

        `client` is a name, or one for each sample. A table's own client column serves too.
        """
        preparation = self.preparation
        if isinstance(preparation, Table) and _is_array(x):
            if preparation.reordered and not isinstance(x, Encoded):
                raise InputError("columns are matched by name: give a DataFrame, dicts or a path")
            preparation = Numbers((len(preparation.inputs),))
        elif isinstance(preparation, Table):
            x = preparation.sheet(x)
            for column in preparation.schema.with_role("client"):
                if client is None and column.name in x:
                    client = x.column(column.name)
        elif isinstance(preparation, Images) and _is_folder(x):
            x = _images_under(Path(x))
        samples = torch.tensor(np.ascontiguousarray(preparation(x)))
        if not len(samples):
            raise InputError("there are no samples to predict")
        if not self.personal or np.ndim(client) == 0:
            return (self if client is None else self.of(client))._probabilities(samples)
        if len(client) != len(samples):
            raise InputError(
                f"there are {len(samples):,} samples, but {len(client):,} clients' names"
            )
        owners, distinct = pd.factorize(np.asarray(client, object), use_na_sentinel=False)
        names = self._names_of(distinct)
        model = self.of(names[0])
        found = np.empty((len(samples), len(self.class_names)))
        for name, rows in zip(names, rows_of_each(owners, len(names)), strict=True):
            found[rows] = self._become(model, name)._probabilities(samples[rows])
        return found

    def predictions(self, path: str | os.PathLike, client: Any = None) -> pd.DataFrame:
        """For a table or images: what names each sample, its class, and the probabilities."""
        path = Path(path)
        if isinstance(self.preparation, Table):
            samples: Any = self.preparation.sheet(path)
            schema = self.preparation.schema
            naming = schema.with_role("group", "ignored") + schema.with_role("client")
            table = samples.select([column.name for column in naming])
        elif path.suffix.lower() == ".npy":
            table = pd.DataFrame(index=range(len(samples := np.load(path))))
        else:
            samples = _images_under(path)
            table = pd.DataFrame({"file": list(map(str, samples))})
        found = self.predict_proba(samples, client)
        table["prediction"] = self._classes(found)
        return table.join(
            pd.DataFrame(found.round(6), columns=[f"probability of {n}" for n in self.class_names])
        )

    def _probabilities(self, samples: Tensor) -> np.ndarray:
        like, modes = next(self.parameters()), [layer.training for layer in self.modules()]
        dtype = torch.int64 if self.integers else like.dtype
        batches = samples.split(max(16, min(2**20 // samples[0].numel(), 8192)))
        try:
            logits = [
                self.eval()(to_pixels(b).to(like.device, dtype).contiguous()) for b in batches
            ]
        except IndexError as error:
            raise InputError(f"the model cannot read these samples: {error}") from error
        finally:
            for layer, mode in zip(self.modules(), modes, strict=True):
                layer.training = mode
        return torch.cat(logits).double().softmax(1).cpu().numpy()


def _tensors_of(network: nn.Module) -> dict[str, Tensor]:
    return dict([*network.named_parameters(), *network.named_buffers(remove_duplicate=False)])


def _images_under(path: Path) -> list[Path]:
    """In the order of their names, and through any subfolders."""
    files = [file for file in files_under(path) if file.suffix.lower() in IMAGE_SUFFIXES]
    if not files:
        raise InputError(f"{path} holds no images; give other samples as a .npy file")
    return files


def _is_folder(x: object) -> bool:
    return isinstance(x, str | os.PathLike) and Path(x).is_dir()


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | Tensor) or (
        isinstance(x, list | tuple) and not any(isinstance(row, Mapping) for row in x[:1])
    )
