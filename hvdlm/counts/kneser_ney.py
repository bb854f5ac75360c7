"""Interpolated modified Kneser-Ney, from stored counts.

It is written as a weighted sum of distributions, one for each depth of context: that context's discounted counts,
normalised. The weights come from the discounted mass. A mixture's gates put their own weights in the place of those.
"""

from pathlib import Path

import numpy as np

from hvdlm.common.jit import compiled
from hvdlm.counts.distributions import Distributions
from hvdlm.counts.tree import COUNT_OF_CODE, Array, Header, mapped_levels

#: The index of a context or an n-gram that the corpus lacks.
ABSENT = -1


class KneserNey:
    def __init__(self, folder: Path, header: Header) -> None:
        self.order = header.order
        self.levels = mapped_levels(folder, header)
        discounts = np.array([[0, *each] for each in header.discounts])
        #: [depths, codes]
        self.discounted = COUNT_OF_CODE - discounts.take(np.minimum(COUNT_OF_CODE, 3).astype(int), 1)
        root = self.levels[0]
        #: Depth 0 shares its discounted mass among all ids, so that none is impossible.
        self.unigrams = np.zeros(header.vocab_size, np.float32)
        self.unigrams[root.followers] = self.discounted[0, root.codes] / COUNT_OF_CODE[root.codes].sum()
        self.unigrams += max(1 - self.unigrams.sum(dtype=np.float64), 1e-7) / header.vocab_size


class CorpusCounts(Distributions):
    def __init__(self, model: KneserNey, histories: Array) -> None:
        """`histories` is [depth, places], with the nearest token first. It may be shorter than the model allows."""
        self._model, self.depths = model, len(histories) + 1
        #: [depths, places]: indices into the levels.
        self._contexts = np.zeros((self.depths, histories.shape[1]), np.int64)
        sums = np.ones((3, *self._contexts.shape))
        for depth, oldest in enumerate(histories, 1):
            parents, level = model.levels[depth - 1], model.levels[depth]
            contexts = self._contexts[depth] = _search(
                parents.first_child, level.oldest, self._contexts[depth - 1], oldest
            )
            sums[:, depth] = _sums(level.first_follower, level.codes, model.discounted[depth], contexts)
        #: The sum of each context's counts, that sum after discounting, and the number of its followers.
        self._totals, self._masses, self._followers = sums

    def kept(self) -> Array:
        """[depths, places]: the share that each context keeps for its own followers. The rest backs off."""
        return self._masses / np.maximum(self._totals, 1)

    def weights(self) -> Array:
        weights = self.kept()
        left_by_longer = np.cumprod(1 - weights[:0:-1], 0)[::-1]
        weights[:-1] *= left_by_longer
        return weights

    def features(self) -> Array:
        totals, followers = self._totals[1:], self._followers[1:]
        return np.concatenate([np.log1p(totals) / 3, np.log1p(followers) / 3, totals > 0, self.kept()[1:]])

    def probabilities(self, targets: Array) -> Array:
        result = np.zeros(self._contexts.shape)
        result[0] = self._model.unigrams[targets]
        for depth in range(1, self.depths):
            level = self._model.levels[depth]
            ngrams = _search(level.first_follower, level.followers, self._contexts[depth], targets)
            seen = np.flatnonzero(ngrams != ABSENT)
            result[depth, seen] = self._model.discounted[depth, level.codes[ngrams[seen]]] / self._masses[depth, seen]
        return result

    def add_to(self, out: Array, weights: Array) -> None:
        scales = np.divide(weights, self._masses, out=np.zeros_like(self._masses), where=self._masses > 0)
        _add_multiples(self._model.unigrams, weights[0].astype(np.float32), out)
        for depth in range(1, self.depths):
            level = self._model.levels[depth]
            lists = level.first_follower, level.followers, level.codes
            _add_followers(*lists, self._model.discounted[depth], self._contexts[depth], scales[depth], out)


@compiled
def _search(firsts: Array, values: Array, lists: Array, wanted: Array) -> Array:
    """The place of `wanted[i]` in the sorted list number `lists[i]`, which `firsts` bounds."""
    places = np.full(len(lists), ABSENT)
    for i in range(len(lists)):
        if lists[i] == ABSENT:
            continue
        low, end = np.int64(firsts[lists[i]]), np.int64(firsts[lists[i] + 1])
        high = end
        while low < high:
            middle = (low + high) >> 1
            if values[middle] < wanted[i]:
                low = middle + 1
            else:
                high = middle
        if low < end and values[low] == wanted[i]:
            places[i] = low
    return places


@compiled
def _sums(firsts: Array, codes: Array, discounted: Array, contexts: Array) -> Array:
    """[3, contexts]: totals, masses and followers. Storing them would double a context's bytes.

    Frequent contexts have the long lists, and they recur, so a small hash table remembers where each was last summed.
    """
    sums = np.zeros((3, len(contexts)))
    latest = np.full(min(len(contexts), 1 << 16), ABSENT)
    for i in range(len(contexts)):
        context = contexts[i]
        if context == ABSENT:
            continue
        slot = context % len(latest)
        earlier = latest[slot]
        if earlier != ABSENT and contexts[earlier] == context:
            for row in range(3):
                sums[row, i] = sums[row, earlier]
            continue
        own = codes[firsts[context] : firsts[context + 1]]
        total = mass = 0.0
        for code in own:
            total += COUNT_OF_CODE[code]
            mass += discounted[code]
        sums[0, i], sums[1, i], sums[2, i] = total, mass, len(own)
        latest[slot] = i
    return sums


@compiled
def _add_multiples(distribution: Array, weights: Array, out: Array) -> None:
    for i in range(len(out)):
        row, weight = out[i], weights[i]
        for token in range(min(len(row), len(distribution))):
            row[token] += weight * distribution[token]


@compiled
def _add_followers(
    firsts: Array, followers: Array, codes: Array, discounted: Array, contexts: Array, scales: Array, out: Array
) -> None:
    for i in range(len(contexts)):
        if contexts[i] != ABSENT:
            row, scale = out[i], scales[i]
            for place in range(firsts[contexts[i]], firsts[contexts[i] + 1]):
                row[followers[place]] += scale * discounted[codes[place]]
