"""N-best rescoring, and tuning its weights for the fewest errors.

Each utterance gets the hypothesis with the highest `score + each model's weight * its score + word_bonus * words`.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import combinations, product, zip_longest
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from hvdlm.common.errors import UserError
from hvdlm.common.lengths import starts_of
from hvdlm.common.outputs import Kind
from hvdlm.scoring.context import Documents, Ids
from hvdlm.scoring.scorer import Scorer
from hvdlm.speech.nbest import NBest
from hvdlm.text.formats import split_id, split_trn
from hvdlm.text.layout import looks_like_an_id
from hvdlm.text.normalizing import Normalizer
from hvdlm.text.units import Unit, split

#: Each model's weight, then the word bonus.
Weights = Sequence[float]
#: For each utterance, the index of its chosen hypothesis among all hypotheses.
Choice = NDArray[np.intp]

T = TypeVar("T")

_BATCH = 256  # utterances
#: As many documents are scored side by side as keep about so many tokens in the key-value cache.
_CACHED_TOKENS = 1 << 14
_LONG_SENTENCE, _CHARACTERS_PER_TOKEN = 64, 4
#: The word bonus counts spoken words, so punctuation is removed first.
_SPOKEN = Normalizer(("no-punctuation",))

# Fine where scores are natural logs of similar size, and coarser out to where acoustic scores are unscaled.
_WEIGHTS = [round(0.05 * i, 2) for i in range(21)] + [1.25, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 16.0, 24.0]
_SIGNED = sorted(_WEIGHTS + [-weight for weight in _WEIGHTS[1:]], key=abs)
_BONUSES = sorted([0.25 * i for i in range(-8, 17)] + [-8.0, -4.0, 6.0, 8.0, 12.0], key=abs)

#: In bytes. A larger file is not read, since no one rescores that much speech at once.
_LARGEST = 1 << 28


def spoken_units(text: str, unit: Unit) -> int:
    """How often a text gets the word bonus."""
    return len(split(_SPOKEN.words(text), unit))


def _with_bar(work: Sequence[T]) -> Iterable[T]:
    """Show a progress bar on a terminal, if the work takes more than two seconds."""
    return tqdm(work, desc="Scoring", unit="batch", delay=2, disable=None, leave=False)


class ScoredLists:
    """The hypotheses of all utterances with their scores. Once they are scored, trying weights needs no model."""

    def __init__(self, nbest: NBest, scorers: Sequence[Scorer], documents: Documents, unit: Unit) -> None:
        self.utterances = list(nbest)
        self.texts = [hypothesis.text for hypotheses in nbest.values() for hypothesis in hypotheses]
        self.counts = np.array([len(hypotheses) for hypotheses in nbest.values()])
        self._starts = starts_of(self.counts)
        self._rows = {name: slice(a, a + n) for name, a, n in zip(nbest, self._starts, self.counts, strict=True)}
        self.scorers = [scorer.suited_to(self.texts) for scorer in scorers]
        self._depth = documents.depth
        self._documents = documents.in_order(self.utterances) if documents.depth else []
        self._first_pass = np.array([hypothesis.score for hypotheses in nbest.values() for hypothesis in hypotheses])
        #: [models + 1, hypotheses]: each model's scores, then the word counts.
        self._features = np.zeros((len(scorers) + 1, len(self.texts)))
        self._features[-1] = [spoken_units(text, unit) for text in self.texts]
        self._scored_after: dict[str, tuple[Ids, ...]] = {}

    def score(self, weights: Weights) -> None:
        """Score the hypotheses. New weights can change the contexts, and only those utterances are scored again."""
        if not self._depth:
            for first in _with_bar(range(0, len(self.utterances), _BATCH)):
                self._score_after(dict.fromkeys(self.utterances[first : first + _BATCH], ()))
            return
        longest = min(max(scorer.model.known_context for scorer in self.scorers), self._depth * _LONG_SENTENCE)
        in_a_list = sum(map(len, self.texts)) // len(self.utterances) // _CHARACTERS_PER_TOKEN
        count = max(1, _CACHED_TOKENS // (1 + longest + in_a_list))
        by_length = sorted(self._documents, key=len)
        for first in _with_bar(range(0, len(by_length), count)):
            self._score_documents(by_length[first : first + count], weights)

    def _score_documents(self, documents: list[list[str]], weights: Weights) -> None:
        """One utterance of each at a time, to fill a batch. Each model has a context of its own."""
        contexts = [[scorer.empty_context(self._depth) for scorer in self.scorers] for _ in documents]
        for turn in zip_longest(*documents):
            present = [(name, before) for name, before in zip(turn, contexts, strict=True) if name is not None]
            self._score_after({name: tuple(context.ids for context in before) for name, before in present})
            chosen = [self._chosen(name, weights) for name, _ in present]
            for index, scorer in enumerate(self.scorers):
                if scorer.model.known_context:
                    sentences = scorer.sentences(scorer.tokenizer.encode_all(chosen, keep_empty=True), chosen)
                    for (_, before), sentence in zip(present, sentences, strict=True):
                        before[index] = before[index].then(sentence)

    def _chosen(self, name: str, weights: Weights) -> str:
        rows = self._rows[name]
        totals = self._first_pass[rows] + np.dot(weights, self._features[:, rows])
        return self.texts[rows][totals.argmax()]

    def _score_after(self, contexts: dict[str, tuple[Ids, ...]]) -> None:
        """Each utterance has a context for each model, or none at all."""
        names = [name for name, context in contexts.items() if self._scored_after.get(name) != context]
        if not names:
            return
        rows = np.r_[tuple(self._rows[name] for name in names)]
        before = [contexts[name] for name in names for _ in self.texts[self._rows[name]]]
        for index, scorer in enumerate(self.scorers):
            mine = [context[index] for context in before] if self._depth and scorer.model.known_context else []
            self._features[index, rows] = scorer.totals([self.texts[row] for row in rows], mine)
        self._scored_after.update(contexts)

    def first_pass(self) -> Choice:
        return self.best(self._first_pass)

    def choose(self, weights: Weights) -> Choice:
        return self.best(self._first_pass + np.dot(weights, self._features))

    def best(self, values: NDArray[np.float64]) -> Choice:
        return best_of_each(values, self.counts)


def best_of_each(values: NDArray[np.float64], sizes: NDArray[np.int64]) -> Choice:
    """The index of each list's highest value. Ties go to the first."""
    starts = starts_of(sizes)
    candidates = np.flatnonzero(~(values < np.maximum.reduceat(values, starts).repeat(sizes)))
    return candidates[np.searchsorted(candidates, starts)]


def tune(errors: Callable[[Weights], float], given: Sequence[float | None]) -> Weights:
    """Tune the entries of `given` that are None. Ties go to the smallest weight, so a useless model gets 0.

    The grid search covers two values at a time: first each model with the bonus, then all pairs until none improves.
    """
    *models, bonus = range(len(given))
    candidates = [_WEIGHTS, *[_SIGNED] * (len(models) - 1), _BONUSES]
    grids = [grid if value is None else [value] for grid, value in zip(candidates, given, strict=True)]

    def best_over(pair: tuple[int, int], point: Weights) -> Weights:
        axes = [grids[index] if index in pair else [value] for index, value in enumerate(point)]
        return min([point, *product(*axes)], key=errors)

    zeros = [grid[0] for grid in grids]
    point = min((best_over((model, bonus), zeros) for model in models), key=errors)
    while len(models) > 1:
        before = point
        for pair in combinations(range(len(given)), 2):
            point = best_over(pair, point)
        if point is before:
            break
    return point


def hypotheses_kind(utterances: Collection[str]) -> Kind:
    """Kaldi's `text` or trn, of these utterances or of others."""

    def are_ids(names: list[str]) -> bool:
        return len(set(names)) == len(names) and all(name in utterances or looks_like_an_id(name) for name in names)

    def matches(path: Path) -> bool:
        try:
            lines = [line for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]
            if any("\t" in line or "\0" in line for line in lines):
                return False
            return are_ids([split_id(line)[0] for line in lines]) or are_ids([name for name, _ in split_trn(lines, "")])
        except (UnicodeError, UserError):
            return False

    return Kind("a file of chosen hypotheses", lambda path: path.stat().st_size < _LARGEST and matches(path))
