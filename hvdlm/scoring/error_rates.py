"""Counting a recogniser's errors, as a paper reports them."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import kaldialign
from rapidfuzz.distance import Levenshtein

from hvdlm.errors import UserError
from hvdlm.text.normalizing import Normalizer

log = logging.getLogger(__name__)

#: Thai, Japanese and Chinese, in a run that is longer than a word.
_UNSPACED = re.compile(r"[\u0e00-\u0e7f]{15,}|[\u3040-\u30ff\u3400-\u9fff]{5,}")
_RESAMPLES = 10_000


@dataclass(frozen=True)
class Units:
    """What errors are counted in. Characters leave out the spaces."""

    characters: bool
    normalizer: Normalizer

    def of(self, text: str) -> list[str]:
        words = self.normalizer.words(unicodedata.normalize("NFC", text))
        return list("".join(words)) if self.characters else words

    def errors(self, references: Sequence[str], hypotheses: Sequence[str]) -> list[int]:
        return [Levenshtein.distance(self.of(r), self.of(h)) for r, h in zip(references, hypotheses, strict=True)]

    def count(self, references: Sequence[str]) -> int:
        if not (total := sum(len(self.of(text)) for text in references)):
            raise UserError("the references hold no words; give lines of an id and its words")
        return total

    def warn_of_mismatch(self, references: Sequence[str], hypotheses: Sequence[str]) -> None:
        def errors_with(*steps: str) -> int:
            normalizer = Normalizer.of({*self.normalizer.steps, *steps} - {"upper" if "lower" in steps else ""})
            return sum(replace(self, normalizer=normalizer).errors(references, hypotheses))

        fewest = errors_with("lower", "no-punctuation")
        causes = {"lower": "letter case", "no-punctuation": "punctuation"}
        needed = [step for step in causes if fewest < 0.8 * errors_with(*causes.keys() - {step})]
        if needed:
            log.warning(
                "the references and the hypotheses differ in %s, which counts as errors; add --normalize %s",
                *(" and ".join(causes[step] for step in needed), ",".join(needed)),
            )
        unspaced = max(sum(bool(_UNSPACED.search(text)) for text in side) for side in (references, hypotheses))
        if not self.characters and unspaced > len(references) / 4:
            log.warning("this script has no spaces between its words, so their errors mean little; add --unit char")

    def details(self, references: Sequence[str], before: Sequence[str], after: Sequence[str]) -> dict[str, float]:
        """Of the hypotheses `after`, with Bisani and Ney's bootstrap over utterances. Rates are in percent."""
        right, first, second = ([self.of(text) for text in side] for side in (references, before, after))
        kinds: Counter[str] = Counter()
        for reference, hypothesis in zip(right, second, strict=True):
            if reference:  # kaldialign would divide by their number
                kinds.update(kaldialign.edit_distance(reference, hypothesis))
            else:
                kinds["ins"] += len(hypothesis)
        bootstrap = kaldialign.bootstrap_wer_ci(right, first, second, replications=_RESAMPLES, seed=0)
        rescored = bootstrap["system2"]
        return {
            "substitutions": kinds["sub"],
            "deletions": kinds["del"],
            "insertions": kinds["ins"],
            "reference_units": sum(map(len, right)),
            "wer_low": max(0.0, 100 * rescored["ci95min"]),
            "wer_high": 100 * rescored["ci95max"],
            "p_value": max(1 - bootstrap["p_s2_improv_over_s1"], 1 / _RESAMPLES),
        }
