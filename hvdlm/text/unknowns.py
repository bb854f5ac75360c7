"""Telling the user why a tokenizer does not fit a text."""

import logging
from collections import Counter
from collections.abc import Sequence

from hvdlm.text.reading import clean
from hvdlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def warn_of_unknowns(name: str, unknown: int, words: int, tokenizer: Tokenizer, sample: Sequence[str]) -> None:
    """Warn of a mismatch of letter case, or of over one unknown in 100 words (in 20, for a word list)."""
    sample_words = [word for record in sample[:1000] for word in clean(record)][:20_000]
    many = unknown > words * (0.05 if tokenizer.kind == "words" else 0.01)
    start = f"{name}: {unknown:,} unknown tokens in {words:,} words; " if many else f"{name}: "
    if case := _better_case(sample_words, tokenizer):
        log.warning("%sthe letter case does not match the tokenizer's: convert the text to %s case", start, case)
    elif many:
        missing = Counter(word for word in sample_words if tokenizer.ids.unk in tokenizer.encode(word))
        examples = ", ".join(repr(word[:20]) for word, _ in missing.most_common(5))
        log.warning(
            "%sthe tokenizer was made for other text%s, and unknowns make a perplexity look better than it is",
            start,
            f" (it cannot spell {examples})" if examples else "",
        )


def _better_case(words: list[str], tokenizer: Tokenizer) -> str | None:
    """The case in which the text takes far fewer tokens. That also finds a tokenizer that spells it in bytes."""

    def cost(text: str) -> int:
        ids = tokenizer.encode(text)
        return len(ids) + (0 if tokenizer.ids.unk is None else 5 * ids.count(tokenizer.ids.unk))

    text = " ".join(words)[:20_000]
    costs = {"upper": cost(text.upper()), "lower": cost(text.lower())}
    best = min(costs, key=costs.__getitem__)
    return best if costs[best] < 0.6 * cost(text) else None
