"""Reading n-best lists: tab-separated lines, ESPnet's directories, and dicts in JSON or Python, which never run."""

import ast
import csv
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hvdlm.common import files
from hvdlm.common.errors import UserError
from hvdlm.common.outputs import Kind
from hvdlm.speech.pieces import joiner
from hvdlm.text.formats import peek, split_id
from hvdlm.text.reading import clean, display_name, read_lines

_SCORE = re.compile(r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?|-inf|tensor\(.*\)")
_WHAT_WE_READ = (
    "hvdlm reads n-best lists as lines of id, rank, score and words between tabs, as RETURNN's search output, "
    "as a JSON object from ids to hypotheses with a score and a text, or as an ESPnet decoding directory"
)

#: Strings and comments, so that the brackets inside them are passed over, then brackets.
_TOKEN = re.compile(r"""'[^'\\\n]*(?:\\.[^'\\\n]*)*'|"[^"\\\n]*(?:\\.[^"\\\n]*)*"|#.*|([\[({])|([\])}])""")


class _Row(NamedTuple):
    where: str
    utterance: str
    rank: int
    score: str
    text: str


class Hypothesis(NamedTuple):
    score: float
    text: str


#: Each utterance's hypotheses, in the order of their ranks.
NBest = dict[str, list[Hypothesis]]


def read_nbest(path: str, encoding: str, scores: str | None = None) -> NBest:
    """`scores` is `log` or `cost`. If the user has not said which, scores that look like costs are refused."""
    sign = -1 if scores == "cost" else 1
    ranked: dict[str, dict[int, Hypothesis]] = {}
    for where, utterance, rank, score, text in _rows(path, encoding):
        if rank in ranked.setdefault(utterance, {}):
            raise UserError(f"{where}: {utterance} has rank {rank} twice; remove one")
        ranked[utterance][rank] = Hypothesis(_log_score(score, sign, where), text)
    if not ranked:
        raise UserError(f"{display_name(path)} holds no hypothesis; {_WHAT_WE_READ}")

    join = joiner([hypothesis.text for found in ranked.values() for hypothesis in found.values()])
    nbest = {}
    for utterance in list(ranked):
        in_order = sorted(ranked.pop(utterance).items())
        nbest[utterance] = [Hypothesis(score, join(text)) for _, (score, text) in in_order]
    if scores is None and _look_like_costs(nbest):
        raise UserError(
            f"the scores of {display_name(path)} rise with the rank, so they look like costs; pass --scores cost "
            "if the lowest is the best, or --scores log if the highest is"
        )
    if scores is None and _look_like_probabilities(nbest):
        raise UserError(
            f"the scores of each list in {display_name(path)} add up to 1 or less, so they look like probabilities; "
            "write their natural logs, or pass --scores log if they are logs already"
        )
    return nbest


def nbest_lines(nbest: NBest) -> Iterator[str]:
    for utterance, hypotheses in nbest.items():
        for rank, (score, text) in enumerate(hypotheses, 1):
            yield f"{utterance}\t{rank}\t{score:.4f}\t{text}\n"


def _are_lists(path: Path) -> bool:
    return bool(re.match(rb"\S+\t1\t-?\d+\.\d{4}\t", files.head_of(path)))


NBEST = Kind("a file of n-best lists that hvdlm wrote", _are_lists)


def _look_like_probabilities(nbest: NBest) -> bool:
    lists = ([hypothesis.score for hypothesis in hypotheses] for hypotheses in nbest.values())
    is_distribution = [min(scores) >= 0 and 0 < sum(scores) < 1.01 for scores in lists if len(scores) > 1]
    return len(is_distribution) >= 5 and all(is_distribution)


def _look_like_costs(nbest: NBest) -> bool:
    """Whether more lists rise than unsorted ranks would explain, or all rise and start with a positive score."""
    ends = [(first.score, rest[-1].score) for first, *rest in nbest.values() if rest and first.score != rest[-1].score]
    rising = sum(first < last for first, last in ends)
    falling = len(ends) - rising
    beyond_chance = rising - falling > 3 * math.sqrt(len(ends))
    return beyond_chance or (bool(ends) and all(0 <= first < last for first, last in ends))


def _rows(path: str, encoding: str) -> Iterator[_Row]:
    if Path(path).is_dir():
        return _espnet_rows(Path(path), encoding)
    head, lines = peek(read_lines(path, encoding))
    if "".join(head).lstrip().startswith("{"):
        return _dict_rows("".join(lines), display_name(path))
    _refuse_more_columns(head, display_name(path))
    return _tsv_rows(lines, display_name(path))


def _dict_rows(text: str, name: str) -> Iterator[_Row]:
    try:
        for utterance, hypotheses in dict_items(text):
            if len(clean(utterance)) != 1:
                raise ValueError(f"the id {utterance!r} is not one word")
            for rank, (score, words) in enumerate(_scores_and_texts(hypotheses)):
                words = words.decode() if isinstance(words, bytes) else words.strip()
                yield _Row(f"{name}, {utterance}", utterance, rank, str(score), words)
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
        raise UserError(
            f"{name} is not a complete dict from ids to hypotheses ({str(error)[:80]}), and is never executed; "
            + _WHAT_WE_READ
        ) from error


def _scores_and_texts(hypotheses: Any) -> list[Any]:
    """RETURNN has a list of pairs. mlm-scoring has dicts under `hyp_1`, `hyp_2` and so on, beside a `ref`."""
    if isinstance(hypotheses, dict):
        by_rank = {int(key.removeprefix("hyp_")): value for key, value in hypotheses.items() if key != "ref"}
        hypotheses = [by_rank[rank] for rank in sorted(by_rank)]
    if not hypotheses:
        raise ValueError("an id has no hypothesis")
    return [(entry["score"], entry["text"]) if isinstance(entry, dict) else entry for entry in hypotheses]


def _refuse_more_columns(head: list[str], name: str) -> None:
    """Refuse extra columns. A tab among the words counts as a space, unless every line has the same number."""
    counts = [len(_cells(line.rstrip())) for line in head if line.strip()]
    if len(counts) > 1 and min(counts) == max(counts) > 4:
        raise UserError(
            f"{name} has {counts[0]} columns, as in {head[0].strip()[:60]!r}; keep only id, rank, score and words. "
            "If there are several scores, add them up"
        )


def _tsv_rows(lines: Iterable[str], name: str) -> Iterator[_Row]:
    for number, line in enumerate(lines, 1):
        where = f"{name}, line {number}"
        fields = [field.strip() for field in _cells(line)]
        if not any(fields) or [field.lower() for field in fields[1:3]] == ["rank", "score"]:
            continue
        if len(fields) < 3 or len(fields[0].split()) != 1 or '"' in fields[0]:
            raise UserError(f"{where}: {line.strip()[:40]!r} is not a hypothesis; {_WHAT_WE_READ}")
        if not fields[1].isdecimal():
            raise UserError(f"{where}: the rank {fields[1][:40]!r} is not a whole number; {_WHAT_WE_READ}")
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
            paths = (str(folder / name) for name in ("text", "score"))
            texts, scores = (by_id(map(split_id, read_lines(path, encoding)), path) for path in paths)
            check_ids(texts, str(folder / "text"), scores, str(folder / "score"))
            for utterance, text in texts.items():
                yield _Row(f"{folder / 'score'}, {utterance}", utterance, int(match[1]), scores[utterance], text)


def _folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield each folder of the tree once, following symbolic links."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    yield folder
    for inner in sorted(folder.iterdir()):
        if inner.is_dir():
            yield from _folders(inner, seen)
        elif not inner.exists() and re.fullmatch(r"\d+best_recog|output\.\d+|logdir", inner.name):
            raise UserError(f"{inner} is a broken link; fix or remove it")


def _log_score(text: str, sign: int, where: str) -> float:
    tensor = re.fullmatch(r"tensor\(([^,)]+).*\)", text)  # ESPnet prints `tensor(-5.5865, device='cuda:0')`
    try:
        if (value := sign * float(tensor[1] if tensor else text)) < math.inf:
            return value
    except ValueError:
        pass
    raise UserError(f"{where}: the score {text!r} is not a number; write a natural log such as -5.58")


def by_id(records: Iterable[tuple[str, str]], path: str) -> dict[str, str]:
    table: dict[str, str] = {}
    for number, (utterance, text) in enumerate(records, 1):
        if utterance in table:
            raise UserError(f"{path}, line {number}: the id {utterance} appears twice; start each line with its own id")
        if utterance:
            table[utterance] = " ".join(clean(text))
    return table


def missing_from(name: str, utterances: list[str], their_file: str) -> str:
    listed = ", ".join(utterances[:5]) + ", ..." * (len(utterances) > 5)
    return f"{len(utterances)} utterance(s) of {their_file} are missing from {name} ({listed})"


def check_ids(first: Collection[str], first_name: str, second: Collection[str], second_name: str) -> None:
    problems = []
    for ids, name, others, other_name in [
        (first, first_name, second, second_name),
        (second, second_name, first, first_name),
    ]:
        if missing := [utterance for utterance in ids if utterance not in others]:
            problems.append(missing_from(other_name, missing, name))
    if problems:
        raise UserError(f"{', and '.join(problems)}; give both the same utterances")


def dict_items(text: str) -> Iterator[tuple[Any, Any]]:
    """Yield the items of a dict whose values are lists or dicts. Raises ValueError for any other text."""
    try:
        yield from json.loads(text, object_pairs_hook=_unique).items()
    except json.JSONDecodeError:
        yield from _python_items(text)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key} comes twice")
        found[key] = value
    return found


def _python_items(text: str) -> Iterator[tuple[Any, Any]]:
    """Parse one item at a time, since a syntax tree of the whole text would take 40 times its size."""
    depth, start = 0, text.index("{") + 1
    for token in _TOKEN.finditer(text):
        depth += bool(token[1]) - bool(token[2])
        if token[2] and depth == 1:
            yield from _parsed(text[start : token.end()]).items()
            start = token.end()
    if text[start:].strip().lstrip(",").strip() != "}":
        raise ValueError("it is cut short, or does not end with a list and a closing brace")


def _parsed(item: str) -> dict[Any, Any]:
    item = item.lstrip().removeprefix(",").replace("\n(-inf,", "\n(-1e999,")  # RETURNN prints scores with %f
    try:
        return ast.literal_eval("{" + item + "}")
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{' '.join(item[:200].split())[:40]!r} is not a literal") from error
