"""What the commands need of a language model, be it ours or an n-gram."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hvdlm.text.tokenizer import Encoded, Tokenizer

Scores = NDArray[np.float32]
#: The sentences before one, the nearest last.
Context = tuple[str, ...]


@dataclass(frozen=True)
class Scorer:
    name: str
    tokenizer: Tokenizer
    #: Of each token, from sentences end to end and their lengths.
    log_probs: Callable[[NDArray[np.int32], NDArray[np.int64]], Scores]
    #: Tells models apart.
    digest: str = ""
    #: Whether it can read a context at all, and whether it has learnt to.
    reads_context: bool = True
    knows_context: bool = False
    #: Whether it gives unknown words no probability at all, so that a perplexity must leave them out.
    closed_vocabulary: bool = False

    def scored(self, texts: Sequence[str], contexts: Sequence[Context] = ()) -> tuple[Encoded, Scores]:
        """A blank text is a sentence too."""
        block = self.tokenizer.encode_all(texts, keep_empty=True)
        if not (self.reads_context and any(contexts)):
            return block, self.log_probs(block.tokens, block.lengths)
        following = self.tokenizer.continuing().encode_all(texts, keep_empty=True).sentences()
        own = [after if c else alone for c, alone, after in zip(contexts, block.sentences(), following, strict=True)]
        encoded = {context: self._encode(context) for context in set(contexts)}
        pieces = [piece for c, ids in zip(contexts, own, strict=True) for piece in (encoded[c], ids)]
        sizes = np.array([len(piece) for piece in pieces])
        tokens = np.concatenate(pieces)
        scores = self.log_probs(tokens, sizes.reshape(-1, 2).sum(1))  # which computes a shared context once
        is_own = np.repeat(np.arange(len(pieces)) % 2 == 1, sizes)
        return replace(block, tokens=tokens[is_own], lengths=sizes[1::2]), scores[is_own]

    def _encode(self, context: Context) -> NDArray[np.int32]:
        first = self.tokenizer.encode_all(context[:1], keep_empty=True)
        return np.concatenate([first.tokens, self.tokenizer.continuing().encode_all(context[1:], True).tokens])

    def totals(self, texts: Sequence[str], contexts: Sequence[Context] = ()) -> NDArray[np.float64]:
        """Of each sentence."""
        block, scores = self.scored(texts, contexts)
        return np.add.reduceat(scores, block.lengths.cumsum() - block.lengths, dtype=np.float64)
