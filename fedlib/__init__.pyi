from . import algorithms, kernels, models, partition, plots
from .algorithms import (
    FedAdam,
    FedAvg,
    FedAvgM,
    FedDyn,
    FedLC,
    FedNova,
    FedProx,
    FedRS,
    FedYogi,
    HarmoFL,
    Moon,
    Scaffold,
)
from .data.dataset import Dataset
from .data.federation import Federation
from .data.sources import Subset, load
from .engine.training import Run, train
from .errors import Diverged, InputError
from .experiments.cataloguing import add_to_catalogue
from .experiments.jobs import FingerprintJob, Job
from .experiments.sweeps import sweep
from .experiments.tables import curves
from .models import Network
from .recipe import Recipe
from .recommendation import Recommendation, recommend
from .saving import load_model, save
from .selection.catalogue import Catalogue
from .selection.fingerprints import Fingerprint, fingerprint, fingerprint_from_states, similarity

__version__: str
__all__ = [
    "Catalogue",
    "Dataset",
    "Diverged",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedDyn",
    "FedLC",
    "FedNova",
    "FedProx",
    "FedRS",
    "FedYogi",
    "Federation",
    "Fingerprint",
    "FingerprintJob",
    "HarmoFL",
    "InputError",
    "Job",
    "Moon",
    "Network",
    "Recipe",
    "Recommendation",
    "Run",
    "Scaffold",
    "Subset",
    "add_to_catalogue",
    "algorithms",
    "curves",
    "fingerprint",
    "fingerprint_from_states",
    "kernels",
    "load",
    "load_model",
    "models",
    "partition",
    "plots",
    "recommend",
    "save",
    "similarity",
    "sweep",
    "train",
]
