"""From a decoder's ids to a model's."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from hvdlm.errors import UserError
from hvdlm.scoring.lm import LanguageModel
from hvdlm.text.tokenizer import END_NAMES, UNKNOWN_NAMES, Tokenizer

_NEVER_TEXT = re.compile(r"<(blank|blk|pad|eps|s)>|#\d+")
#: Of a symbol that is not text. Finite, since decoders multiply it by weights that may be 0.
IMPOSSIBLE = -1e4


def model_ids(tokenizer: Tokenizer, pieces: Sequence[str]) -> list[int | None]:
    """The model's id for each of the decoder's; None for the blank and its like."""
    known: dict[str, int | None] = dict.fromkeys(UNKNOWN_NAMES, tokenizer.ids.unk)
    known.update({piece: i for i, piece in enumerate(tokenizer.pieces)}, **dict.fromkeys(END_NAMES, tokenizer.ids.eos))
    if missing := [piece for piece in pieces if piece not in known and not _NEVER_TEXT.fullmatch(piece)]:
        raise UserError(
            f"the language model lacks {len(missing)} of the decoder's pieces, such as {missing[:5]}; "
            "train it on text dumped with the recogniser's --tokenizer"
        )
    return [known.get(piece) for piece in pieces]


class PieceMap:
    def __init__(self, lm: LanguageModel, pieces: Sequence[str]) -> None:
        self.ids = model_ids(lm._tokenizer, pieces)
        self._columns = torch.tensor([i or 0 for i in self.ids], device=lm.device)
        self._absent = torch.tensor([i is None for i in self.ids], device=lm.device)

    def reorder(self, log_probs: Tensor) -> Tensor:
        """[batch, the model's ids] to [batch, the decoder's]."""
        return log_probs[:, self._columns].masked_fill(self._absent, IMPOSSIBLE)

    def translate(self, prefix: Sequence[int]) -> tuple[int, ...]:
        return tuple(i for token in prefix if (i := self.ids[token]) is not None)
