"""Comparing several runs side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from hvdlm import overrides
from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import RECORDS, TOKENIZER
from hvdlm.config import flatten
from hvdlm.data.corpus import Corpus
from hvdlm.errors import UserError
from hvdlm.overrides import Settings
from hvdlm.reporting import metrics
from hvdlm.reporting.metrics import Record
from hvdlm.text.tokenizer import Tokenizer

_UNIMPORTANT = ("run_dir", "log.", "checkpoint.", "train.stop_after_steps", "train.max_minutes", "sync.timeout")


@dataclass(frozen=True)
class Run:
    """A run as of its newest checkpoint."""

    path: Path
    settings: Settings
    #: The sub-epoch records. For a fine-tuning, the evaluation before the first step comes first.
    sub_epochs: list[Record]
    #: Fingerprints of the tokenizer and of the first dev set.
    tokenizer: str | None = None
    dev: str | None = None

    @classmethod
    def of(cls, path: Path) -> "Run":
        newest = store.newest(path, TOKENIZER, RECORDS)
        if not newest or not newest.run:
            return cls(path, flatten(overrides.build(overrides.from_file(path / "config.yaml"))), [])
        dev = newest.run.get("dev_text") or newest.run["dev"]
        tokenizer = newest.tokenizer()
        start = [record for record in islice(metrics.read(path), 1) if record["event"] == "start"]
        records = [{**record, "tokens": 0, "seconds": 0} for record in start] + newest.run["records"]
        if not _had_no_unknowns(records, tokenizer):
            records = [{**record, "dev_word_ppl": None} for record in records]
        return cls(path, flatten(newest.config), records, tokenizer.fingerprint, dev)


def _had_no_unknowns(records: list[Record], tokenizer: Tokenizer) -> bool:
    """Records in checkpoint formats 1 and 2 do not count unknowns, and give a perplexity per word regardless."""
    dev = next((record["dev"][0] for record in records if "dev" in record), None)
    if not dev or "unknown" in dev:
        return True
    try:
        return not Corpus(dev["file"]).unknown
    except UserError:
        return tokenizer.ids.unk is None or "<0x00>" in tokenizer.table


class Comparison:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.runs = [Run.of(path) for path in paths]
        #: Perplexities per token are not comparable across tokenizers.
        self.by_word = len({run.tokenizer for run in self.runs if run.tokenizer}) > 1
        self.key = "dev_word_ppl" if self.by_word else "dev_ppl"
        self._dev_sets = list(dict.fromkeys(run.dev for run in self.runs if run.dev))

    def dev_mark(self, run: Run) -> str | None:
        """A letter for each dev set, if there are several."""
        return ascii_uppercase[self._dev_sets.index(run.dev) % 26] if run.dev and len(self._dev_sets) > 1 else None

    def rows(self) -> list[dict[str, Any]]:
        first = self.runs[0].settings
        differing = [key for key in first if any(run.settings[key] != first[key] for run in self.runs)]
        return [self._row(run, [key for key in differing if not key.startswith(_UNIMPORTANT)]) for run in self.runs]

    def _row(self, run: Run, keys: list[str]) -> dict[str, Any]:
        row = {key: run.settings[key] for key in keys}
        row.update({key: sum(record[key] for record in run.sub_epochs) for key in ("tokens", "seconds")})
        for key in ["dev_word_ppl"] if self.by_word else ["dev_ppl", "dev_word_ppl"]:
            row[f"best_{key}"] = min((record[key] for record in run.sub_epochs if record.get(key)), default=None)
        return {**row, "dev_set": self.dev_mark(run)} if len(self._dev_sets) > 1 else row
