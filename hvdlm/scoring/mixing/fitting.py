"""Fitting a mixture's gates on a dev set, and finding what each part adds.

Every sentence is seen twice, alone and in its document, so one set of gates serves with any `--context`. All figures
come from cross-validation: each half of the dev set is scored by gates that were fitted on the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdlm.cluster import threads
from hvdlm.counts.tree import Array
from hvdlm.scoring.mixing.gates import Gates, first_weights
from hvdlm.scoring.mixing.mixture import Evidence

_HIDDEN = 32
_STEPS, _BATCH, _RATE = 300, 1024, 0.025
#: Of the Gaussian prior on the matrices. It keeps the gates of a small dev set nearly constant.
_PRECISION = 8.0
#: Stands for the logarithm of 0, whose gradient would be NaN.
_NEVER = -1e4
_SCORED_AT_ONCE = 1 << 14


class Stretch(NamedTuple):
    """Some sentences of the dev set."""

    evidence: Evidence
    in_document: bool
    in_second_half: bool


@dataclass(frozen=True)
class Sample:
    """The evidence on a dev set, with a row for each token in each of its two views. The first half comes first."""

    features: Tensor
    log_weights: Tensor
    log_probs: Tensor
    in_document: Tensor
    second_half: int
    #: The part that each column belongs to. The networks come first, and the document's counts are the last part.
    part_of_feature: Array
    part_of_distribution: Array

    @classmethod
    def of(cls, stretches: Sequence[Stretch], networks: int) -> "Sample":
        def joined(tables: list[Array]) -> Tensor:
            return torch.from_numpy(np.concatenate(tables, 1).T.astype(np.float32, order="C"))

        evidence = [stretch.evidence for stretch in stretches]
        sizes = np.array([each.log_probs.shape[1] for each in evidence])
        counts = evidence[0].counts
        parts = np.arange(networks + len(counts))
        return cls(
            joined([np.concatenate([own.features() for own in each.counts]) for each in evidence]),
            joined([first_weights(networks, each.counts) for each in evidence]).log().clamp(min=_NEVER),
            joined([each.log_probs for each in evidence]).clamp(min=_NEVER),
            torch.from_numpy(np.repeat([stretch.in_document for stretch in stretches], sizes)),
            int(sizes[[not stretch.in_second_half for stretch in stretches]].sum()),
            parts[networks:].repeat([len(own.features()) for own in counts]),
            parts.repeat([1] * networks + [own.depths for own in counts]),
        )

    def __len__(self) -> int:
        return len(self.features)

    def of_parts(self, parts: Sequence[int]) -> "Sample":
        features, distributions = np.isin(self.part_of_feature, parts), np.isin(self.part_of_distribution, parts)
        columns = torch.from_numpy(distributions)
        return replace(
            self,
            features=self.features[:, torch.from_numpy(features)],
            log_weights=self.log_weights[:, columns],
            log_probs=self.log_probs[:, columns],
            part_of_feature=self.part_of_feature[features],
            part_of_distribution=self.part_of_distribution[distributions],
        )

    def loss_alone(self, part: int) -> float:
        """The nats of a network by itself, or of a corpus's Kneser-Ney model, with each sentence alone."""
        own = self.of_parts([part])
        return float(_losses(own.log_weights, own.log_probs)[~self.in_document].double().sum())


def _losses(log_weights: Tensor, log_probs: Tensor) -> Tensor:
    return -(log_weights.log_softmax(-1) + log_probs).logsumexp(-1)


class _Fit(NamedTuple):
    parts: Sequence[int]
    rows: range


class _Fitted:
    """Several sets of gates, side by side. All start alike and draw alike, so they differ only by their parts."""

    def __init__(self, sample: Sample, fits: Sequence[_Fit]) -> None:
        self._sample = sample
        self._random = torch.Generator().manual_seed(0)
        #: [fits, 1, features] and [fits, 1, distributions]
        self._has_feature = _masks(sample.part_of_feature, fits)
        self._has_distribution = _masks(sample.part_of_distribution, fits)
        self.gates = self._initial(fits)
        self._train(fits)

    def _initial(self, fits: Sequence[_Fit]) -> Gates:
        features, distributions = self._sample.features.shape[1], self._sample.log_probs.shape[1]
        inner = torch.randn(features, _HIDDEN, generator=self._random) * 0.6 / features**0.5
        shapes = [(1, _HIDDEN), (_HIDDEN, distributions), (features, distributions), (1, distributions)]
        weights = [each.repeat(len(fits), 1, 1).requires_grad_() for each in [inner, *map(torch.zeros, shapes)]]
        means = [self._sample.features[fit.rows.start : fit.rows.stop].mean(0) for fit in fits]
        return Gates(torch.stack(means)[:, None] * self._has_feature, *weights)

    def losses(self, rows: Tensor) -> Tensor:
        """[fits, rows], for indices of that shape."""
        sample = self._sample
        corrections = self.gates.corrections(sample.features[rows] * self._has_feature)
        log_weights = (sample.log_weights[rows] + corrections).masked_fill(~self._has_distribution, _NEVER)
        return _losses(log_weights, sample.log_probs[rows])

    def _train(self, fits: Sequence[_Fit]) -> None:
        gates = self.gates
        firsts, sizes = torch.tensor([[fit.rows.start, len(fit.rows)] for fit in fits]).T
        adam = torch.optim.Adam(gates[1:], _RATE, foreach=True)
        decay = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, _STEPS)
        for _ in range(_STEPS):
            threads.adjust()
            draws = torch.rand(_BATCH, generator=self._random, dtype=torch.float64)
            losses = self.losses(firsts[:, None] + (draws * sizes[:, None]).long()).mean(1)
            squares = sum(matrix.square().sum((1, 2)) for matrix in (gates.inner, gates.outer, gates.direct))
            adam.zero_grad()
            (losses + _PRECISION / 2 * squares / sizes).sum().backward()
            adam.step()
            decay.step()


def _masks(part_of: Array, fits: Sequence[_Fit]) -> Tensor:
    return torch.from_numpy(np.stack([np.isin(part_of, fit.parts) for fit in fits]))[:, None]


def held_out_losses(sample: Sample, choices: Sequence[Sequence[int]]) -> Array:
    """[choices, 2]: the dev set's nats with each choice of parts, by sentence and by document."""
    halves = range(sample.second_half), range(sample.second_half, len(sample))
    fitted = _Fitted(sample, [_Fit(parts, half) for half in halves for parts in choices])
    totals = torch.zeros(len(choices), 2, dtype=torch.float64)
    with torch.no_grad():
        for rows in torch.arange(len(sample)).split(_SCORED_AT_ONCE):
            by_first, by_second = fitted.losses(rows.expand(2 * len(choices), -1)).chunk(2)
            losses = torch.where(rows < sample.second_half, by_second, by_first)
            totals.index_add_(1, sample.in_document[rows].long(), losses.double())
    return totals.numpy()


def fitted_gates(sample: Sample, parts: Sequence[int]) -> Gates:
    """For a mixture of only these parts, from the whole dev set."""
    fitted = _Fitted(sample.of_parts(parts), [_Fit(parts, range(len(sample)))])
    return Gates(*(weights[0].detach().numpy() for weights in fitted.gates))
