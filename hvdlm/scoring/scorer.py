"""The interface that the commands use for both neural and n-gram models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hvdlm.text.form import Form
from hvdlm.text.tokenizer import Encoded, Tokenizer

Scores = NDArray[np.float32]
#: The preceding sentences, with the most recent last.
Context = tuple[str, ...]

_SAMPLE = 1000


@dataclass(frozen=True)
class Scorer:
    name: str
    tokenizer: Tokenizer
    #: Returns each token's log probability, given concatenated sentences and their lengths.
    log_probs: Callable[[NDArray[np.int32], NDArray[np.int64]], Scores]
    #: Tells models apart.
    digest: str = ""
    #: Whether the model can take a context (n-grams cannot), and whether it was trained to. It gets one only if so.
    reads_context: bool = True
    knows_context: bool = False
    #: Whether it gives unknown words no probability at all, so that a perplexity must leave them out.
    closed_vocabulary: bool = False
    #: The tokenizer's ids that the model lacks. They are unknowns too.
    absent: tuple[int, ...] = ()

    def suited_to(self, texts: Sequence[str]) -> "Scorer":
        """For a mixed-case model and single-case texts, switch to the other case if the tokenizer clearly prefers it.

        Written text, which pretrained models have learnt, is rarely in capitals.
        """
        form = self.tokenizer.form
        sample = texts[:: len(texts) // _SAMPLE + 1]
        case = Form.of_text(sample).case
        if form.case or not case:
            return self
        other = self.tokenizer.in_form(replace(form, case="lower" if case == "upper" else "upper"))
        as_given, recased = self.tokenizer.encode_all(sample), other.encode_all(sample)
        knows_more = as_given.unknown - recased.unknown > as_given.words / 2
        before, after = (len(block.tokens) - len(block.lengths) for block in (as_given, recased))
        is_shorter = after < 0.8 * before and recased.unknown <= as_given.unknown
        return replace(self, tokenizer=other) if knows_more or is_shorter else self

    def scored(self, texts: Sequence[str], contexts: Sequence[Context] = ()) -> tuple[Encoded, Scores]:
        """Encode and score texts. A blank text counts as an empty sentence."""
        block = self.tokenizer.encode_all(texts, keep_empty=True)
        if self.absent:
            block = self._with_absent_as_unknown(block)
        if not (self.knows_context and any(contexts)):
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

    def _with_absent_as_unknown(self, block: Encoded) -> Encoded:
        is_absent, unk = np.isin(block.tokens, self.absent), self.tokenizer.ids.unk
        tokens = block.tokens if unk is None else np.where(is_absent, np.int32(unk), block.tokens)
        return replace(block, tokens=tokens, unknown=block.unknown + int(is_absent.sum()))

    def _encode(self, context: Context) -> NDArray[np.int32]:
        first = self.tokenizer.encode_all(context[:1], keep_empty=True)
        return np.concatenate([first.tokens, self.tokenizer.continuing().encode_all(context[1:], True).tokens])

    def totals(self, texts: Sequence[str], contexts: Sequence[Context] = ()) -> NDArray[np.float64]:
        """The log probability of each sentence."""
        block, scores = self.scored(texts, contexts)
        return np.add.reduceat(scores, block.lengths.cumsum() - block.lengths, dtype=np.float64)
