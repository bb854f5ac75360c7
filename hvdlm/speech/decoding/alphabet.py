"""A recogniser's units: what each column of its emissions spells, and which is the blank.

All symbols that spell nothing, such as `<s>` and `<unk>`, act as the blank does, so they are counted as one with it.
"""

import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hvdlm.common.errors import UserError
from hvdlm.text.huggingface import read_config
from hvdlm.text.loading import read_pieces
from hvdlm.text.tokenizer import UNKNOWN_NAMES
from hvdlm.text.vocabularies import is_symbol

#: Its place among the units.
BLANK = 0
#: The names of the columns, a table from those names to the columns, or a file with either.
Tokens = Sequence[str] | Mapping[str, int] | str | os.PathLike[str]

_SPACES = ("|", "<space>", "<SPACE>")
#: Some toolkits write the blank so. These count only in the first or the last column, where no other name does.
_PLAIN_BLANKS = ("-", "_", "ϵ", "ε")
#: From so many frames on, the column that wins most of them says where the blank is.
_TELLING_FRAMES = 100
_BLANKS_SHARE = 0.3


def names_of(tokens: Tokens) -> list[str]:
    if isinstance(tokens, str | os.PathLike):
        path = Path(tokens).expanduser()
        path = path / "vocab.json" if path.is_dir() else path
        added = read_config(path.with_name("added_tokens.json")) if path.name == "vocab.json" else {}
        tokens = {**read_pieces(path), **added}
    if not isinstance(tokens, Mapping):
        return list(tokens)
    by_column = {column: name for name, column in tokens.items()}
    return [by_column.get(column, "<unused>") for column in range(max(by_column, default=-1) + 1)]


def _spellings(names: Sequence[str]) -> list[str]:
    """With a space wherever the toolkit marks the edge of a word."""
    ordinary = [name for name in names if not is_symbol(name)]
    continues = sum(name.endswith("@@") for name in ordinary) > len(ordinary) / 20
    follows = sum(name.startswith("##") for name in ordinary) > len(ordinary) / 20

    def spelled(name: str) -> str:
        if name in _SPACES:
            return " "
        if not name or is_symbol(name):
            return ""
        if continues:
            return name.removesuffix("@@") if name.endswith("@@") else f"{name} "
        if follows:
            return name.removeprefix("##") if name.startswith("##") else f" {name}"
        return name.replace("▁", " ").replace("Ġ", " ")

    return list(map(spelled, names))


class Alphabet:
    def __init__(self, names: Sequence[str], sample: Sequence[tuple[str, ArrayLike]], blank: int | None = None) -> None:
        """`sample` is some named emissions, which show their width and their blank."""
        self._names = list(names)
        tables = [(name, _as_table(name, emissions)) for name, emissions in sample]
        self._width = self._fitting_width(*tables[0])
        wins = sum(np.bincount(self._checked(*table).argmax(1), minlength=self._width) for table in tables)
        spellings = self._with_blank(np.asarray(wins), blank)
        self._silent = [column for column, text in enumerate(spellings) if not text]
        self._spoken = [column for column, text in enumerate(spellings) if text]
        #: What each unit spells. The blank is the first.
        self.texts = ["", *filter(None, spellings)]

    def _fitting_width(self, name: str, table: NDArray[np.floating]) -> int:
        """The emissions may have a blank that the names lack, and lack symbols that were appended to the names."""
        count = needed = len(self._names)
        while needed and is_symbol(self._names[needed - 1]):
            needed -= 1
        frames, width = table.shape
        if needed <= width <= count + 1:
            return int(width)
        if needed <= frames <= count + 1:
            raise _transposed(name, table)
        raise UserError(
            f"{name} has {width} columns, but there are {count} tokens; give the vocabulary of the recogniser "
            "that made it"
        )

    def _with_blank(self, wins: NDArray[np.int64], blank: int | None) -> list[str]:
        names, width = self._names[: self._width], self._width
        if blank is not None and not -width <= blank < width:
            raise UserError(f"the blank cannot be column {blank}, since the emissions have {width}; count from 0")
        commonest = int(wins.argmax())
        is_telling = wins.sum() >= _TELLING_FRAMES and wins[commonest] > _BLANKS_SHARE * wins.sum()
        if width > len(names):
            extra = blank % width if blank is not None else 0 if is_telling and commonest == 0 else len(names)
            names.insert(extra, "")
        spellings = _spellings(names)
        if blank is not None:
            spellings[blank] = ""
            return spellings

        def is_blank(column: int) -> bool:
            return not spellings[column] and names[column] not in UNKNOWN_NAMES

        for column in (0, width - 1):
            if names[column] in _PLAIN_BLANKS and not any(map(is_blank, range(width))):
                spellings[column] = ""
        blanks = list(filter(is_blank, range(width)))
        if is_telling and spellings[commonest] != " " and wins[blanks].sum() < wins[commonest] / 10:
            raise UserError(
                f"the blank is unclear: column {commonest} wins {wins[commonest] / wins.sum():.0%} of the frames, "
                f"but the tokens call it {names[commonest]!r}; give the recogniser's own list of tokens, in the order "
                f"of its columns, or pass --blank {commonest} if they are right otherwise"
            )
        if not blanks:
            raise UserError(
                "the blank is unclear, since no token has a name such as <blank> or <pad>; give its column with --blank"
            )
        return spellings

    def _checked(self, name: str, table: NDArray[np.floating]) -> NDArray[np.floating]:
        if table.shape[1] != self._width:
            if len(table) == self._width:
                raise _transposed(name, table)
            raise UserError(f"{name} has {table.shape[1]} columns, and others have {self._width}; decode it separately")
        if len(bad := np.flatnonzero(~np.isfinite(table.max(1)))):
            raise UserError(
                f"{name} has NaN or infinity in frame {bad[0]}; compute it again, in float32 if it was in half"
            )
        return table

    def log_probs(self, name: str, emissions: ArrayLike) -> NDArray[np.float32]:
        """[frames, units], from logits, log probabilities or probabilities."""
        table = self._checked(name, _as_table(name, emissions)).astype(np.float32)
        if table.min(initial=0) < 0 or not np.allclose(table.sum(1), 1, atol=0.02):
            table = np.exp(table - table.max(1, keepdims=True))
        merged = np.column_stack([table[:, self._silent].sum(1), table[:, self._spoken]])
        with np.errstate(divide="ignore"):
            return np.log(merged / merged.sum(1, keepdims=True))

    def greedy(self, log_probs: NDArray[np.float32]) -> str:
        return " ".join("".join(self.texts[unit] for unit, _ in groupby(log_probs.argmax(1).tolist())).split())


def _as_table(name: str, emissions: ArrayLike) -> NDArray[np.floating]:
    if hasattr(emissions, "detach"):  # a tensor, on any device and in any precision
        emissions = emissions.detach().float().cpu().numpy()
    table = np.asarray(emissions)
    if table.ndim == 3 and 1 in table.shape[:2]:  # a batch of one
        table = table.reshape(-1, table.shape[2])
    if table.ndim != 2 or table.dtype.kind != "f":
        raise UserError(
            f"{name} is {table.dtype} of shape {list(table.shape)}; give floats of [frames, tokens] for each utterance"
        )
    return table


def _transposed(name: str, table: NDArray[np.floating]) -> UserError:
    return UserError(f"{name} has the shape {list(table.shape)}, which looks transposed; give [frames, tokens]")
