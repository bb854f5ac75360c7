"""Scoring text with any model: in the case that suits it, and after the sentences before it in its document."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from hvdlm.common.lengths import sums_of
from hvdlm.scoring import ALL_CONTEXT
from hvdlm.scoring.context import DocumentContext, Ids, Line, Sentence
from hvdlm.scoring.token_model import Scores, TokenModel, concatenated
from hvdlm.text.form import Form
from hvdlm.text.normalizing import Case
from hvdlm.text.reading import chunks
from hvdlm.text.tokenizer import Encoded, Tokenizer

#: The lines by which a text's form is judged.
SAMPLE_LINES = 1000
#: So many characters of them are scored in both cases.
_PROBED_CHARACTERS = 2000
#: A clear gain leaves at most this share of the tokens, or of the loss.
_CLEAR_GAIN = 0.8

#: Call it to score what has just been followed. A rank that leaves that to another does not.
Score = Callable[[], tuple[Encoded, Scores]]
_MOST_INTERLEAVED = 20_000  # documents


@dataclass(frozen=True)
class Scorer:
    name: str
    model: TokenModel
    #: The model's own, unless the text is read in another case.
    tokenizer: Tokenizer
    #: Whether the user has forbidden `suited_to` to change the case, and whether it has done so.
    keeps_case: bool = False
    recased: bool = False

    @classmethod
    def of(cls, name: str, model: TokenModel) -> "Scorer":
        return cls(name, model, model.tokenizer)

    def suited_to(self, texts: Sequence[str]) -> "Scorer":
        """For a mixed-case model and single-case texts, switch to the other case if the model clearly prefers it.

        Written text is rarely in capitals. But the tokenizer alone cannot decide, since a model may have learnt
        capitals that its tokenizer spells out, and a model of letters spells both cases alike.
        """
        sample = texts[:: len(texts) // SAMPLE_LINES + 1]
        case = Form.of_text([self.tokenizer.normalizer.apply(text) for text in sample]).case
        if self.keeps_case or self.tokenizer.form.case or not case:
            return self
        other = self.in_case("lower" if case == "upper" else "upper")
        as_given, recased = self.tokenizer.encode_all(sample), other.tokenizer.encode_all(sample)
        if as_given.unknown - recased.unknown > as_given.words / 2:
            return other
        before, after = (len(block.tokens) - len(block.lengths) for block in (as_given, recased))
        is_shorter = after < _CLEAR_GAIN * before
        if recased.unknown > as_given.unknown or not (is_shorter or case == "upper"):
            return self
        probe = next(chunks((text[:_PROBED_CHARACTERS] for text in sample if text.strip()), _PROBED_CHARACTERS))
        loss, recased_loss = -self.totals(probe).sum(), -other.totals(probe).sum()
        return other if recased_loss < (loss if is_shorter else _CLEAR_GAIN * loss) else self

    def in_case(self, case: Case) -> "Scorer":
        return replace(self, tokenizer=self.tokenizer.in_form(replace(self.tokenizer.form, case=case)), recased=True)

    def encoded(self, texts: Sequence[str]) -> Encoded:
        block = self.tokenizer.encode_all(texts, keep_empty=True)
        return self._with_absent_as_unknown(block) if self.model.absent else block

    def scored(self, texts: Sequence[str]) -> tuple[Encoded, Scores]:
        """Encode and score texts. A blank text counts as an empty sentence."""
        block = self.encoded(texts)
        return block, self.model.log_probs(block.tokens, block.lengths)

    def empty_context(self, depth: int | None) -> DocumentContext:
        """For up to `depth` sentences. None means all that fit if the model was trained so, and else none."""
        if depth is None:
            depth = ALL_CONTEXT if self.model.expects_context else 0
        return DocumentContext(depth if self.model.known_context else 0, self.model.known_context)

    def sentences(self, block: Encoded, texts: Iterable[str] | None = None) -> list[Sentence]:
        """The sentences of a block, which was encoded from `texts` or comes from a corpus."""
        alone = following = _id_tuples(block)
        continuing = self.tokenizer if self.model.joins_as_stored else self.tokenizer.continuing()
        if continuing is not self.tokenizer:
            texts = map(self.tokenizer.decode, alone) if texts is None else texts
            following = _id_tuples(continuing.encode_all(texts, keep_empty=True))
        return list(map(Sentence, alone, following))

    def scored_after(
        self, block: Encoded, sentences: Sequence[Sentence], contexts: Sequence[Ids]
    ) -> tuple[Encoded, Scores]:
        own = [sentence.after(context) for sentence, context in zip(sentences, contexts, strict=True)]
        tokens, lengths = concatenated(own)
        return replace(block, tokens=tokens, lengths=lengths), self.model.log_probs_after(contexts, own)

    def _with_absent_as_unknown(self, block: Encoded) -> Encoded:
        is_absent, unk = np.isin(block.tokens, self.model.absent), self.tokenizer.ids.unk
        tokens = block.tokens if unk is None else np.where(is_absent, np.int32(unk), block.tokens)
        return replace(block, tokens=tokens, unknown=block.unknown + int(is_absent.sum()))

    def totals(self, texts: Sequence[str], contexts: Sequence[Ids] = ()) -> NDArray[np.float64]:
        """The log probability of each sentence. With `contexts`, the next call may go on from any of them cheaply."""
        if contexts and self.model.known_context:
            sentences = self.sentences(self.tokenizer.encode_all(texts, keep_empty=True), texts)
            own = [sentence.after(context) for sentence, context in zip(sentences, contexts, strict=True)]
            scores = self.model.log_probs_after(contexts, own, goes_on=True)
            lengths = np.array([len(ids) for ids in own])
        else:
            block, scores = self.scored(texts)
            lengths = block.lengths
        return sums_of(scores, lengths)


def _id_tuples(block: Encoded) -> list[Ids]:
    tokens = iter(block.tokens.tolist())
    return [tuple(islice(tokens, length)) for length in block.lengths.tolist()]


class DocumentReader:
    def __init__(self, scorer: Scorer, empty: DocumentContext) -> None:
        self.scorer = scorer
        self.has_context = bool(empty.depth)
        #: The number of sentences so far that had a context.
        self.with_context = 0
        self._empty = empty
        #: Named documents may be interleaved. Numbered ones follow each other, so only the latest is kept.
        self._named: OrderedDict[str, DocumentContext] = OrderedDict()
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
