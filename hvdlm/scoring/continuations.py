"""Going along documents with the key-value cache, where the next sentence is not known until this one is chosen."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from hvdlm.scoring.cache import KeyValueCache, State
from hvdlm.scoring.context import Ids
from hvdlm.scoring.scorer import Scores, concatenated

#: Of the tokens in one call, which bounds the memory for very long lists.
_MOST_CACHED = 1 << 15


class _Tree:
    """New states, each after the one that it extends. A prefix that several share is there once."""

    def __init__(self, cache: KeyValueCache) -> None:
        self._cache = cache
        self._children: dict[tuple[State, int], int] = {}
        self.states: list[State] = []

    def walk(self, state: State, tokens: Iterable[int]) -> list[int]:
        """The places of the states after each of the tokens."""
        places = []
        for token in tokens:
            place = self._children.setdefault((state, token), len(self.states))
            if place == len(self.states):
                self.states.append(self._cache.extended(state, token))
            places.append(place)
            state = self.states[place]
        return places


class Continuations:
    """The state for a context has read the start symbol and all of the context but its last token."""

    def __init__(self, cache: KeyValueCache, bos: int, log_probs: Callable[..., Scores]) -> None:
        """`log_probs` is the packed path, which takes very long sentences and lists."""
        self._cache = cache
        self._bos = bos
        self._log_probs = log_probs
        #: For the sequences of the latest call, of which the next call's contexts are likely to be some.
        self._known: dict[Ids, State] = {}
        self._latest_start = State()

    def __call__(self, contexts: Sequence[Ids], sentences: Sequence[Ids]) -> Scores:
        """The log probability of each token of the sentences."""
        pairs = list(zip(contexts, sentences, strict=True))
        fits = np.array([len(context) + len(ids) <= self._cache.model.config.max_len for context, ids in pairs])
        lengths = np.array([len(ids) for ids in sentences])
        fits &= lengths.cumsum() <= _MOST_CACHED
        is_cached = np.repeat(fits, lengths)
        scores = np.empty(len(is_cached), np.float32)
        if fits.any():
            scores[is_cached] = self._through_the_cache(list(compress(pairs, fits)))
        if long := list(compress(pairs, ~fits)):
            unscored = np.array([len(context) for context, _ in long])
            scores[~is_cached] = self._log_probs(*concatenated([context + ids for context, ids in long]), unscored)
        return scores

    def _through_the_cache(self, pairs: Sequence[tuple[Ids, Ids]]) -> Scores:
        tree, places = _Tree(self._cache), []
        starts = {(): State(), **{context: self._known[context] for context, _ in pairs if context in self._known}}
        self._known, known = {}, {}
        for context, ids in pairs:
            if context not in starts:
                starts[context] = tree.states[tree.walk(starts[()], (self._bos, *context[:-1]))[-1]]
            places += tree.walk(starts[context], (context[-1] if context else self._bos, *ids[:-1]))
            known[context + ids] = tree.states[places[-1]]
        targets, _ = concatenated([ids for _, ids in pairs])
        scores = self._cache.target_log_probs(tree.states, np.array(places), targets)
        self._known = known
        return scores

    def start(self, context: Ids) -> State:
        """For a decoder. If the context is the one before with further sentences, only those are read."""
        if not context:
            return State()
        inputs, before = (self._bos, *context[:-1]), self._latest_start
        if inputs[: len(before.tokens)] != before.tokens:
            before = State()
        self._latest_start = self._cache.read(inputs[len(before.tokens) :], before)
        return replace(self._latest_start, opening=context[-1])
