"""Reading n-best lists and references."""

import csv
import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hvdlm.errors import UserError
from hvdlm.text.formats import split_id
from hvdlm.text.reading import clean, display_name, read_lines


@dataclass(frozen=True)
class Hypothesis:
    score: float
    text: str


#: Each utterance's hypotheses, in the order of their ranks.
NBest = dict[str, list[Hypothesis]]


def read_nbest(path: str, encoding: str) -> NBest:
    """From tab-separated lines (id, rank, score, words), or an ESPnet decoding directory."""
    ranked: dict[str, dict[int, Hypothesis]] = {}
    rows = _espnet_rows(Path(path), encoding) if Path(path).is_dir() else _tsv_rows(path, encoding)
    for where, utterance, rank, score, text in rows:
        if rank in ranked.setdefault(utterance, {}):
            raise UserError(f"{where}: {utterance} has rank {rank} twice; remove one")
        ranked[utterance][rank] = Hypothesis(_number(score, where), " ".join(clean(text)))
    if not ranked:
        raise UserError(f"{display_name(path)} holds no hypothesis; give a TSV file or an ESPnet decoding directory")
    return {utterance: [found[rank] for rank in sorted(found)] for utterance, found in ranked.items()}


def _tsv_rows(path: str, encoding: str) -> Iterator[tuple[str, str, int, str, str]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        where = f"{display_name(path)}, line {number}"
        fields = [field.strip() for field in _cells(line.replace("\ufeff", ""))]
        if not any(fields) or [field.lower() for field in fields[1:3]] == ["rank", "score"]:
            continue
        if len(fields) < 3 or len(fields[0].split()) != 1 or '"' in fields[0]:
            raise UserError(f"{where}: {line.strip()[:40]!r} is not id, rank, score and words between tabs; mend it")
        if not fields[1].isdecimal():
            raise UserError(f"{where}: the rank {fields[1]!r} is not a whole number; write one such as 1")
        yield where, fields[0], int(fields[1]), fields[2], " ".join(fields[3:])


def _cells(line: str) -> list[str]:
    """R quotes all text and escapes inner quotes, and pandas doubles them. Other quotes belong to the hypothesis."""
    if line.startswith('"') or '""' in line:
        with suppress(csv.Error):
            return next(csv.reader([line], delimiter="\t", escapechar="\\" if '\\"' in line else None, strict=True))
    return line.split("\t")


def _espnet_rows(root: Path, encoding: str) -> Iterator[tuple[str, str, int, str, str]]:
    for folder in sorted(root.rglob("*best_recog")):
        if match := re.fullmatch(r"(\d+)best_recog", folder.name):
            texts, scores = (read_table(str(folder / name), encoding) for name in ("text", "score"))
            check_ids(texts, str(folder / "text"), scores, str(folder / "score"))
            for utterance, text in texts.items():
                yield f"{folder / 'score'}, {utterance}", utterance, int(match[1]), scores[utterance], text


def _number(text: str, where: str) -> float:
    tensor = re.fullmatch(r"tensor\(([^,)]+).*\)", text)  # ESPnet prints `tensor(-5.5865, device='cuda:0')`
    try:
        if (value := float(tensor[1] if tensor else text)) < math.inf:
            return value
    except ValueError:
        pass
    raise UserError(f"{where}: the score {text!r} is not a number; write a natural log such as -5.58")


def read_table(path: str, encoding: str) -> dict[str, str]:
    """A Kaldi `text` file: the words by utterance id."""
    table: dict[str, str] = {}
    for number, line in enumerate(read_lines(path, encoding), 1):
        utterance, text = split_id(line)
        if utterance in table:
            raise UserError(f"{path}, line {number}: the id {utterance} comes twice; start each line with its own id")
        if utterance:
            table[utterance] = " ".join(clean(text))
    return table


def check_ids(first: Collection[str], first_name: str, second: Collection[str], second_name: str) -> None:
    problems = []
    for ids, name, others, other_name in [
        (first, first_name, second, second_name),
        (second, second_name, first, first_name),
    ]:
        if missing := [utterance for utterance in ids if utterance not in others]:
            listed = ", ".join(missing[:5]) + ", ..." * (len(missing) > 5)
            problems.append(f"{len(missing)} utterance(s) of {name} are missing from {other_name} ({listed})")
    if problems:
        raise UserError(f"{', and '.join(problems)}; give both the same utterances")
