import io
import json
import unicodedata
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe

from hvdlm.data.corpus import Corpus
from hvdlm.text.conversion import to_huggingface
from hvdlm.text.tokenizer import Ids
from tests.support import SHARED, TINY, needs_shared


def train_sentencepiece(data, **options):
    settings = {"input": data.train_text, "model_prefix": "sp", "vocab_size": 300, "minloglevel": 2, **options}
    sentencepiece.SentencePieceTrainer.train(**settings)
    return sentencepiece.SentencePieceProcessor(model_file="sp.model")


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe"},
        {"model_type": "unigram"},
        {"model_type": "bpe", "split_by_whitespace": False},
        {"model_type": "bpe", "add_dummy_prefix": False},
    ],
    ids=str,
)
def test_a_given_model_gives_its_own_ids(data, corpus_of, options):
    model, lines = train_sentencepiece(data, **options), [*data.lines, "½ ﬁ 中文 中 \u200b x", "\u200b"]
    corpus = Corpus(corpus_of(lines, "out", "--tokenizer", "sp.model"))
    assert corpus.tokens.tolist() == [i for line in lines for i in [*model.encode(line), model.eos_id()]]


@pytest.mark.parametrize(
    ("symbols", "ids"), [(["<blk>", "<sos/eos>"], Ids(1, 1, 2, 300)), (["<blk>", "<x>"], Ids(300, 300, 2, 301))]
)
def test_a_model_with_no_start_or_end_id(data, corpus_of, symbols, ids):
    train_sentencepiece(data, bos_id=-1, eos_id=-1, unk_id=2, user_defined_symbols=symbols)
    assert Corpus(corpus_of(["a"], "out", "--tokenizer", "sp.model")).tokenizer.ids == ids


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char", "word"])
def test_trained_tokenizers_keep_characters_and_write_back_out(cli, data, corpus_of, kind):
    line = "½ ﬁ Ａ café naïve"
    tokenizer = Corpus(corpus_of([*data.lines, line], "out", "--model-type", kind)).tokenizer
    assert tokenizer.decode(tokenizer.encode(line)) == line and tokenizer.ids.size <= 8000
    assert tokenizer.encode(unicodedata.normalize("NFD", line)) == tokenizer.encode(line)
    unk, the = tokenizer.ids.unk, tokenizer.encode("the")
    assert tokenizer.encode("<s> the <unk> <UNK> the </s>") == [*the, unk, unk, *the]
    if kind != "word":
        assert len(tokenizer.encode("猫" * 20)) > len(tokenizer.encode("猫")) and unk not in tokenizer.encode("猫")
    cli("export", "out.h5", "written", "--format", "tokenizer").ok()
    assert corpus_of([*data.lines, line], "again", "--tokenizer", "written").read_bytes() == Path("out.h5").read_bytes()


def test_a_frequency_list(corpus_of):
    corpus = Corpus(corpus_of(["b a b c", "b a d"], "out", "--model-type", "word", "--vocab-size", 5))
    assert corpus.tokenizer.pieces == ["<unk>", "<s>", "</s>", "b", "a"]
    assert corpus.tokens.tolist() == [3, 4, 3, 0, 2, 3, 4, 0, 2]


@pytest.mark.parametrize(
    ("content", "ids", "tokens"),
    [
        ("<sb> 0\nA 1\n<UNK> 57\nB 2\n", Ids(0, 0, 57, 58), [1, 2, 57, 57, 0]),
        ("\ufeff<sb>\t0\r\nA\t1\r\n\r\n<UNK> 57\r\nB 2", Ids(0, 0, 57, 58), [1, 2, 57, 57, 0]),
        ("{\n'<s>': 0,\n'</s>': 0,\n'<unk>': 1,\nu'A': 2,\n\"B\": 3,\n}", Ids(0, 0, 1, 4), [2, 3, 1, 1, 0]),
        ("<eps> 0\n<UNK> 1\nA 2\nB 3\n#0 4\n<s> 5\n</s> 6\n", Ids(5, 6, 1, 7), [2, 3, 1, 1, 6]),
        ("<blk> 0\n<sos/eos> 1\n<unk> 2\nA 3\nB 4\n#0 5\n#1 6\n", Ids(1, 1, 2, 5), [3, 4, 2, 2, 1]),
        ("<blank>\n<unk>\nA\nB\n<sos/eos>\n", Ids(4, 4, 1, 5), [2, 3, 1, 1, 4]),
        ("<unk>\nTHE\n\u3000\n\ufeff\n\u2028\n \nA \nB\n\n", Ids(8, 8, 0, 9), [6, 7, 0, 0, 8]),
        ("THE 90\n\u00a0 7\nB 7\nA 1\n", Ids(0, 2, 3, 8), [7, 6, 3, 3, 2]),
        ("<unk> 1\nTHE 5\nA 10\nB 20\n", Ids(21, 21, 1, 22), [10, 20, 1, 1, 21]),
        ("THE 2\nB 1\nA 0\n", Ids(3, 3, 4, 5), [0, 1, 4, 4, 3]),
        ("A\nB\n", Ids(2, 2, 3, 4), [0, 1, 3, 3, 2]),
    ],
)
def test_word_lists_keep_their_ids(corpus_of, content, ids, tokens):
    Path("vocab").write_bytes(content.encode())
    corpus = Corpus(corpus_of(["A B X Y"], "out", "--tokenizer", "vocab"))
    assert (corpus.tokenizer.ids, corpus.tokens.tolist()) == (ids, tokens)


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        ("{'A': open('ran', 'w').write('x')}", "never executed"),
        ("</s> 0\n<sb> 1\nA 2\n", "--eos"),
        ("A 0\nA 1\n", "line 2"),
        ("A 9\nB 1\nC 1\nD 4\n", "counts"),
        ("<unk> 900\nTHE 500\nA 70\n", "counts"),
        ("<unk>\nA\n\nB\n", "line 3"),
        ("this is a sentence\n", "line 1"),
        ("<unk>\n▁A\n▁B\nC\n", ".model"),
        ("A@@ 0\nB 1\n", "--bpe-codes"),
        ("", "no vocabulary"),
    ],
)
def test_ambiguous_vocabularies_are_refused(cli, data, content, hint):
    Path("vocab").write_text(content)
    cli("dump", data.dev_text, "out.h5", "--tokenizer", "vocab").refused(hint)
    assert list(Path().iterdir()) == [Path("vocab")]


def test_subword_nmt_agrees_with_the_original(cli, data, corpus_of):
    with open(data.train_text) as text, open("codes", "w") as codes:
        learn_bpe(text, codes, 200)
    original = BPE(io.StringIO(Path("codes").read_text()))
    lines = [*data.lines, "aaaa lllll"]
    pieces = [original.process_line(line).split() for line in lines]
    table = {
        "<s>": 0,
        "</s>": 0,
        "<unk>": 1,
        **{p: i for i, p in enumerate(sorted({p for line in pieces for p in line}), 2)},
    }
    Path("vocab").write_text(repr(table))
    corpus = Corpus(corpus_of(lines, "out", "--tokenizer", "vocab", "--bpe-codes", "codes"))
    assert corpus.tokens.tolist() == [table[piece] for line in pieces for piece in [*line, "</s>"]]
    assert (
        corpus.words == len(" ".join(lines).split())
        and corpus.tokenizer.decode(corpus.tokenizer.encode(lines[0])) == lines[0]
    )
    cli("dump", "out.txt", "swapped.h5", "--tokenizer", "codes", "--bpe-codes", "vocab").refused("--bpe-codes")
    alone = Corpus(corpus_of(lines, "alone", "--tokenizer", "codes")).tokenizer
    assert [alone.pieces[i] for i in alone.encode("the statement")] == original.process_line("the statement").split()
    cli("export", "out.h5", "written", "--format", "tokenizer").ok()
    assert Corpus(corpus_of(lines, "again", "--tokenizer", "written")).fingerprint == corpus.fingerprint


def test_a_tokenizer_json_is_neither_truncated_nor_padded(cli, data, corpus_of):
    model = tokenizers.ByteLevelBPETokenizer()
    model.train([str(data.train_text)], 400, show_progress=False, special_tokens=["<|end|>"])
    expected = [i for line in data.lines for i in [*model.encode(line).ids, 0]]
    model.enable_truncation(4)
    model.enable_padding(length=99)
    model.save("tokenizer.json")
    cli("dump", data.dev_text, "out.h5", "--tokenizer", "tokenizer.json").refused("--eos")
    assert (
        Corpus(corpus_of(data.lines, "out", "--tokenizer", "tokenizer.json", "--eos", "<|end|>")).tokens.tolist()
        == expected
    )


def test_unknowns_and_letter_case_bring_warnings(cli, data, corpus_of):
    corpus_of([line.upper() for line in data.lines], "upper", "--vocab-size", 600)
    assert "upper case" in cli("dump", data.dev_text, "a.h5", "--tokenizer", "upper.h5").ok().err
    train_sentencepiece(data)
    Path("other.txt").write_text("the 猫猫猫 value\n")
    result = cli("dump", "other.txt", "b.h5", "--tokenizer", "sp.model", "--json")
    assert result.json["unknown"] == 1 and "猫猫猫" in result.err
    assert "warning" not in cli("dump", data.dev_text, "c.h5", "--tokenizer", data.train).ok().err


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("language", ["de", "zh", "hi"])
def test_other_languages_with_default_options(cli, language):
    path = SHARED / f"multilingual/{language}.txt"
    row = cli("dump", path, "out.h5", "--json").json
    corpus = Corpus("out.h5")
    decoded = [
        corpus.tokenizer.decode(corpus.tokens[a:b]) for a, b in zip(corpus.offsets, corpus.offsets[1:], strict=False)
    ]
    assert decoded == [
        unicodedata.normalize("NFC", " ".join(line.split())) for line in path.read_text().split("\n") if line.strip()
    ]
    cli("train", *TINY, "data.train=out.h5", "run_dir=run", "train.stop_after_steps=30", "optim.warmup=0").ok()
    Path("head.txt").write_text("\n".join(decoded[:50]))
    assert row["unknown"] == 0 and cli("ppl", "run", "head.txt", "--json").json["ppl"] < row["vocab_size"]


@pytest.mark.parametrize(
    ("content", "tokens"),
    [
        ("<unk>\n<space>\na\né\n<noise>\n</s>\n", [2, 3, 1, 0, 1, 4, 1, 0, 5]),
        ("<unk>\n \na\né\n<noise>\n</s>\n", [2, 3, 1, 0, 1, 4, 1, 0, 5]),
        ("  1\n<unk> 0\na 2\né 3\n<noise> 4\n</s> 5\n", [2, 3, 1, 0, 1, 4, 1, 0, 5]),
        ('{"<unk>": 0, "|": 1, "a": 2, "é": 3, "<noise>": 4, "</s>": 5}', [2, 3, 1, 0, 1, 4, 1, 0, 5]),
        ("<unk>\nb\na\né\n<noise>\n</s>\n", [2, 3, 0, 4, 0, 5]),
        ("| 9\na 5\né 5\n<noise> 1\n", [5, 6, 4, 3, 4, 7, 4, 3, 4, 2]),
    ],
)
def test_character_lists(cli, corpus_of, content, tokens):
    Path("vocab").write_text(content)
    lines = ["ae\u0301 <unk> <noise> z"]
    corpus = Corpus(corpus_of(lines, "out", "--tokenizer", "vocab"))
    assert corpus.tokens.tolist() == tokens
    text, space = "aé a <noise>", corpus.tokenizer.space
    assert corpus.tokenizer.encode(f"a é {space or ''} a {space or ''} <noise>") == corpus.tokenizer.encode(text) or (
        space == " "
    )
    assert to_huggingface(corpus.tokenizer).encode(text, add_special_tokens=False).ids == corpus.tokenizer.encode(text)
    cli("export", "out.h5", "written", "--format", "tokenizer").ok()
    assert Corpus(corpus_of(lines, "again", "--tokenizer", "written")).fingerprint == corpus.fingerprint


def test_a_tokenizer_json_drops_no_merges_at_random_and_takes_its_configs_symbols(data, corpus_of):
    model = tokenizers.ByteLevelBPETokenizer()
    model.train([str(data.train_text)], 400, show_progress=False, special_tokens=["<|start|>", "<|end|>"])
    expected = [i for line in data.lines for i in [*model.encode(line).ids, 1]]
    model.model.dropout = 0.5
    Path("model").mkdir()
    model.save("model/tokenizer.json")
    config = {"bos_token": "<|start|>", "eos_token": {"content": "<|end|>"}, "unk_token": "<|end|>"}
    Path("model/tokenizer_config.json").write_text(json.dumps(config))
    corpus = Corpus(corpus_of(data.lines, "out", "--tokenizer", "model"))
    assert corpus.tokens.tolist() == expected and corpus.tokenizer.ids == Ids(0, 1, None, 400)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("the <unk> sees", "literal <unk>"),
        ("the fox sees a dog", "lacks words such as 'dog'"),
    ],
)
def test_the_cause_of_unknowns_is_named(cli, line, cause):
    Path("vocab").write_text("the\nfox\nsees\na\n")
    Path("text").write_text(line)
    (warning,) = cli("dump", "text", "out.h5", "--tokenizer", "vocab").ok().err.split("warning")[1:]
    assert cause in " ".join(warning.split())


@pytest.mark.parametrize("line", ["THE FOX SEES", "the fox, sees!", "The Fox, Sees!"])
def test_text_is_dumped_in_the_form_of_the_vocabulary(cli, line):
    Path("vocab").write_text("the\nfox\nsees\na\n")
    Path("text").write_text(line)
    assert "lower case without punctuation" in cli("dump", "text", "out.h5", "--tokenizer", "vocab").ok().err
    assert Corpus("out.h5").tokens[:-1].tolist() == [0, 1, 2]


def test_a_corpus_of_unknowns_is_refused(cli):
    Path("vocab").write_text("the\nfox\nsees\na\n")
    Path("text").write_text("der fuchs sieht\n" * 10)
    cli("dump", "text", "out.h5", "--tokenizer", "vocab").refused("'fuchs'", "phones or pieces")
    assert not Path("out.h5").exists()
