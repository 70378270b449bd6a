"""Rules that take the mean's place, so that a few clients cannot move the model at will."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedlib.algorithms.base import Server, Upload, Wrapper, weighted_mean
from fedlib.errors import check_choice, check_number

SORTED_AT_ONCE = 2**16  # coordinates, since sorting takes three times their memory


@dataclass(frozen=True)
class Robust(Wrapper):
    """Of n uploads, which count alike, f = ⌊share·n⌋ may be attackers'.

    "median" takes each coordinate's median, and "trimmed" its mean without the f least and the f
    greatest. "krum" takes the one upload that is closest to its n − f − 2 nearest others. An upload
    that is not finite is dropped first.
    Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates".
    Blanchard et al., "Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent".
    """

    rule: str = "median"
    share: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("rule", self.rule, ("median", "trimmed", "krum"))
        check_number("share", self.share, "[0, 0.5)")
        self.check_replaces_the_mean()
        if isinstance(self.algorithm, Wrapper):
            raise self.refusal("most clients send no change for a weight, which outvotes the rest")

    def combine(self, server: Server, uploads: list[Upload]) -> Upload:
        if any(upload.extras or upload.importance is not None for upload in uploads):
            raise self.refusal("its extras, or its own weighting, would pass the rule unchecked")
        start = torch.cat(server.snapshot)
        sound = [upload for upload in uploads if _is_finite(upload, start)]
        server.log(rejected=len(uploads) - len(sound))
        if not sound and len(uploads) == server.clients:  # not all are attackers: it has diverged
            return uploads[0]._replace(loss=torch.tensor(torch.nan))
        mean = weighted_mean(server, sound, sum(upload.samples for upload in sound))
        if not sound:
            return mean
        model = start + self.centre(torch.stack([_change(upload, start) for upload in sound]))
        weights, buffers = model.split([len(server.weights), len(server.buffers)])
        each = zip(*(upload.counters for upload in sound), strict=True)
        counters = [torch.stack(values).sort(0).values[len(sound) // 2] for values in each]
        return mean._replace(weights=weights, buffers=buffers, counters=counters)

    def centre(self, changes: Tensor) -> Tensor:
        """The row that stands for all of these rows."""
        count = len(changes)
        attackers = math.floor(self.share * count + 1e-9)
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
