"""Rules that take the mean's place, so that a few clients cannot move the model at will."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedlib.algorithms.base import Wrapper, overrides, weighted_mean
from fedlib.algorithms.context import Client, Server, Upload, check_upload
from fedlib.errors import InputError, check_choice, check_number

SORTED_AT_ONCE = 2**16  # coordinates, since sorting takes three times their memory
OUTVOTED = "most clients send no change for a weight, which outvotes the rest"


@dataclass(frozen=True)
class Robust(Wrapper):
    """Of n uploads, which count alike, f = ⌊share·n⌋ may be attackers'.

    "median" takes each coordinate's median, and "trimmed" its mean without the f least and the f
    greatest. "krum" takes the one upload that is closest to its n − f − 2 nearest others. An upload
    that is not finite, or that has extras or an importance, is dropped first.
    Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates".
    Blanchard et al., "Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent".
    """

    rule: str = "median"
    share: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("rule", self.rule, ("median", "trimmed", "krum"))
        check_number("share", self.share, "[0, 0.5)")
        if overrides(self.algorithm, "combine"):
            raise self.refusal("each has its own way to combine the uploads")
        if isinstance(self.algorithm, Wrapper):
            raise self.refusal(OUTVOTED)

    def attackers(self, uploads: int) -> int:
        return math.floor(self.share * uploads + 1e-9)

    def check_clients(self, clients: int, cohort: int) -> None:
        attackers = self.attackers(cohort)
        about = f"share={self.share:g} of a round's n = {cohort} clients is f = {attackers}"
        if self.share and self.rule == "trimmed" and not attackers:
            raise InputError(f"{about}, so nothing would be trimmed; raise it, or use the median")
        if self.share and self.rule == "krum" and cohort <= 2 * attackers + 2:
            raise InputError(f"{about}, and Krum needs n > 2f + 2; lower it, or use the median")

    def send(self, client: Client, upload: Upload, server: Server) -> Upload:
        upload = check_upload("send", self.algorithm.send(client, upload, server), server)
        if upload.indices is not None:
            raise self.refusal(OUTVOTED)
        return upload

    def combine(self, server: Server, uploads: list[Upload]) -> Upload:
        plain = [upload for upload in uploads if not upload.extras and upload.importance is None]
        if not plain:
            raise self.refusal("its extras, or its own weighting, would pass the rule unchecked")
        start = torch.cat(server.snapshot)
        sound = [upload for upload in plain if _is_finite(upload, start)]
        server.log(rejected=len(uploads) - len(sound))
        if not sound and len(uploads) == server.clients:  # not all are attackers: it has diverged
            return plain[0]._replace(weights=server.weights * torch.nan)
        if not sound:
            return weighted_mean(server, [], 0)
        model = start + self.centre(torch.stack([_change(upload, start) for upload in sound]))
        weights, buffers = model.split([len(server.weights), len(server.buffers)])
        each = zip(*(upload.counters for upload in sound), strict=True)
        counters = [torch.stack(values).sort(0).values[len(sound) // 2] for values in each]
        return sound[0]._replace(weights=weights, buffers=buffers, counters=counters)

    def centre(self, changes: Tensor) -> Tensor:
        """The row that stands for all of these rows."""
        count = len(changes)
        attackers = self.attackers(count)
        if self.rule == "krum":
            distances = torch.cdist(changes, changes, compute_mode="donot_use_mm_for_euclid_dist")
            nearest = distances.sort().values[:, 1 : max(2, count - attackers - 1)]
            return changes[nearest.square().sum(1).argmin()]
        cut = attackers if self.rule == "trimmed" else (count - 1) // 2
        parts = changes.split(SORTED_AT_ONCE, 1)
        return torch.cat([part.sort(0).values[cut : count - cut].mean(0) for part in parts])


def _change(upload: Upload, start: Tensor) -> Tensor:
    """It is zero for a constant buffer, even for a mask that holds infinities."""
    model = torch.cat([upload.weights, upload.buffers])
    return (model - start).where(model != start, 0)


def _is_finite(upload: Upload, start: Tensor) -> bool:
    return bool(upload.loss.isfinite() and _change(upload, start).isfinite().all())
