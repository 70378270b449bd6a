from . import algorithms, kernels, models, partition, plots
from .algorithms import (
    Alone,
    Compressed,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedBN,
    FedDyn,
    FedLC,
    FedNova,
    FedPer,
    FedProx,
    FedRS,
    FedYogi,
    HarmoFL,
    Moon,
    Private,
    Robust,
    Scaffold,
)
from .algorithms.context import Client, Server, Snapshot, Upload
from .data.attack import Attack
from .data.dataset import Dataset
from .data.federation import Federation
from .data.sources import Subset, load
from .data.tables.schema import Schema
from .errors import Diverged, InputError
from .models import Network
from .recipe import Recipe
from .runs.baselines import baselines
from .runs.model import Model
from .runs.report import report
from .runs.saving import load_model, save
from .runs.training import Run, train
from .selection.catalogue import Catalogue
from .selection.cataloguing import add_to_catalogue
from .selection.comparison import compare
from .selection.fingerprints import (
    Fingerprint,
    FingerprintJob,
    fingerprint,
    fingerprint_from_states,
    similarity,
)
from .selection.recommendation import Recommendation, recommend
from .selection.searching import Search, search
from .sweeps.jobs import Job
from .sweeps.running import sweep
from .sweeps.tables import client_scores, curves

__version__: str
__all__ = [
    "Alone",
    "Attack",
    "Catalogue",
    "Client",
    "Compressed",
    "Dataset",
    "Diverged",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedBN",
    "FedDyn",
    "FedLC",
    "FedNova",
    "FedPer",
    "FedProx",
    "FedRS",
    "FedYogi",
    "Federation",
    "Fingerprint",
    "FingerprintJob",
    "HarmoFL",
    "InputError",
    "Job",
    "Model",
    "Moon",
    "Network",
    "Private",
    "Recipe",
    "Recommendation",
    "Robust",
    "Run",
    "Scaffold",
    "Schema",
    "Search",
    "Server",
    "Snapshot",
    "Subset",
    "Upload",
    "add_to_catalogue",
    "algorithms",
    "baselines",
    "client_scores",
    "compare",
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
    "report",
    "save",
    "search",
    "similarity",
    "sweep",
    "train",
]
