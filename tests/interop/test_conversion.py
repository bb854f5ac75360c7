"""An exported tokenizer against ours, on text that the export's own check does not try."""

import io
import random

import pytest
import sentencepiece

from hvdlm.text.conversion import to_huggingface
from hvdlm.text.form import TAG, Form
from hvdlm.text.normalizing import Normalizer
from hvdlm.text.sentencepieces import SentencePieces
from hvdlm.text.tokenizer import Specials
from hvdlm.text.vocabularies import Characters
from hvdlm.text.vocabulary_files import parse_vocabulary

PARTS = [*"aIiİıΣσßÉệაﬁ7[]<>'\u2019-.,_«\t", " ", " ", " ", " [noise] ", " <Sil> ", " [A-b's] ", " <unk> ", " <UNK> "]
TEXTS = ["".join(random.Random(seed).choices(PARTS, k=seed % 12)) for seed in range(600)]


def assert_same_ids(tokenizer, texts):
    converted = to_huggingface(tokenizer)
    for text in texts:
        assert converted.encode(text, add_special_tokens=False).ids == tokenizer.encode(text), text


@pytest.mark.parametrize(
    ("steps", "form"),
    [
        ([], Form("lower", "'")),
        ([], Form("upper", "-.]")),
        ([], Form("lower", None, turkish=True)),
        ([], Form("upper", "\u2019", turkish=True)),
        ([], Form(None, "")),
        (["lower"], Form()),
        (["lower", "turkish", "no-punctuation"], Form()),
        (["nfkc", "upper", "turkish"], Form("upper", "")),
    ],
)
def test_forms_and_steps(data, steps, form):
    texts = [text for text in TEXTS if "".join(TAG.findall(text)).isascii()]  # other letters need to be pieces
    assert_same_ids(data.corpus.tokenizer.normalizing(Normalizer.of(steps)).in_form(form), texts)


@pytest.mark.parametrize("listing", ["<unk>\n<space>\na\n[noise]\n</s>\n", "| 9\na 5\n[noise] 1\n"])
def test_unknown_words_among_characters(listing):
    tokenizer = Characters.from_vocabulary(parse_vocabulary(listing.splitlines(True), "list"), Specials())
    assert_same_ids(tokenizer, ["a <unk> A [noise] <UNK> b", "<unk> a", "a <unk>"])


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_model_with_the_users_own_symbols(data, kind):
    model = io.BytesIO()
    options = {"model_type": kind, "vocab_size": 200, "user_defined_symbols": ["[noise]", "<sos/eos>"]}
    sentencepiece.SentencePieceTrainer.train(input=data.train_text, model_writer=model, minloglevel=2, **options)
    tokenizer = SentencePieces(model.getvalue(), Specials()).in_form(Form("lower"))
    assert_same_ids(tokenizer, ["The [noise] value", "[noise]", "a[noise]name™"])
