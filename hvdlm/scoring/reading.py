"""Scoring a text from its beginning to its end, with each sentence after those before it in its document."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from hvdlm.scoring.context import Context, Sentence
from hvdlm.scoring.documents import Line
from hvdlm.scoring.scorer import Scorer, Scores
from hvdlm.text.tokenizer import Encoded

#: Call it to score what has just been followed. A rank that leaves that to another does not.
Score = Callable[[], tuple[Encoded, Scores]]
_MOST_INTERLEAVED = 20_000  # documents


class Reading:
    def __init__(self, scorer: Scorer, empty: Context) -> None:
        self.scorer = scorer
        self.has_context = bool(empty.depth)
        #: The number of sentences so far that had a context.
        self.with_context = 0
        self._empty = empty
        #: Named documents may be interleaved. Numbered ones follow each other, so only the latest is kept.
        self._named: OrderedDict[str, Context] = OrderedDict()
        self._number, self._numbered = 0, empty
        self._documents_in_blocks = 0

    def of_lines(self, lines: Sequence[Line]) -> Score:
        texts = [line.text for line in lines]
        if not self.has_context:
            return partial(self.scorer.scored, texts)
        block = self.scorer.tokenizer.encode_all(texts, keep_empty=True)
        return self._follow(block, self.scorer.sentences(block, texts), (line.document for line in lines))

    def of_block(self, block: Encoded) -> Score:
        begun = np.bincount(np.array(block.starts, np.int64), minlength=len(block.lengths) + 1).cumsum()
        numbers = (self._documents_in_blocks + begun).tolist()
        self._documents_in_blocks = numbers.pop()
        return self._follow(block, self.scorer.sentences(block), numbers)

    def _follow(self, block: Encoded, sentences: Sequence[Sentence], documents: Iterable[str | int]) -> Score:
        contexts = []
        for sentence, document in zip(sentences, documents, strict=True):
            if isinstance(document, str):
                context = self._named.pop(document, self._empty)
                self._named[document] = context.then(sentence)
                if len(self._named) > _MOST_INTERLEAVED:
                    self._named.popitem(last=False)
            else:
                context = self._numbered if document == self._number else self._empty
                self._number, self._numbered = document, context.then(sentence)
            contexts.append(context.ids)
        self.with_context += sum(map(bool, contexts))
        return partial(self.scorer.scored_after, block, sentences, contexts)
