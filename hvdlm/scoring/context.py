"""`--context`: which sentences come before which."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hvdlm.errors import UserError
from hvdlm.scoring.scorer import Context

#: An id without its last part, so LibriSpeech's chapter.
DOCUMENT = r"(.+)[-_/][^-_/]*$"


@dataclass(frozen=True)
class Documents:
    #: The sentences in a context.
    depth: int = 0
    pattern: str = DOCUMENT

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise UserError(f"--document {self.pattern} is no regular expression ({error}); mend it") from error

    def of(self, utterance: str) -> str:
        if not (match := re.search(self.pattern, utterance)):
            raise UserError(f"--document {self.pattern} does not match the id {utterance}; give a pattern that does")
        return match[1] if match.re.groups else match[0]

    def with_contexts(self, records: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str, Context]]:
        """Ids and texts, in the order of the file. Where there are no ids, a blank line ends a document."""
        before: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=self.depth))
        for utterance, text in records:
            recent = before[self.of(utterance) if utterance and self.depth else ""]
            yield utterance, text, tuple(recent)
            if text.strip():
                recent.append(text)
            elif not utterance:
                recent.clear()

    def in_order(self, utterances: Iterable[str]) -> list[list[str]]:
        """Each document's utterances, sorted by id, with numbers by their value."""
        documents = defaultdict(list)
        for utterance in sorted(utterances, key=_natural):
            documents[self.of(utterance)].append(utterance)
        return list(documents.values())


def size_with_context(record: tuple[str, str, Context]) -> int:
    """The characters that a model reads for one of `Documents.with_contexts`."""
    _, text, context = record
    return len(text) + sum(map(len, context))


def _natural(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
