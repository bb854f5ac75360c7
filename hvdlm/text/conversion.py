"""Our tokenizers as Hugging Face's, id for id."""

import random
import re
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import TrainerSpec

from hvdlm.errors import UserError, require
from hvdlm.text.huggingface import HuggingFace, deterministic_model
from hvdlm.text.normalizing import APOSTROPHES, QUOTE, Normalizer
from hvdlm.text.sentencepieces import NFC, SentencePieces
from hvdlm.text.tokenizer import Tokenizer
from hvdlm.text.vocabularies import Characters, Words

_END_OF_CYRILLIC = 0x530


def to_huggingface(tokenizer: Tokenizer) -> Any:
    """A `tokenizers.Tokenizer` that cleans white space as we do, and adds the start symbol."""
    hf = require("tokenizers", "hf")
    vocabulary = {piece: i for i, piece in enumerate(tokenizer.pieces)}
    cleaning = [
        hf.normalizers.Replace("\ufeff", ""),
        *_steps(hf, tokenizer.normalizer),
        hf.normalizers.Replace(hf.Regex(r"\s+"), " "),
        hf.normalizers.Strip(),
    ]
    if isinstance(tokenizer, HuggingFace):
        result = deterministic_model(tokenizer.data)
        result.normalizer = hf.normalizers.Sequence(cleaning + [result.normalizer] * bool(result.normalizer))
    elif isinstance(tokenizer, Words) and tokenizer.ids.unk is not None:
        result = hf.Tokenizer(hf.models.WordLevel(vocabulary, tokenizer.pieces[tokenizer.ids.unk]))
        result.normalizer = hf.normalizers.Sequence([*cleaning, hf.normalizers.NFC()])
        result.pre_tokenizer = hf.pre_tokenizers.WhitespaceSplit()
    elif isinstance(tokenizer, Characters) and tokenizer.ids.unk is not None:
        result = _from_characters(hf, tokenizer, vocabulary, cleaning)
    elif isinstance(tokenizer, SentencePieces) and tokenizer.proto.trainer_spec.model_type != TrainerSpec.WORD:
        result = _from_sentencepiece(hf, tokenizer, vocabulary, cleaning)
    else:
        raise UserError(
            f"transformers has no form for this {tokenizer.kind} tokenizer; use the model through hvdlm.load"
        )
    ids = tokenizer.ids
    specials = [tokenizer.pieces[i] for i in dict.fromkeys([ids.bos, ids.eos, ids.unk]) if i is not None]
    if not isinstance(tokenizer, HuggingFace):
        result.add_special_tokens([hf.AddedToken(piece, normalized=False, special=True) for piece in specials])
    result.post_processor = hf.processors.TemplateProcessing(
        single=[specials[0], "$A"], special_tokens=[(specials[0], ids.bos)]
    )
    return result


def _from_characters(hf: Any, tokenizer: Characters, vocabulary: dict[str, int], cleaning: list[Any]) -> Any:
    assert tokenizer.ids.unk is not None
    replace, space = hf.normalizers.Replace, tokenizer.space or ""
    closing = [replace(hf.Regex(r"(?<=.)\z"), " ")] if tokenizer.closes_words else []
    result = hf.Tokenizer(hf.models.WordLevel(vocabulary, tokenizer.pieces[tokenizer.ids.unk]))
    result.normalizer = hf.normalizers.Sequence([*cleaning, hf.normalizers.NFC(), *closing, replace(" ", space)])
    symbols = [re.escape(piece) for piece in vocabulary if len(piece) > 1]
    result.pre_tokenizer = hf.pre_tokenizers.Split(hf.Regex("|".join([*symbols, "."])), "isolated")
    result.decoder = hf.decoders.Sequence([hf.decoders.Replace(space or " ", " "), hf.decoders.Fuse()])
    return result


def _steps(hf: Any, normalizer: Normalizer) -> list[Any]:
    replace = hf.normalizers.Replace
    small_letters = [chr(code) for code in range(_END_OF_CYRILLIC) if chr(code).upper() != chr(code)]
    by_name = {
        "nfkc": [hf.normalizers.NFKC()],
        "lower": [replace(hf.Regex(r"(?<=\p{L})Σ(?!\p{L})"), "ς"), hf.normalizers.Lowercase()],
        "upper": [replace(letter, letter.upper()) for letter in small_letters],  # tokenizers has no such step
        "turkish": [],
        "no-punctuation": [
            replace(hf.Regex(f"[{APOSTROPHES}]"), "'"),
            replace(hf.Regex(r"(?!')\p{P}"), " "),
            replace(hf.Regex(QUOTE.pattern), " "),
        ],
    }
    return [rule for step in normalizer.steps for rule in by_name[step]]


def _from_sentencepiece(hf: Any, tokenizer: SentencePieces, vocabulary: dict[str, int], cleaning: list[Any]) -> Any:
    proto, unk = tokenizer.proto, tokenizer.ids.unk
    assert unk is not None
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    if trainer.model_type == TrainerSpec.UNIGRAM:
        # Both libraries price an unknown by the lowest score, so the special pieces must not lower it.
        pieces = [(piece, scores.get(piece, 0.0)) for piece in tokenizer.pieces]
        model = hf.models.Unigram(pieces, unk, trainer.byte_fallback)
    else:
        ranked = sorted(scores, key=lambda piece: -scores[piece])
        halves = [(piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece))]
        merges = [(left, right) for left, right in halves if left in scores and right in scores]
        options = {"unk_token": tokenizer.pieces[unk], "fuse_unk": True, "byte_fallback": trainer.byte_fallback}
        model = hf.models.BPE(vocabulary, merges, **options)
    rules = [hf.normalizers.NFC()] if normalizer.name == NFC else []
    if normalizer.precompiled_charsmap:
        rules += [hf.normalizers.Precompiled(normalizer.precompiled_charsmap), *cleaning]
    result = hf.Tokenizer(model)
    result.normalizer = hf.normalizers.Sequence(cleaning + rules)
    prefix = "always" if normalizer.add_dummy_prefix else "never"
    result.pre_tokenizer = hf.pre_tokenizers.Metaspace(prepend_scheme=prefix, split=False)
    decoders = [
        hf.decoders.Replace("▁", " "),
        hf.decoders.ByteFallback(),
        hf.decoders.Fuse(),
        hf.decoders.Strip(" ", 1),
    ]
    result.decoder = hf.decoders.Sequence(decoders)
    return result


def first_difference(tokenizer: Tokenizer, converted: Any) -> str | None:
    """Sample text, made of the vocabulary's own words, on which the two give other ids."""
    no_words = {tokenizer.ids.unk, *(i for i, token in converted.get_added_tokens_decoder().items() if token.special)}
    words = [tokenizer.decode([i]) for i in range(min(tokenizer.ids.size, 5000)) if i not in no_words]
    choose = random.Random(0).choices
    for text in (" ".join(choose(words, k=8)) for _ in range(300)):
        if converted.encode(text, add_special_tokens=False).ids != tokenizer.encode(text):
            return text
    return None
