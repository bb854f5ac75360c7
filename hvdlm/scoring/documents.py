"""`--context`: which sentences come before which."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hvdlm.errors import UserError
from hvdlm.text.documents import START, DocumentRule, lines_of
from hvdlm.text.formats import TextFormat

_WITHOUT_TWO_PARTS = r"(.+)[-_/][^-_/]*[-_/][^-_/]*$"
#: Fail after this many sentences without any context, instead of waiting for the end of a stream.
_PATIENCE = 2000


class Line(NamedTuple):
    utterance: str
    text: str
    #: Its name, or without ids its number.
    document: str | int

    def size(self) -> int:
        return len(self.text)

    def sentences(self) -> list["Line"]:
        """The text of a record may have several."""
        return [Line(self.utterance, text, self.document) for text in lines_of(self.text)]


@dataclass(frozen=True)
class Documents:
    #: The number of previous sentences in a context. None leaves that to the model, and asks nothing of the text.
    depth: int | None = 0
    rule: DocumentRule = field(default_factory=DocumentRule)

    def lines(self, records: Iterable[tuple[str, str]], form: TextFormat) -> Iterator[Line]:
        """From ids and texts. Without ids, a blank line ends a document, unless it is kept as a sentence."""
        begun: set[str | int] = set()
        number, blank_ends = 0, form.field is None and not form.keep_empty
        sentences, with_context, example = 0, 0, ""
        for utterance, text in records:
            document = self.rule.of(utterance) if utterance and self.depth != 0 else number
            if text != START:
                yield Line(utterance, text, document)
            if text.strip() and self.depth:
                count = len(lines_of(text))
                sentences += count
                with_context += count - (document not in begun)
                example = utterance
                begun.add(document)
            if not utterance and (text == START or (blank_ends and text.isspace())):
                begun.discard(number)
                number += 1
            if sentences >= _PATIENCE and not with_context:
                self._require_contexts(sentences, with_context, example)
        self._require_contexts(sentences, with_context, example)

    def in_order(self, utterances: Sequence[str]) -> list[list[str]]:
        """Each document's utterances, sorted by id, with numbers by their value."""
        documents = defaultdict(list)
        for utterance in sorted(utterances, key=_natural):
            documents[self.rule.of(utterance)].append(utterance)
        self._require_contexts(len(utterances), len(utterances) - len(documents), utterances[0])
        return list(documents.values())

    def _require_contexts(self, sentences: int, with_context: int, example: str) -> None:
        """Fail if too few sentences have a context. The default rule needs 10%, since ids may match by chance."""
        needed = sentences / 10 if example and not self.rule.pattern else 0
        if not self.depth or sentences < 2 or with_context > needed:
            return
        problem = f"--context finds a context for only {with_context:,} of {sentences:,} sentences"
        if not example:
            raise UserError(
                f"{problem}, since a blank line ends a document, and so does the end of a record; give each document "
                "as consecutive lines"
            )
        raise UserError(
            f"{problem}, since it takes {self.rule.of(example)} as the document of {example}; pass --document with a "
            f"regular expression whose first group is the recording, such as '{_WITHOUT_TWO_PARTS}' for all but the "
            "last two parts"
        )


def _natural(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
