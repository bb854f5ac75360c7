"""Where the documents of a text begin."""

import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hvdlm.errors import UserError

log = logging.getLogger(__name__)

#: Among a text's records, it says that a document begins. It is white space, so it has no words in any form.
START = "\x1e"

_LINE_END = re.compile(r"[\r\n]")
#: A document that returns after so few others is noticed.
_REMEMBERED = 16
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
        recent: deque[str] = deque(maxlen=_REMEMBERED)
        has_warned = False
        for utterance, text in records:
            document = self.of(utterance) if utterance else None
            if document is not None and not (recent and document == recent[-1]):
                if document in recent and not has_warned:
                    has_warned = True
                    log.warning(
                        "the lines of document %s are not together, so each stretch of them counts as a document; "
                        "for data.context, sort the text by its ids, or pass --document",
                        document,
                    )
                recent.append(document)
                yield START
            yield text.strip()  # an utterance without words is no blank line


def lines_of(text: str) -> list[str]:
    """The sentences of a record's text. One without any is an empty sentence."""
    if text == START:
        return [START]
    return [line for line in _LINE_END.split(text) if line.strip()] or [""]
