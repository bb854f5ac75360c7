"""A mixture's gates: at each place, how much weight each of its distributions gets.

This follows Neubig and Dyer's mixtures of distributions (2016, arXiv:1606.00499). A small network reads how often each
context was seen and how varied its followers were, and corrects Kneser-Ney's own weights. It never sees the next token,
so the mixture sums to one. Reading the networks' hidden states too would gain about 1%, and need a larger dev set.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hvdlm.counts.distributions import Distributions
from hvdlm.counts.tree import Array

#: Before anything is fitted, the counts get this much weight beside each network's 1.
_COUNTS_WEIGHT = 0.4


class Gates(NamedTuple):
    """Arrays, or while they are fitted, tensors with a first axis for several sets of gates."""

    #: [1, features]
    mean: Any
    #: [features, hidden], [1, hidden] and [hidden, distributions]
    inner: Any
    inner_bias: Any
    outer: Any
    #: [features, distributions] and [1, distributions]
    direct: Any
    bias: Any

    def corrections(self, features: Any) -> Any:
        """From [places, features] to what is added to the logarithms of the weights, [places, distributions]."""
        centred = features - self.mean
        hidden = (centred @ self.inner + self.inner_bias).clip(min=0)
        return hidden @ self.outer + centred @ self.direct + self.bias


def first_weights(networks: int, counts: Sequence[Distributions]) -> Array:
    """[distributions, places], not normalised. The networks come first."""
    own = np.concatenate([each.weights() for each in counts])
    return np.concatenate([np.ones((networks, own.shape[1])), _COUNTS_WEIGHT * own])


def weights_of(gates: Gates | None, networks: int, counts: Sequence[Distributions]) -> Array:
    """[distributions, places], which sum to one at each place."""
    weights = first_weights(networks, counts)
    if gates:
        corrections = gates.corrections(np.concatenate([each.features() for each in counts]).T).T
        weights *= np.exp(corrections - corrections.max(0))
    return weights / weights.sum(0)
