"""A recogniser's units: what each column of its emissions spells, and which is the blank.

All symbols that spell nothing, such as `<s>` and `<unk>`, act as the blank does, so they are counted as one with it. A
byte that is only a part of a character is spelled as a lone surrogate, until `as_text` joins them.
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
from hvdlm.text.tokenizer import BYTE_PIECE, UNKNOWN_NAMES, from_byte_level
from hvdlm.text.vocabularies import is_symbol

#: Its place among the units.
BLANK = 0
#: The names of the columns, a table from those names to the columns, or a file with either.
Tokens = Sequence[str] | Mapping[str, int] | str | os.PathLike[str]
#: [frames, columns], as the user gave it.
Table = NDArray[np.floating]

_SPACES = ("|", "<space>", "<SPACE>", "<spc>")
#: Some toolkits write the blank so. These count only in the first or the last column, where no other name does.
_PLAIN_BLANKS = ("-", "_", "ϵ", "ε")
#: From so many frames on, the column that wins most of them hints at the blank, or says where it is.
_HINTING_FRAMES, _TELLING_FRAMES = 20, 100
_BLANKS_SHARE = 0.3
#: So many frames are looked at or converted at a time.
_BLOCK = 2000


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


def as_text(letters: str) -> str:
    return " ".join(letters.encode(errors="surrogateescape").decode(errors="ignore").split())


def _spellings(names: Sequence[str]) -> list[str]:
    """With a space wherever the toolkit marks the edge of a word."""
    ordinary = [name for name in names if not is_symbol(name)]
    continues, follows, is_byte_level = (
        sum(mark in name for name in ordinary) > len(ordinary) / 20 for mark in ("@@", "##", "Ġ")
    )

    def spelled(name: str) -> str:
        if name in _SPACES:
            return " "
        if byte := BYTE_PIECE.fullmatch(name):
            return bytes.fromhex(byte[1]).decode(errors="surrogateescape")
        if not name or is_symbol(name):
            return ""
        if continues:
            return name.removesuffix("@@") if name.endswith("@@") else f"{name} "
        if follows:
            return name.removeprefix("##") if name.startswith("##") else f" {name}"
        if is_byte_level:
            return from_byte_level(name).decode(errors="surrogateescape")
        return name.replace("▁", " ").replace("</w>", " ")

    return list(map(spelled, names))


class Alphabet:
    def __init__(self, names: Sequence[str], sample: Sequence[tuple[str, ArrayLike]], blank: int | None = None) -> None:
        """`sample` is some named emissions, which show their width and their blank."""
        self._names = list(names)
        self._width = self._fitting_width(sample[0][0], _as_table(*sample[0]))
        wins = np.bincount(np.concatenate([self.table(*each)[:_BLOCK].argmax(1) for each in sample]), None, self._width)
        #: Whether the sample was long enough to show anything.
        self.is_sure = bool(wins.sum() >= _TELLING_FRAMES)
        spellings = self._with_blank(self._columns(sample[0][0], wins, blank), wins, blank)
        if not any(" " in text for text in spellings):
            spellings = [text.replace("_", " ") for text in spellings]
        self._silent = [column for column, text in enumerate(spellings) if not text]
        self._spoken = [column for column, text in enumerate(spellings) if text]
        #: What each unit spells. The blank is the first.
        self.texts = ["", *filter(None, spellings)]

    def _fitting_width(self, name: str, table: Table) -> int:
        """The emissions may have a blank that the names lack, and lack symbols that were appended to the names."""
        count = needed = len(self._names)
        while needed and is_symbol(self._names[needed - 1]):
            needed -= 1
        frames, width = table.shape
        if needed <= width <= count + 1:
            return int(width)
        raise _transposed(name, table) if needed <= frames <= count + 1 else self._wrong_width(name, width)

    def _wrong_width(self, name: str, width: int) -> UserError:
        return UserError(
            f"{name} has {width} columns, but there are {len(self._names)} tokens; give the vocabulary of the "
            "recogniser that made it"
        )

    def _columns(self, name: str, wins: NDArray[np.intp], blank: int | None) -> list[str]:
        """A name for each. A blank that has none is the first column or the last."""
        names, width = self._names[: self._width], self._width
        if blank is not None and not -width <= blank < width:
            raise UserError(f"the blank cannot be column {blank}, since the emissions have {width}; count from 0")
        if width > len(names):
            is_first = wins.sum() >= _HINTING_FRAMES and wins[0] > wins[-1]
            if blank is None and is_first and _is_blank(names[0], _spellings(names)[0]):
                raise self._wrong_width(name, width)
            names.insert(blank % width if blank is not None else 0 if is_first else len(names), "")
        return names

    def _with_blank(self, names: list[str], wins: NDArray[np.intp], blank: int | None) -> list[str]:
        spellings = _spellings(names)
        if blank is not None:
            spellings[blank] = ""
            return spellings
        blanks = [column for column, pair in enumerate(zip(names, spellings, strict=True)) if _is_blank(*pair)]
        blanks = blanks or [column for column in (0, len(names) - 1) if names[column] in _PLAIN_BLANKS][:1]
        commonest = int(wins.argmax())
        stands_out = self.is_sure and wins[commonest] > _BLANKS_SHARE * wins.sum() and spellings[commonest] != " "
        if stands_out and wins[blanks].sum() < wins[commonest] / 10:
            raise UserError(
                f"the blank is unclear: column {commonest} wins {wins[commonest] / wins.sum():.0%} of the frames, "
                f"but the tokens call it {names[commonest]!r}; give the recogniser's own list of tokens, in the order "
                f"of its columns, or pass --blank {commonest} if they are right otherwise"
            )
        if not blanks:
            raise UserError(
                "the blank is unclear, since no token is named <blank> or the like; pass its --blank column"
            )
        return ["" if column in blanks else text for column, text in enumerate(spellings)]

    def table(self, name: str, emissions: ArrayLike) -> Table:
        """Checked, and without the rows of zeros that padded it in a batch."""
        table = _as_table(name, emissions)
        if table.shape[1] != self._width:
            if len(table) == self._width:
                raise _transposed(name, table)
            raise UserError(f"{name} has {table.shape[1]} columns, and others have {self._width}; decode it separately")
        highest = table.max(1)
        if len(bad := np.flatnonzero(~np.isfinite(highest))):
            raise UserError(f"{name} has NaN or infinity in frame {bad[0]}; compute it again, in float32")
        table = table[: np.flatnonzero((highest != 0) | (table.min(1) != 0)).max(initial=-1) + 1]
        if len(table) and table[:_BLOCK].min() >= 0 and _sums_to_one(np.exp(-table[:_BLOCK], dtype=np.float32)):
            raise UserError(f"{name} holds negated log probabilities; change their sign")
        return table

    def log_probs(self, table: Table) -> NDArray[np.float32]:
        """[frames, units], from logits, log probabilities or probabilities."""
        table = table.astype(np.float32)
        if table.min(initial=0) < 0 or not _sums_to_one(table):
            table = np.exp(table - table.max(1, keepdims=True))
        merged = np.column_stack([table[:, self._silent].sum(1), table[:, self._spoken]])
        with np.errstate(divide="ignore"):
            return np.log(merged / merged.sum(1, keepdims=True))

    def best_units(self, table: Table) -> NDArray[np.intp]:
        units = np.full(self._width, BLANK)
        units[self._spoken] = np.arange(1, len(self.texts))
        return units[table.argmax(1)]

    def greedy(self, table: Table) -> str:
        return as_text("".join(self.texts[unit] for unit, _ in groupby(self.best_units(table).tolist())))


def _is_blank(name: str, spelling: str) -> bool:
    return not spelling and name not in UNKNOWN_NAMES


def _sums_to_one(table: Table) -> bool:
    return np.allclose(table.sum(1), 1, atol=0.02)


def _as_table(name: str, emissions: ArrayLike) -> Table:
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


def _transposed(name: str, table: Table) -> UserError:
    return UserError(f"{name} has the shape {list(table.shape)}, which looks transposed; give [frames, tokens]")
