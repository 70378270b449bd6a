"""Study federated learning on non-IID data, and pick an algorithm for your federation."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Names are imported on first use, so that `fedlib --help` does not wait for torch.
_MODULES = ("algorithms", "kernels", "models", "partition", "plots")
_HOMES = {
    "algorithms": "FedAvg FedProx FedDyn FedRS FedLC Moon HarmoFL Scaffold FedNova FedAvgM FedAdam "
    "FedYogi",
    "data.dataset": "Dataset",
    "data.federation": "Federation",
    "data.sources": "load Subset",
    "engine.training": "train Run",
    "errors": "InputError Diverged",
    "experiments.cataloguing": "add_to_catalogue",
    "experiments.jobs": "Job FingerprintJob",
    "experiments.sweeps": "sweep",
    "experiments.tables": "curves",
    "models": "Network",
    "recipe": "Recipe",
    "recommendation": "recommend Recommendation",
    "saving": "save load_model",
    "selection.catalogue": "Catalogue",
    "selection.fingerprints": "fingerprint fingerprint_from_states similarity Fingerprint",
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted([*_MODULES, *_HOME_OF])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"fedlib.{name}")
    if name in _HOME_OF:
        return getattr(importlib.import_module(f"fedlib.{_HOME_OF[name]}"), name)
    raise AttributeError(f"module 'fedlib' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
