"""The key-value cache for incremental decoding. Each token has one row, which all later states share."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hvdlm.cluster import threads
from hvdlm.model.kernels.attention import attend
from hvdlm.model.ngrams import NO_TOKEN, REACH
from hvdlm.model.transformer import Transformer
from hvdlm.scoring.context import Ids
from hvdlm.scoring.inference import computing_in, target_log_probs, widen_if_small, window_start
from hvdlm.scoring.token_model import Scores, concatenated

#: The number of states in one attention call.
_GROUP = {"cpu": 64, "cuda": 1024}
#: One batch over shared rows has at most so many times the rows of its longest state.
_MOST_UNSEEN = 32


@dataclass(eq=False, slots=True)
class _Claim:
    """Owns one cache row, which is freed once no state refers to this claim or to that of a later token."""

    row: int
    before: "_Claim | None"
    free: list[int]

    def __del__(self) -> None:
        self.free.append(self.row)


@dataclass(frozen=True, eq=False)
class CacheState:
    """What the model has read. It never changes, so a beam may fork it freely."""

    #: The tokens in the current window, and how many came before it.
    tokens: tuple[int, ...] = ()
    start: int = 0
    #: Each token's row in the cache.
    rows: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    claim: _Claim | None = None
    #: After a context, its last end symbol. That is read in place of the start symbol.
    opening: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled or copied state owns no cache rows, so its tokens are read again on its next step."""
        return partial(CacheState, opening=self.opening), (self.tokens, self.start)


class KeyValueCache:
    def __init__(self, model: Transformer, precision: str | None) -> None:
        self.model = model
        self._precision = precision
        self._has_16_bits = model.embedding.weight.dtype != torch.float32
        self._size = 0
        self._free: list[int] = []
        #: [layers, rows, keys and values, kv_heads, head_dim]
        self._rows: Tensor | None = None
        self._lock = threading.RLock()

    def slid(self, state: CacheState) -> CacheState:
        """At `max_len`, drop the older half and read the rest again, as scoring a whole sentence does."""
        start = window_start(state.start + len(state.tokens), self.model.config.max_len)
        is_ours = state.claim is not None and state.claim.free is self._free
        if is_ours and start == state.start:
            return state
        return self.read(state.tokens[start - state.start :], CacheState(start=start))

    def read(self, tokens: Sequence[int], state: CacheState) -> CacheState:
        """The state after further tokens of the same window."""
        group = _GROUP[self.model.device.type]
        for first in range(0, len(tokens), group):
            self._fill([state := self.extended(state, token) for token in tokens[first : first + group]])
        return state

    def extended(self, state: CacheState, token: int) -> CacheState:
        """Append a token to a state. Its cache row stays empty until the state is passed to `distributions`."""
        with self._lock:
            if not self._free:
                before, self._size = self._size, self._size + max(256, self._size // 2)
                self._free += range(before, self._size)
            claim = _Claim(self._free.pop(), state.claim, self._free)
        return CacheState((*state.tokens, token), state.start, np.concatenate([state.rows, [claim.row]]), claim)

    @torch.no_grad()
    def distributions(self, states: Sequence[CacheState], as_logs: bool) -> Tensor:
        """Fill the last row of each state, all in one pass. Returns [states, vocabulary] for the next token."""
        if self._has_16_bits:
            self._has_16_bits = False
            widen_if_small(self.model, self._precision)
        hidden = self._fill(states)
        with computing_in(self._precision, self.model.device):
            return self.model.head.distributions(hidden, as_logs)

    @torch.inference_mode()
    def target_log_probs(
        self, states: Sequence[CacheState], places: NDArray[np.int64], targets: NDArray[np.int32]
    ) -> Scores:
        """Fill the last row of each state, in their order. Returns those of `targets[i]` after `states[places[i]]`."""
        size = 32 * _GROUP[self.model.device.type]
        hidden = torch.cat([self._fill(states[first : first + size]) for first in range(0, len(states), size)])
        with computing_in(self._precision, self.model.device):
            return target_log_probs(self.model, hidden, places, targets)

    @torch.inference_mode()
    def _fill(self, states: Sequence[CacheState]) -> Tensor:
        threads.adjust()
        device = self.model.device
        size = _GROUP[device.type]
        groups = [_visible(states[first : first + size], device) for first in range(0, len(states), size)]
        table = np.array([(len(state.rows) - 1, state.rows[-1], *_latest_tokens(state)) for state in states]).T
        positions, rows, inputs, *earlier = torch.from_numpy(table.copy()).to(device)

        def attention(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
            cache = self._with_room(k)[layer]
            cache.index_copy_(0, rows, torch.stack([k, v], 1))
            results = []
            for queries, (seen, mask) in zip(q.split(size), groups, strict=True):
                keys, values = cache.index_select(0, seen.flatten()).unflatten(0, seen.shape).unbind(2)
                results.append(attend(queries.unflatten(0, (len(seen), -1)), keys, values, mask))
            return torch.cat(results)

        with self._lock, computing_in(self._precision, device):
            return self.model(inputs, positions, attention, earlier=torch.stack(earlier, 1))

    def _with_room(self, keys: Tensor) -> Tensor:
        if self._rows is None or self._rows.shape[1] < self._size:
            larger = keys.new_empty(self.model.config.layers, self._size, 2, *keys.shape[1:])
            if self._rows is not None:
                larger[:, : self._rows.shape[1]] = self._rows
            self._rows = larger
        return self._rows


def _latest_tokens(state: CacheState) -> tuple[int, ...]:
    """Its last token, and those before it that the model reads beside it, the nearest first."""
    return (*state.tokens[: -REACH - 2 : -1], *[NO_TOKEN] * REACH)[: REACH + 1]


def _visible(states: Sequence[CacheState], device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows to attend over, as [batch, keys], and which of them each state sees, as [batch, 1, states, keys].

    A beam shares most of its rows, so it is one batch over all of them. Unrelated states each take their own, and so
    do the states of many beams, each of which would see only a sliver of all rows.
    """
    lengths = np.array([len(state.rows) for state in states])
    rows = np.concatenate([state.rows for state in states])
    used = np.bincount(rows) > 0
    if 1.25 * used.sum() < len(rows) and used.sum() <= _MOST_UNSEEN * lengths.max():
        seen = np.flatnonzero(used)[None]
        mask = np.zeros((1, len(states), seen.size), bool)
        mask[0, np.arange(len(states)).repeat(lengths), (used.cumsum() - 1)[rows]] = True
    else:
        mask = np.arange(lengths.max()) < lengths[:, None, None]
        seen = np.full((len(states), lengths.max()), rows[0])  # a row that is filled, since NaNs would pass the mask
        seen[mask[:, 0]] = rows
    return torch.from_numpy(seen).to(device), torch.from_numpy(mask[:, None]).to(device)


class _Tree:
    """New states, each after the one that it extends. A prefix that several share is there once."""

    def __init__(self, cache: KeyValueCache) -> None:
        self._cache = cache
        self._children: dict[tuple[CacheState, int], int] = {}
        self.states: list[CacheState] = []

    def walk(self, state: CacheState, tokens: Iterable[int]) -> list[int]:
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

    def __init__(self, cache: KeyValueCache, bos: int) -> None:
        self._cache = cache
        self._bos = bos
        #: For the sequences of the latest call, of which the next call's contexts are likely to be some.
        self._known: dict[Ids, CacheState] = {}
        self._latest_start = CacheState()

    def log_probs(self, contexts: Sequence[Ids], sentences: Sequence[Ids]) -> Scores:
        """Of each token of the sentences. Each must fit in `max_len` with its context."""
        tree, places = _Tree(self._cache), []
        starts = {(): CacheState(), **{context: self._known[context] for context in contexts if context in self._known}}
        self._known, known = {}, {}
        for context, ids in zip(contexts, sentences, strict=True):
            if context not in starts:
                starts[context] = tree.states[tree.walk(starts[()], (self._bos, *context[:-1]))[-1]]
            places += tree.walk(starts[context], (context[-1] if context else self._bos, *ids[:-1]))
            known[context + ids] = tree.states[places[-1]]
        targets, _ = concatenated(sentences)
        scores = self._cache.target_log_probs(tree.states, np.array(places), targets)
        self._known = known
        return scores

    def start(self, context: Ids) -> CacheState:
        """For a decoder. If the context is the one before with further sentences, only those are read."""
        if not context:
            return CacheState()
        inputs, before = (self._bos, *context[:-1]), self._latest_start
        if inputs[: len(before.tokens)] != before.tokens:
            before = CacheState()
        self._latest_start = self._cache.read(inputs[len(before.tokens) :], before)
        return replace(self._latest_start, opening=context[-1])
