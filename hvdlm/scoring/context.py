"""`--context`: which sentences come before which."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from hvdlm.errors import UserError
from hvdlm.scoring.scorer import Context

#: Matches an id without its last part, which for LibriSpeech is the chapter.
_WITHOUT_LAST_PART = r"(.+)[-_/][^-_/]*$"
_WITHOUT_TWO_PARTS = r"(.+)[-_/][^-_/]*[-_/][^-_/]*$"
#: A recording, a start and an end, as Kaldi's recipes name segments. Shorter numbers may be a chapter and a sentence.
_SEGMENT = re.compile(r"(.+)[-_](\d{6,}|\d+\.\d+)[-_](\d{6,}|\d+\.\d+)")
#: Fail after this many sentences without any context, instead of waiting for the end of a stream.
_PATIENCE = 2000


@dataclass(frozen=True)
class Documents:
    #: The number of previous sentences in a context.
    depth: int = 0
    #: A regular expression that extracts the document from an utterance id. None selects the default rule.
    pattern: str | None = None

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise UserError(f"--document {self.pattern} is not a regular expression ({error}); correct it") from error

    def of(self, utterance: str) -> str:
        segment = None if self.pattern else _SEGMENT.fullmatch(utterance)
        if segment and float(segment[2]) < float(segment[3]):
            return segment[1]
        pattern = self.pattern or _WITHOUT_LAST_PART
        if not (match := re.search(pattern, utterance)):
            raise UserError(f"--document {pattern} does not match the id {utterance}; give a pattern that does")
        return match[1] if match.re.groups else match[0]

    def with_contexts(self, records: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str, Context]]:
        """Add its context to each id and text, in file order. Without ids, a blank line ends a document."""
        before: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=self.depth))
        sentences, with_context, example = 0, 0, ""
        for utterance, text in records:
            recent = before[self.of(utterance) if utterance and self.depth else ""]
            yield utterance, text, tuple(recent)
            if text.strip():
                sentences += 1
                with_context += bool(recent)
                example = utterance
                recent.append(text)
            elif not utterance:
                recent.clear()
            if sentences == _PATIENCE and not with_context:
                self._require_contexts(sentences, with_context, example)
        self._require_contexts(sentences, with_context, example)

    def in_order(self, utterances: Sequence[str]) -> list[list[str]]:
        """Each document's utterances, sorted by id, with numbers by their value."""
        documents = defaultdict(list)
        for utterance in sorted(utterances, key=_natural):
            documents[self.of(utterance)].append(utterance)
        self._require_contexts(len(utterances), len(utterances) - len(documents), utterances[0])
        return list(documents.values())

    def _require_contexts(self, sentences: int, with_context: int, example: str) -> None:
        """Fail if too few sentences have a context. The default rule needs 10%, since ids may match by chance."""
        needed = sentences / 10 if example and not self.pattern else 0
        if not self.depth or sentences < 2 or with_context > needed:
            return
        problem = f"--context finds a context for only {with_context:,} of {sentences:,} sentences"
        if not example:
            raise UserError(f"{problem}, since a blank line ends a document; remove those inside documents")
        raise UserError(
            f"{problem}, since it takes {self.of(example)} as the document of {example}; pass --document with a "
            f"regular expression whose first group is the recording, such as '{_WITHOUT_TWO_PARTS}' for all but the "
            "last two parts"
        )


def size_with_context(record: tuple[str, str, Context]) -> int:
    """The characters that a model reads for one of `Documents.with_contexts`."""
    _, text, context = record
    return len(text) + sum(map(len, context))


def _natural(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
