"""Hugging Face's `tokenizer.json`."""

import copy
import json
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hvdlm.errors import UserError, require
from hvdlm.text.tokenizer import Ids, Specials, Tokenizer

#: The later ones win, as in transformers.
_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")


def configured_specials(folder: Path) -> Specials:
    """What the files beside a `tokenizer.json` say."""
    named = {}
    for path in (folder / name for name in _CONFIGS if (folder / name).is_file()):
        try:
            config = json.loads(path.read_bytes())
            for role in ("bos", "eos", "unk"):
                if token := config.get(f"{role}_token"):
                    named[role] = token if isinstance(token, str) else token["content"]
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{path} is not a valid tokenizer config ({error}); copy it again") from error
    return Specials(**named)


def deterministic_model(data: bytes) -> Any:
    """A `tokenizers.Tokenizer` that neither truncates, pads nor drops merges at random."""
    tokenizers = require("tokenizers", "hf")
    try:
        model = tokenizers.Tokenizer.from_str(data.decode())
    except MemoryError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise UserError(
            f"tokenizers {tokenizers.__version__} cannot read this tokenizer.json ({error}); "
            "copy it again, or run `pip install --upgrade tokenizers`"
        ) from error
    model.no_truncation()
    model.no_padding()
    if getattr(model.model, "dropout", None):
        model.model.dropout = None
    return model


class HuggingFace(Tokenizer):
    kind = "huggingface"
    by_word = False
    needs_own_end = True
    _before = ""

    def __init__(self, data: bytes, ids: Ids | Specials, configured: Specials | None = None) -> None:
        self._model = deterministic_model(data)
        self._is_lost: dict[str, bool] = {" ": False}
        table = self._model.get_vocab(with_added_tokens=True)
        model = json.loads(data)["model"]
        unk = model.get("unk_token") if model.get("unk_id") is None else self._model.id_to_token(model["unk_id"])
        own = Specials(**{role: piece for role, piece in vars(configured or Specials()).items() if piece in table})
        super().__init__(data, table, ids, replace(own, unk=unk) if unk in table else own)

    def _encode(self, text: str) -> list[int]:
        try:
            return self._model.encode(text and self._before + text, add_special_tokens=False).ids
        except Exception as error:  # such as an unknown word, where the file has no token for one
            raise UserError(f"the tokenizer cannot encode {text[:40]!r} ({error}); give it an unknown token") from error

    def _decode(self, ids: list[int]) -> str:
        return self._model.decode(ids, skip_special_tokens=False)

    @cached_property
    def ends_with_text(self) -> bool:
        return self.ids.eos not in self._model.get_added_tokens_decoder()

    def continuing(self) -> Tokenizer:
        """In running text a space follows the full stop. Byte-level tokenizers do not add it by themselves."""
        result = copy.copy(self)
        if self.ends_with_text and " " not in self._decode(2 * self._encode("a")).strip():
            result._before = " "
        return result

    def _special_pieces(self) -> list[str]:
        added = self._model.get_added_tokens_decoder()
        return [added[i].content for i in sorted(added) if added[i].special]

    def _lost(self, text: str) -> Counter[str]:
        """A BPE without an unknown token drops what it cannot spell, and says nothing."""
        characters = set(text)
        for character in characters - self._is_lost.keys():
            self._is_lost[character] = not self._spells(character)
        return Counter({character: text.count(character) for character in characters if self._is_lost[character]})

    def _spells(self, character: str) -> bool:
        try:
            pieces = self._model.encode(character, add_special_tokens=False).tokens
        except Exception:  # a word list, which fails loudly where it cannot spell
            return True
        return character in pieces or any(piece not in ("▁", "Ġ") for piece in pieces)
