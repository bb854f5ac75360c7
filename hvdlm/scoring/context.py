"""`--context`: which sentences come before which, and how many of them a model reads.

A context depends only on the sentences before the one that is scored, and not on that sentence itself.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from hvdlm.common.errors import UserError
from hvdlm.text.documents import FEW_WITH_CONTEXT, FEWEST_WITH_CONTEXT, START, DocumentRule, lines_of
from hvdlm.text.formats import Entry, TextFormat, fit

log = logging.getLogger(__name__)

Ids = tuple[int, ...]

#: A context grows to the first share of the model's limit, which leaves room for a sentence. It is then cut to the
#: second, and not by one sentence, so that it stays the same for a while, and little is read twice.
_FULL, _KEPT = 7 / 8, 1 / 4

_WITHOUT_TWO_PARTS = r"(.+)[-_/][^-_/]*[-_/][^-_/]*$"
#: Fail after this many sentences without any context, instead of waiting for the end of a stream.
_PATIENCE = 2000


class Sentence(NamedTuple):
    """Its ids with the end symbol, at the start of a text and after another sentence. Some tokenizers add a space."""

    alone: Ids
    following: Ids

    def after(self, context: Ids) -> Ids:
        return self.following if context else self.alone


@dataclass(frozen=True)
class DocumentContext:
    #: The most sentences, and the most tokens that the model has learnt to read.
    depth: int
    limit: int
    sentences: tuple[Sentence, ...] = ()
    ids: Ids = ()

    def then(self, sentence: Sentence) -> "DocumentContext":
        """The context of the sentence after this one. An empty sentence is left out."""
        if len(sentence.alone) == 1 or not (self.depth and self.limit):
            return self
        kept, ids = (*self.sentences, sentence), self.ids + sentence.after(self.ids)
        if len(kept) > self.depth:
            kept, ids = kept[1:], _joined(kept[1:])
        if len(ids) > _FULL * self.limit:
            kept = self._shortened(kept)
            ids = _joined(kept)
        return DocumentContext(self.depth, self.limit, kept, ids)

    def _shortened(self, sentences: tuple[Sentence, ...]) -> tuple[Sentence, ...]:
        """The last sentence says most, so it stays unless it would fill the context by itself."""
        first, size = len(sentences) - 1, len(sentences[-1].following)
        if size > _FULL * self.limit:
            return ()
        while first and (size := size + len(sentences[first - 1].following)) <= _KEPT * self.limit:
            first -= 1
        return sentences[first:]


def latest_part(context: Ids, limit: int, eos: int) -> Ids:
    """The sentences of a longer context that a model with this `limit` reads. As in `then`, they change in leaps."""
    full = int(_FULL * limit)
    if len(context) <= full:
        return context
    leap = int((_FULL - _KEPT) * limit)
    if not leap:
        return ()
    cut = -((full - len(context)) // leap) * leap
    return context[context.index(eos, cut - 1) + 1 :]


def _joined(sentences: tuple[Sentence, ...]) -> Ids:
    return (*sentences[0].alone, *chain.from_iterable(each.following for each in sentences[1:])) if sentences else ()


class Line(NamedTuple):
    utterance: str
    text: str
    #: Its name, or without ids its number.
    document: str | int
    #: Its place in the file.
    place: int = 0

    def size(self) -> int:
        return len(self.text)

    def sentences(self) -> list["Line"]:
        """The text of a record may have several."""
        return [self._replace(text=text) for text in lines_of(self.text)]


@dataclass(frozen=True)
class Documents:
    #: The number of previous sentences in a context. None leaves that to the model, and asks nothing of the text.
    depth: int | None = 0
    rule: DocumentRule = field(default_factory=DocumentRule)

    def lines(self, entries: Iterable[Entry], form: TextFormat) -> Iterator[Line]:
        """The lines in the order in which they are to be scored, which follows the times in their ids."""
        if self.depth == 0 or not form.names_documents:
            return self._checked(_in_file_order(entries, form, None), form, self.rule)
        rule, entries = fit(self.rule, iter(entries), form)
        lines = _in_file_order(entries, form, rule)
        if rule.has_times and form.is_live:
            lines = _watching_times(lines, rule)
        elif rule.has_times:
            held = list(lines)
            lines = (held[index] for index in chain.from_iterable(rule.documents([line.utterance for line in held])))
        return self._checked(lines, form, rule)

    def in_order(self, utterances: Sequence[str]) -> list[list[str]]:
        """Each document's utterances, sorted by their times, or else by id, with numbers by their value."""
        rule, names = self.rule.fitted(utterances), sorted(utterances, key=_natural)
        documents = [[names[index] for index in indices] for indices in rule.documents(names)]
        self._require_contexts(len(names), len(names) - len(documents), rule, utterances[0])
        return documents

    def _checked(self, lines: Iterator[Line], form: TextFormat, rule: DocumentRule) -> Iterator[Line]:
        named: set[str] = set()
        previous: str | int | None = None
        sentences, with_context, example = 0, 0, ""
        for line in lines:
            yield line
            if not (self.depth and line.text.strip()):
                continue
            count = len(lines_of(line.text))
            sentences += count
            with_context += count - (line.document != previous and line.document not in named)
            previous, example = line.document, line.utterance if form.has_ids else ""
            if isinstance(line.document, str):
                named.add(line.document)
            if sentences >= _PATIENCE and not with_context:
                self._require_contexts(sentences, with_context, rule, example)
        self._require_contexts(sentences, with_context, rule, example)

    def _require_contexts(self, sentences: int, with_context: int, rule: DocumentRule, example: str) -> None:
        """Fail if hardly any sentence has a context, and warn if few do. Where users name documents, one will do."""
        if not self.depth or sentences < 2 or with_context >= (1 if rule.pattern else FEW_WITH_CONTEXT * sentences):
            return
        if example:
            cause = (
                f"it takes {rule.of(example)} as the document of {example}; pass --document with a regular expression "
                f"whose first group is the recording, such as '{_WITHOUT_TWO_PARTS}' for all but the last two parts"
            )
        else:
            cause = (
                "a blank line ends a document, and so does the end of a record; keep blank lines only between "
                "documents, name the field that a document's records share with --document-field, or pass --context 0"
            )
        message = f"--context finds a context for only {with_context:,} of {sentences:,} sentences, since {cause}"
        if with_context <= FEWEST_WITH_CONTEXT * sentences:
            raise UserError(message)
        log.warning(message)


def _in_file_order(entries: Iterable[Entry], form: TextFormat, rule: DocumentRule | None) -> Iterator[Line]:
    """Without names, a blank line ends a document, unless it is kept as a sentence."""
    number, place, blank_ends = 0, 0, form.field is None and not form.keep_empty
    for utterance, text in entries:
        if text != START:
            yield Line(utterance, text, rule.of(utterance) if rule and utterance else number, place)
            place += 1
        if not utterance and (text == START or (blank_ends and text.isspace())):
            number += 1


def _watching_times(lines: Iterator[Line], rule: DocumentRule) -> Iterator[Line]:
    """Lines from a pipe are answered as they come, so they cannot be sorted."""
    latest: dict[str | int, tuple[float, ...]] = {}
    for line in lines:
        yield line
        times = rule.times(line.utterance)
        if times and times < latest.get(line.document, ()):
            log.warning(
                "the times run backwards at %s, and a pipe is scored in the order in which it comes; give a file, "
                "whose utterances follow their times",
                line.utterance,
            )
            break
        latest[line.document] = times
    yield from lines


def _natural(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
