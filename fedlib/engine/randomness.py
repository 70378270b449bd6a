"""Every draw follows from the seed, whatever the order in which clients train."""

import pickle
import random
import threading
from enum import IntEnum

import numpy as np
import torch

CPU = torch.device("cpu")
# Held by whoever uses the global generators. Compiling and capturing use them too.
GLOBAL_GENERATORS = threading.RLock()


class Draw(IntEnum):
    """Each purpose has its own random stream, so that none depends on another."""

    MODEL = 1
    COHORT = 2
    BATCHES = 3
    STEP = 4
    SUBSETS = 5
    SERVER = 6
    BEGIN = 7
    FINISH = 8
    SCORING = 9
    SERVER_RNG = 10
    FOLDS = 20


def random_stream(
    seed: int, purpose: Draw, round_: int = 0, client: int = 0
) -> np.random.Generator:
    # What SeedSequence(seed, spawn_key=(purpose, round_, client)) mixes, at half its cost.
    words = np.frombuffer(int(seed).to_bytes(16, "little"), np.uint32).tolist()
    return np.random.default_rng(np.array([*words, purpose, round_, client], np.uint32))


def derived_seed(seed: int, purpose: Draw, round_: int = 0, client: int = 0) -> int:
    return int(random_stream(seed, purpose, round_, client).integers(2**63))


class Generators:
    """Private generators that stand in for the global ones inside a `with` block.

    Dropout, and most users' code, knows only the global ones, so threads take turns at them.
    The library's own code draws from torch on the device. Users' code may also draw on the `host`:
    from torch on the CPU, from NumPy, and from Python's `random`.
    """

    def __init__(self, device: torch.device = CPU, seed: int = 0, host: bool = True) -> None:
        self.on_device = torch.Generator(device)
        self.on_cpu = self.on_device if device.type == "cpu" else torch.Generator()
        self.host = host
        self.depth = 0
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self.on_device.manual_seed(seed)
        self.on_cpu.manual_seed(seed)
        if self.host:
            self.python = random.Random(seed).getstate()
            self.numpy: np.random.BitGenerator = np.random.MT19937(seed)

    def host_state(self) -> object:
        """It changes with any draw that a recording of the device's operators would miss."""
        if not self.host:
            return None
        on_cpu = self.on_cpu is not self.on_device and self.on_cpu.get_state().tolist()
        return on_cpu, self.python, pickle.dumps(self.numpy.state)

    def __enter__(self) -> None:
        GLOBAL_GENERATORS.acquire()
        self.depth += 1
        if self.depth == 1:
            self._swap_on_host()
            if self.on_device is not self.on_cpu:
                self.set_aside = self._give_gpu(self.on_device.graphsafe_get_state())

    def __exit__(self, *_: object) -> None:
        if self.depth == 1:
            self._swap_on_host()
            if self.on_device is not self.on_cpu:
                self._give_gpu(self.set_aside)
        self.depth -= 1
        GLOBAL_GENERATORS.release()

    def _swap_on_host(self) -> None:
        theirs = torch.default_generator.get_state()
        torch.default_generator.set_state(self.on_cpu.get_state())
        self.on_cpu.set_state(theirs)
        if self.host:
            python, numpy = random.getstate(), np.random.mtrand.get_bit_generator()
            random.setstate(self.python)
            np.random.mtrand.set_bit_generator(self.numpy)
            self.python, self.numpy = python, numpy

    def _give_gpu(self, state: torch.Generator) -> torch.Generator:
        """Point the GPU's global generator at this state, and return the one that it had."""
        torch.cuda.init()
        shared = torch.cuda.default_generators[self.on_device.device.index]
        before = shared.graphsafe_get_state()
        shared.graphsafe_set_state(state)
        return before
