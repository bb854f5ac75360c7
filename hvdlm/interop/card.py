"""The model card of an export. It holds only numbers, fixed words and hub names, so no path or text leaks."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from hvdlm.checkpoint.format import Checkpoint
from hvdlm.config import flatten
from hvdlm.dtypes import DTYPE_NAMES

FILE = "README.md"
_OF_TRAINING = (
    "seed",
    "data.context",
    "train.epochs",
    "train.batch_tokens",
    "train.precision",
    "optim.",
    "sync.reduce_type",
)


def write(folder: Path, checkpoint: Checkpoint, library: str, dtype: torch.dtype) -> None:
    config = checkpoint.config
    source = config.lora.base_name if library == "peft" else config.model.source
    metadata = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["hvdlm"]}
    front = yaml.safe_dump({**metadata, **({"base_model": source} if source else {})}, sort_keys=False)
    paragraphs = [f"---\n{front}---", *_introduction(checkpoint, library, dtype)]
    if run := checkpoint.run:
        paragraphs += [*_text(checkpoint, run), *_perplexities(checkpoint.step, run)]
    paragraphs += ["## Settings", f"```yaml\n{yaml.safe_dump(_settings(checkpoint), sort_keys=False)}```"]
    text = ("\n\n".join(paragraphs) + "\n\n").encode()
    (folder / FILE).write_bytes(text + _seal(text))


def is_unedited(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    text = content[: -len(_seal(b""))]
    return content == text + _seal(text)


def _seal(text: bytes) -> bytes:
    return f"<!-- hvdlm {hashlib.sha256(text).hexdigest()[:16]} -->\n".encode()


def _introduction(checkpoint: Checkpoint, library: str, dtype: torch.dtype) -> Iterator[str]:
    source, tokenizer = checkpoint.config.model.source, checkpoint.tokenizer()
    what = "Adapters for a language model" if library == "peft" else "A language model"
    origin = f" It descends from `{source}`, whose licence applies to it." if source else ""
    yield f"# {what}"
    yield f"hvdlm exported these weights in {DTYPE_NAMES[dtype]}.{origin}"
    if library == "peft" and not checkpoint.config.lora.base_name:
        yield "Their base has no name on the hub. They fit only the model that they were trained on."
    yield (
        "The tokenizer in this folder converts text to the form that the model expects, and adds the start symbol. "
        f"To score a whole sentence, append the end symbol, whose id is {tokenizer.ids.eos}."
    )


def _text(checkpoint: Checkpoint, run: dict[str, Any]) -> Iterator[str]:
    yield "## Training text"
    yield f"The weights are those of step {checkpoint.step:,}."
    if counts := run.get("corpus_counts"):
        weights = [weight for _, weight in run["corpora"]]
        rows = [[c["sentences"], c["words"], c["tokens"], w] for c, w in zip(counts, weights, strict=True)]
        yield _table(["Corpus", "Sentences", "Words", "Tokens", "Weight"], [[n, *r] for n, r in enumerate(rows, 1)])


def _perplexities(step: int, run: dict[str, Any]) -> Iterator[str]:
    rows = [[1, 0, run["start_ppl"], None]] if run.get("start_ppl") else []
    for record in run["records"]:
        if record["step"] == step:
            rows += [[n, step, dev["ppl"], dev["word_ppl"]] for n, dev in enumerate(record.get("dev", []), 1)]
    yield "## Perplexity"
    if not any(row[1] == step for row in rows):
        yield "The perplexity of these weights was not measured."
    if rows:
        yield "These figures were measured during training, before any rounding for this export."
        yield _table(["Dev set", "Step", "Per token", "Per word"], rows)


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    shown = ("model.", *(["lora."] if config.lora.rank else []), *(_OF_TRAINING if checkpoint.run else ()))
    settings = {key: value for key, value in flatten(config).items() if key.startswith(shown) and value is not None}
    return {**settings, **({"train.teacher_weight": config.train.teacher_weight} if config.train.teacher else {})}


def _table(header: Sequence[str], rows: Sequence[Sequence[float | None]]) -> str:
    lines = [header, ["---"] * len(header), *([_cell(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: float | None) -> str:
    if value is None:
        return "Not measured"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"
