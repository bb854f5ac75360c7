"""Choosing among hypotheses by `score + each model's weight * its score + word_bonus * words`."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from hvdlm.scoring.context import Documents
from hvdlm.scoring.nbest import NBest
from hvdlm.scoring.scorer import Context, Scorer
from hvdlm.text.normalizing import Normalizer

#: Each model's weight, then the word bonus.
Weights = Sequence[float]
#: For each utterance, the index of its chosen hypothesis among all hypotheses.
Choice = NDArray[np.intp]

T = TypeVar("T")

_BATCH = 256  # utterances
#: The word bonus counts spoken words, so punctuation is removed first.
_SPOKEN = Normalizer(("no-punctuation",))


def _with_bar(work: Sequence[T]) -> Iterable[T]:
    """Show a progress bar on a terminal, if the work takes more than two seconds."""
    return tqdm(work, desc="Scoring", unit="batch", delay=2, disable=None, leave=False)


class Lists:
    """The hypotheses of all utterances with their scores. Once they are scored, trying weights needs no model."""

    def __init__(self, nbest: NBest, scorers: Sequence[Scorer], documents: Documents, characters: bool) -> None:
        self.utterances = list(nbest)
        self.texts = [hypothesis.text for hypotheses in nbest.values() for hypothesis in hypotheses]
        self.counts = np.array([len(hypotheses) for hypotheses in nbest.values()])
        self._starts = self.counts.cumsum() - self.counts
        self._rows = {name: slice(a, a + n) for name, a, n in zip(nbest, self._starts, self.counts, strict=True)}
        self.scorers = [scorer.suited_to(self.texts) for scorer in scorers]
        self._depth = documents.depth
        self._documents = documents.in_order(self.utterances) if documents.depth else []
        self._first_pass = np.array([hypothesis.score for hypotheses in nbest.values() for hypothesis in hypotheses])
        #: [models + 1, hypotheses]: each model's scores, then the word counts.
        self._features = np.zeros((len(scorers) + 1, len(self.texts)))
        self._features[-1] = [len("".join(words) if characters else words) for words in map(_SPOKEN.words, self.texts)]
        self._scored_after: dict[str, Context] = {}

    def score(self, weights: Weights) -> None:
        """Score the hypotheses. New weights can change the contexts, and only those utterances are scored again."""
        if not self._depth:
            for first in _with_bar(range(0, len(self.utterances), _BATCH)):
                self._score_after(dict.fromkeys(self.utterances[first : first + _BATCH], ()))
            return
        contexts: list[Context] = [()] * len(self._documents)
        for turn in _with_bar(list(zip_longest(*self._documents))):  # one utterance of each document, to fill a batch
            present = [(index, name) for index, name in enumerate(turn) if name is not None]
            self._score_after({name: contexts[index] for index, name in present})
            for index, name in present:
                rows = self._rows[name]
                totals = self._first_pass[rows] + np.dot(weights, self._features[:, rows])
                if chosen := self.texts[rows][totals.argmax()]:
                    contexts[index] = (*contexts[index], chosen)[-self._depth :]

    def _score_after(self, contexts: dict[str, Context]) -> None:
        names = [name for name, context in contexts.items() if self._scored_after.get(name) != context]
        for batch in (names[first : first + _BATCH] for first in range(0, len(names), _BATCH)):
            rows = np.r_[tuple(self._rows[name] for name in batch)]
            before = [contexts[name] for name in batch for _ in self.texts[self._rows[name]]]
            for features, scorer in zip(self._features, self.scorers, strict=False):
                features[rows] = scorer.totals([self.texts[row] for row in rows], before)
        self._scored_after.update(contexts)

    def first_pass(self) -> Choice:
        return self.best(self._first_pass)

    def choose(self, weights: Weights) -> Choice:
        return self.best(self._first_pass + np.dot(weights, self._features))

    def best(self, values: NDArray[np.float64]) -> Choice:
        """The index of each utterance's highest value. Ties go to the first."""
        highest = np.maximum.reduceat(values, self._starts).repeat(self.counts)
        candidates = np.flatnonzero(~(values < highest))
        return candidates[np.searchsorted(candidates, self._starts)]
