"""How often each id occurs in the training text, judged from stretches all over it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hvdlm.data.corpus import Corpus

_STRETCHES = 1024
#: The sample has so many tokens for each id of the vocabulary, so even a rare one is likely to be in it.
_TOKENS_PER_ID = 128


def id_counts(corpora: Sequence[Corpus], weights: Sequence[float], vocab_size: int) -> NDArray[np.int64]:
    """Each corpus has its share of an epoch in the sample. The result is the same on any rank."""
    epoch = sum(weight * len(corpus.tokens) for corpus, weight in zip(corpora, weights, strict=True))
    counts = np.zeros(vocab_size)
    for corpus, weight in zip(corpora, weights, strict=True):
        corpus.check_unchanged()
        length = _TOKENS_PER_ID * vocab_size // _STRETCHES + 1
        starts = range(0, len(corpus.tokens), max(length, len(corpus.tokens) // _STRETCHES))
        sample = np.concatenate([corpus.tokens[start : start + length] for start in starts])
        found = np.bincount(sample.clip(0, None), minlength=vocab_size)[:vocab_size]  # damage is reported elsewhere
        counts += found * (weight * len(corpus.tokens) / epoch) * (min(epoch, _TOKENS_PER_ID * vocab_size) / len(sample))
    return counts.round().astype(np.int64)
