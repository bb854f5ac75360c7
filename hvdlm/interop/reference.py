"""Checking imports and exports against transformers itself, from text to score."""

import logging
import random
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hvdlm.errors import UserError, require
from hvdlm.model.transformer import Transformer
from hvdlm.scoring.packed import token_log_probs
from hvdlm.text.huggingface import HuggingFace
from hvdlm.text.reading import clean
from hvdlm.text.tokenizer import UNKNOWN_WORDS, Tokenizer

log = logging.getLogger(__name__)

#: What tokenizers and forms tend to treat differently: case, punctuation, digits, Unicode forms and tags.
SENTENCES = [
    "The ferry leaves before the market opens.",
    "Über den Fluss führt keine Brücke",
    "我们明天 9 点见",
    "“DON'T,” she said, (twice); it\u2019s well-known: $12,345.67 in 1999 or 20x!",
    "İSTANBUL Işık ılık ΟΔΟΣ Straße Việt Москва ﬁne cafe\u0301",
    "a [noise] and [LAUGHTER] or <sil> [two words]",
]
_TOLERANCE = 0.01  # nats per sentence
_LONGEST = 128  # tokens of a sentence that are scored


def load(class_name: str, folder: Path, name: str, **options: Any) -> Any:
    """`from_pretrained` of one of transformers' classes. `name` is what messages call the folder."""
    transformers = require("transformers", "hf")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return getattr(transformers, class_name).from_pretrained(folder, trust_remote_code=False, **options)
    except MemoryError:
        raise
    except Exception as error:  # a bad file can raise anything there
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"{class_name} of transformers {transformers.__version__} cannot load {name} ({cause}); "
            "fix or fetch that file again, or run `pip install --upgrade transformers`"
        ) from error


def load_model(folder: Path, name: str, **options: Any) -> Any:
    is_recent = int(require("transformers", "hf").__version__.split(".")[0]) >= 5
    options["dtype" if is_recent else "torch_dtype"] = torch.float32
    return load("AutoModelForCausalLM", folder, name, use_safetensors=True, **options)


def samples(tokenizer: Tokenizer, theirs: Any) -> list[str]:
    """`SENTENCES`, and text that is made of the vocabulary's own words."""
    ids = tokenizer.ids
    no_words = {ids.unk, *theirs.added_tokens_decoder}
    words = [tokenizer.decode([i]) for i in range(0, ids.size, 1 + ids.size // 5000) if i not in no_words]
    choose = random.Random(0).choices
    texts = [*SENTENCES, *(" ".join(clean(" ".join(choose(words or [""], k=8)))) for _ in range(300))]
    # A tokenizer.json has its own reading of the spaces around an unknown word, which an export keeps.
    if not isinstance(tokenizer, HuggingFace) and ids.unk is not None and tokenizer.pieces[ids.unk] in UNKNOWN_WORDS:
        texts.append("a <unk> and <UNK> word")
    return texts


def their_ids(theirs: Any, text: str) -> list[int]:
    """The ids that transformers gives `text`, without start or end symbols."""
    return theirs(text, add_special_tokens=False).input_ids


@torch.inference_mode()
def require_same_scores(
    model: Transformer, tokenizer: Tokenizer, their_model: Any, their_sentences: Sequence[list[int]], name: str
) -> None:
    """`their_sentences` are `SENTENCES` in transformers' ids, from the start symbol to the end symbol."""
    longest = min(_LONGEST, model.config.max_len)
    worst = 0.0
    for text, sentence in zip(SENTENCES, their_sentences, strict=True):
        tokens = np.array([*tokenizer.encode(text), tokenizer.ids.eos][:longest], np.int32)
        ours = token_log_probs(model, tokens, np.array([len(tokens)]), tokenizer.ids.bos).sum(dtype=np.float64)
        ids = torch.tensor(sentence[: longest + 1])
        log_probs = their_model(ids[None, :-1]).logits[0].log_softmax(-1)
        difference = abs(float(log_probs.gather(1, ids[1:, None]).double().sum()) - float(ours))
        if not difference <= _TOLERANCE:
            raise UserError(
                f"hvdlm and transformers score {text!r} {difference:.3g} nats apart with {name}, so nothing was "
                "written; keep this model in the program that it came from, and report it"
            )
        worst = max(worst, difference)
    log.info("The scores of %d sentences agree with transformers' to %.1g nats", len(SENTENCES), worst)
