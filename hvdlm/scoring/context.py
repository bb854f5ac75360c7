"""What a model reads before a sentence. It depends only on the sentences before it, and not on the sentence itself."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

Ids = tuple[int, ...]

#: A context grows to the first share of the model's limit, which leaves room for a sentence. It is then cut to the
#: second, and not by one sentence, so that it stays the same for a while, and little is read twice.
_FULL, _KEPT = 7 / 8, 1 / 4


class Sentence(NamedTuple):
    """Its ids with the end symbol, at the start of a text and after another sentence. Some tokenizers add a space."""

    alone: Ids
    following: Ids

    def after(self, context: Ids) -> Ids:
        return self.following if context else self.alone


@dataclass(frozen=True)
class Context:
    #: The most sentences, and the most tokens that the model has learnt to read.
    depth: int
    limit: int
    sentences: tuple[Sentence, ...] = ()
    ids: Ids = ()

    def then(self, sentence: Sentence) -> "Context":
        """The context of the sentence after this one. An empty sentence is left out."""
        if len(sentence.alone) == 1 or not (self.depth and self.limit):
            return self
        kept, ids = (*self.sentences, sentence), self.ids + sentence.after(self.ids)
        if len(kept) > self.depth:
            kept, ids = kept[1:], _joined(kept[1:])
        if len(ids) > _FULL * self.limit:
            kept = self._shortened(kept)
            ids = _joined(kept)
        return Context(self.depth, self.limit, kept, ids)

    def _shortened(self, sentences: tuple[Sentence, ...]) -> tuple[Sentence, ...]:
        """The last sentence says most, so it stays unless it would fill the context by itself."""
        first, size = len(sentences) - 1, len(sentences[-1].following)
        if size > _FULL * self.limit:
            return ()
        while first and (size := size + len(sentences[first - 1].following)) <= _KEPT * self.limit:
            first -= 1
        return sentences[first:]


def _joined(sentences: tuple[Sentence, ...]) -> Ids:
    return (*sentences[0].alone, *chain.from_iterable(each.following for each in sentences[1:])) if sentences else ()
