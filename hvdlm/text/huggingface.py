"""Hugging Face's `tokenizer.json`."""

import json

from hvdlm.errors import require
from hvdlm.text.tokenizer import Ids, Specials, Tokenizer


class HuggingFace(Tokenizer):
    kind = "huggingface"
    by_word = False
    needs_own_end = True

    def __init__(self, data: bytes, ids: Ids | Specials) -> None:
        self._model = require("tokenizers", "hf").Tokenizer.from_str(data.decode())
        self._model.no_truncation()
        self._model.no_padding()
        table = self._model.get_vocab(with_added_tokens=True)
        model = json.loads(data)["model"]
        unk = model.get("unk_token") if model.get("unk_id") is None else self._model.id_to_token(model["unk_id"])
        super().__init__(data, table, ids, Specials(unk=unk if unk in table else None))

    def _encode(self, text: str) -> list[int]:
        return self._model.encode(text, add_special_tokens=False).ids

    def _decode(self, ids: list[int]) -> str:
        return self._model.decode(ids, skip_special_tokens=False)
