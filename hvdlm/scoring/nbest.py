"""Reading n-best lists and references."""

import ast
import csv
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hvdlm.errors import UserError
from hvdlm.text.formats import peek, split_id, split_trn
from hvdlm.text.markup import markup
from hvdlm.text.reading import clean, display_name, read_lines

_SCORE = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?|-inf|tensor\(.*\)")


class _Row(NamedTuple):
    where: str
    utterance: str
    rank: int
    score: str
    text: str


@dataclass(frozen=True)
class Hypothesis:
    score: float
    text: str


#: Each utterance's hypotheses, in the order of their ranks.
NBest = dict[str, list[Hypothesis]]


def read_nbest(path: str, encoding: str) -> NBest:
    """From tab-separated lines (id, rank, score, words), RETURNN's search output, or an ESPnet decoding directory."""
    rows = list(_rows(path, encoding))
    if not rows:
        raise UserError(f"{display_name(path)} holds no hypothesis; give a TSV file or an ESPnet decoding directory")
    join = _joiner([row.text for row in rows])
    ranked: dict[str, dict[int, Hypothesis]] = {}
    for where, utterance, rank, score, text in rows:
        if rank in ranked.setdefault(utterance, {}):
            raise UserError(f"{where}: {utterance} has rank {rank} twice; remove one")
        ranked[utterance][rank] = Hypothesis(_number(score, where), " ".join(join(" ".join(clean(text))).split()))
    return {utterance: [found[rank] for rank in sorted(found)] for utterance, found in ranked.items()}


def _rows(path: str, encoding: str) -> Iterator[_Row]:
    if Path(path).is_dir():
        return _espnet_rows(Path(path), encoding)
    head, lines = peek(read_lines(path, encoding))
    parse = _returnn_rows if "".join(head).lstrip().startswith("{") else _tsv_rows
    return parse(lines, display_name(path))


def _joiner(texts: Sequence[str]) -> Callable[[str], str]:
    """What makes words of a recogniser's pieces."""
    for mark in ("▁", "<space>"):
        if any(mark in text for text in texts):
            return lambda text: text.replace(" ", "").replace(mark, " ")
    return lambda text: re.sub(r"@@( |$)| ##(?=\w)", "", text)


def _returnn_rows(lines: Iterable[str], name: str) -> Iterator[_Row]:
    problem = f"{name} is not a literal dict from ids to lists of (score, text), and is never executed"
    try:
        found = ast.literal_eval("".join(lines).strip())
        for utterance, hypotheses in found.items():
            for rank, (score, text) in enumerate(hypotheses):
                if len(clean(utterance)) != 1:
                    raise ValueError(f"the id {utterance!r} is not one word")
                words = text.decode() if isinstance(text, bytes) else text.strip()
                yield _Row(f"{name}, {utterance}", utterance, rank, str(score), words)
    except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError) as error:
        raise UserError(f"{problem} ({str(error)[:80]}); give RETURNN's whole n-best output") from error


def _tsv_rows(lines: Iterable[str], name: str) -> Iterator[_Row]:
    for number, line in enumerate(lines, 1):
        where = f"{name}, line {number}"
        fields = [field.strip() for field in _cells(line.replace("\ufeff", ""))]
        if not any(fields) or [field.lower() for field in fields[1:3]] == ["rank", "score"]:
            continue
        if len(fields) < 3 or len(fields[0].split()) != 1 or '"' in fields[0]:
            raise UserError(f"{where}: {line.strip()[:40]!r} is not id, rank, score and words between tabs; mend it")
        if not fields[1].isdecimal():
            raise UserError(f"{where}: the rank {fields[1]!r} is not a whole number; write one such as 1")
        words = [field for field in fields[3:] if field]
        if len(words) > 1 and (extra := next(filter(_SCORE.fullmatch, words), None)):
            raise UserError(f"{where}: {extra} looks like a second score; add the scores up, into the third column")
        yield _Row(where, fields[0], int(fields[1]), fields[2], " ".join(words))


def _cells(line: str) -> list[str]:
    """R quotes all text and escapes inner quotes, and pandas doubles them. Other quotes belong to the hypothesis."""
    if line.startswith('"') or '""' in line:
        with suppress(csv.Error):
            return next(csv.reader([line], delimiter="\t", escapechar="\\" if '\\"' in line else None, strict=True))
    return line.split("\t")


def _espnet_rows(root: Path, encoding: str) -> Iterator[_Row]:
    for folder in _folders(root, set()):
        if match := re.fullmatch(r"(\d+)best_recog", folder.name):
            texts, scores = (read_table(str(folder / name), encoding) for name in ("text", "score"))
            check_ids(texts, str(folder / "text"), scores, str(folder / "score"))
            for utterance, text in texts.items():
                yield _Row(f"{folder / 'score'}, {utterance}", utterance, int(match[1]), scores[utterance], text)


def _folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Through symbolic links too, and each once."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    yield folder
    for inner in sorted(folder.iterdir()):
        if inner.is_dir():
            yield from _folders(inner, seen)
        elif not inner.exists() and re.fullmatch(r"\d+best_recog|output\.\d+|logdir", inner.name):
            raise UserError(f"{inner} is a link to nothing; mend or remove it")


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
    return _table(map(split_id, read_lines(path, encoding)), path)


def read_references(path: str, encoding: str, utterances: Collection[str]) -> dict[str, str]:
    """A Kaldi `text` file, or sclite's trn if lines end with the `utterances` in brackets."""
    head, lines = peek(read_lines(path, encoding))
    last_ids = (line.strip().rpartition("(")[2].removesuffix(")") for line in head if line.rstrip().endswith(")"))
    is_trn = any(name in utterances for name in last_ids) or getattr(markup(head), "flag", None) == "--trn"
    return _table(split_trn(lines, path) if is_trn else map(split_id, lines), path)


def _table(records: Iterable[tuple[str, str]], path: str) -> dict[str, str]:
    table: dict[str, str] = {}
    for number, (utterance, text) in enumerate(records, 1):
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
