"""From a text's log probability to its perplexities."""

import math
from dataclasses import dataclass
from typing import Any


def exp(nats: float) -> float:
    return math.inf if nats > 700 else math.exp(nats)


@dataclass
class Perplexity:
    """`tokens` and the divisor of `word_ppl` both count one end symbol per sentence. `nll` is in nats.

    `word_ppl`, `char_ppl` and `bits_per_byte` are comparable across tokenizers, where `scored_as` and `context` agree.
    They are None if the text has unknown tokens, since the model then predicts only `<unk>` and not the word itself.
    """

    sentences: int = 0
    words: int = 0
    tokens: int = 0
    unknown: int = 0
    bytes: int = 0
    nll: float = 0.0
    #: Without spaces. They are counted only in a text that has no spaces between its words.
    characters: int = 0
    #: The case and punctuation of the text, as the model read it.
    scored_as: str = ""
    #: Whether any sentence was scored after those before it.
    context: bool = False

    @property
    def ppl(self) -> float:
        return exp(self.nll / self.tokens)

    @property
    def word_ppl(self) -> float | None:
        return None if self.unknown else exp(self.nll / (self.words + self.sentences))

    @property
    def char_ppl(self) -> float | None:
        return None if self.unknown or not self.characters else exp(self.nll / (self.characters + self.sentences))

    @property
    def bits_per_byte(self) -> float | None:
        return None if self.unknown else self.nll / math.log(2) / self.bytes

    def as_dict(self) -> dict[str, Any]:
        names = ["sentences", "words", "tokens", "unknown", "nll", "ppl", "word_ppl"]
        names += ["characters", "char_ppl"] if self.characters else []
        return {name: getattr(self, name) for name in [*names, "bits_per_byte", "scored_as", "context"]}

    def as_record(self) -> dict[str, Any]:
        """What a run stores about a dev set."""
        names = ["ppl", "word_ppl", *(["char_ppl"] if self.characters else []), "unknown", "sentences", "scored_as"]
        return {name: getattr(self, name) for name in names}
