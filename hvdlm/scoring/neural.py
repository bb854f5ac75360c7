"""A transformer as a `TokenModel`: packed passes score whole sentences, and the key-value cache holds the states."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hvdlm.config.schema import Config
from hvdlm.model.transformer import Transformer
from hvdlm.scoring.context import Ids
from hvdlm.scoring.inference import Array, computing_in, token_log_probs, window_start
from hvdlm.scoring.kv_cache import CacheState, Continuations, KeyValueCache
from hvdlm.scoring.token_model import Scores, TokenModel, concatenated
from hvdlm.text.tokenizer import Tokenizer

#: Of the tokens that one call puts in the cache, which bounds the memory for very long lists.
_MOST_CACHED = 1 << 15


class NeuralModel(TokenModel[CacheState]):
    def __init__(
        self,
        module: Transformer,
        tokenizer: Tokenizer,
        config: Config,
        precision: str | None = None,
        batch_tokens: int | None = None,
    ) -> None:
        """Without a `precision`, it computes in the caller's autocast. `batch_tokens` bounds a packed pass."""
        self.module = module
        self.tokenizer = tokenizer
        self.known_context = config.model.known_context
        self.expects_context = bool(config.data.context)
        self.joins_as_stored = bool(config.model.context)
        self.cache = KeyValueCache(module, precision)
        self._continuations = Continuations(self.cache, tokenizer.ids.bos)
        self._precision = precision
        self._batch_tokens = batch_tokens

    @property
    def device(self) -> torch.device:
        return self.module.device

    def log_probs(self, tokens: NDArray[np.int32], lengths: Array, unscored: Array | None = None) -> Scores:
        """`unscored` says how many tokens at the start of each sequence are only read."""
        with computing_in(self._precision, self.device):
            return token_log_probs(self.module, tokens, lengths, self.tokenizer.ids.bos, self._batch_tokens, unscored)

    def log_probs_after(self, contexts: Sequence[Ids], sentences: Sequence[Ids], goes_on: bool = False) -> Scores:
        """The cache spares reading a context again. Very long sentences and lists take the packed passes."""
        if not goes_on:
            return self._packed(contexts, sentences)
        lengths = np.array([len(ids) for ids in sentences])
        fits = lengths + [len(context) for context in contexts] <= self.module.config.max_len
        fits &= lengths.cumsum() <= _MOST_CACHED
        scores = np.empty(lengths.sum(), np.float32)
        for chosen, score in [(fits, self._continuations.log_probs), (~fits, self._packed)]:
            if chosen.any():
                scores[chosen.repeat(lengths)] = score([*compress(contexts, chosen)], [*compress(sentences, chosen)])
        return scores

    def _packed(self, contexts: Sequence[Ids], sentences: Sequence[Ids]) -> Scores:
        """A sentence whose context is the one before it with its context goes on in the same sequence."""
        sequences: list[Ids] = []
        unscored = []
        for context, ids in zip(contexts, sentences, strict=True):
            if sequences and context == sequences[-1]:
                sequences[-1] += ids
            else:
                sequences.append(context + ids)
                unscored.append(len(context))
        return self.log_probs(*concatenated(sequences), np.array(unscored))

    def start(self, context: Ids = ()) -> CacheState:
        return self._continuations.start(context)

    def extended(self, state: CacheState, token: int) -> CacheState:
        return self.cache.extended(self.cache.slid(state), self._input(state, token))

    def next_log_probs(self, states: Sequence[CacheState]) -> Tensor:
        return self.cache.distributions(states, as_logs=True)

    def next_probs(self, states: Sequence[CacheState]) -> Tensor:
        return self.cache.distributions(states, as_logs=False)

    def window_start(self, position: int) -> int:
        return window_start(position, self.module.config.max_len)

    def read(self, tokens: Sequence[int]) -> CacheState:
        start = self.window_start(len(tokens))
        return self.cache.read(tokens[start:], CacheState(start=start))

    def _input(self, state: CacheState, token: int) -> int:
        """After a context, its last end symbol stands for the start symbol."""
        return state.opening if state.opening is not None and token == self.tokenizer.ids.bos else token
