"""What counts of a corpus and counts of a document both give: a few distributions of the next token, at many places."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from hvdlm.counts.tree import Array


class Places(NamedTuple):
    """Place i has read `tokens[starts[i]:ends[i]]`. Two tokens come before each start, the last an end symbol."""

    tokens: Array
    starts: Array
    ends: Array

    def histories(self, depth: int) -> Array:
        """[depth, places], with the nearest token first. What lies before an end symbol is arbitrary."""
        return self.tokens.take(self.ends - np.arange(1, depth + 1)[:, None], mode="clip")


class Distributions(ABC):
    """One for each depth of context. Nothing here but `probabilities` depends on the next token."""

    depths: int

    @abstractmethod
    def weights(self) -> Array:
        """[depths, places]: how far to trust each before anything is fitted. An unseen context has 0."""

    @abstractmethod
    def features(self) -> Array:
        """[features, places], for the gates. Stored gates rely on them, so a change needs a new format."""

    @abstractmethod
    def probabilities(self, targets: Array) -> Array:
        """[depths, places]: what each distribution gives its place's target."""

    @abstractmethod
    def add_to(self, out: Array, weights: Array) -> None:
        """Add each whole distribution, times its weight in [depths, places], to [places, vocabulary]."""
