"""Where the documents of a text begin."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hvdlm.errors import UserError

#: Among a text's records, it says that a document begins. It is white space, so it has no words in any form.
START = "\x1e"

#: Matches an id without its last part, which for LibriSpeech is the chapter.
_WITHOUT_LAST_PART = r"(.+)[-_/][^-_/]*$"
#: A recording, a start and an end, as Kaldi's recipes name segments. Shorter numbers may be a chapter and a sentence.
_SEGMENT = re.compile(r"(.+)[-_](\d{6,}|\d+\.\d+)[-_](\d{6,}|\d+\.\d+)")


@dataclass(frozen=True)
class DocumentRule:
    #: A regular expression that extracts the document from an utterance id. None selects the default rule.
    pattern: str | None = None

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise UserError(f"--document {self.pattern} is not a regular expression ({error}); correct it") from error

    def of(self, utterance: str) -> str:
        """By default, an id that has only one part is a document of its own."""
        segment = None if self.pattern else _SEGMENT.fullmatch(utterance)
        if segment and float(segment[2]) < float(segment[3]):
            return segment[1]
        if match := re.search(self.pattern or _WITHOUT_LAST_PART, utterance):
            return match[1] if match.re.groups else match[0]
        if self.pattern:
            raise UserError(f"--document {self.pattern} does not match the id {utterance}; give a pattern that does")
        return utterance

    def marked(self, records: Iterable[tuple[str, str]]) -> Iterator[str]:
        """The texts of ids and texts, with a START wherever the document changes."""
        current = None
        for utterance, text in records:
            if utterance and (document := self.of(utterance)) != current:
                current = document
                yield START
            yield text.strip()  # an utterance without words is no blank line
