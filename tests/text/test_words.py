"""One definition of a word, for normalising and for a model's form."""

import json
import random
from pathlib import Path

import pytest
import regex

import hvdlm
from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import MANIFEST, manifest_checksum
from hvdlm.data.corpus import Corpus
from hvdlm.text.form import Form, case_and_punctuation
from hvdlm.text.normalizing import NO_PUNCTUATION, Normalizer, loosely
from hvdlm.text.tokenizer import Specials
from hvdlm.text.vocabularies import Words
from hvdlm.text.words import APOSTROPHES, outside_tags
from tests.support import TINY

SPOKEN = Normalizer.parse("lower,no-punctuation")
WHOLE = [
    ("Bread rose by 3.5% in March.", "bread rose by 3.5% in march"),
    ("It carries 1,200 people, at 6:30, on 1/2/2020.", "it carries 1,200 people at 6:30 on 1/2/2020"),
    ("It was -4 (or -.5), not 3-4 or B-52 --7.", "it was -4 or -.5 not 3 4 or b 52 7"),
    ("Wait...5 of 1'200 cost $.50, or ٣٫٥٪.", "wait 5 of 1'200 cost $.50 or ٣٫٥٪"),
    ("L'excel·lent col·lecció · EU:n", "l'excel·lent col·lecció eu n"),
    ('ג׳ירפה, ד״ר "ד"ר" וכו׳.', 'ג׳ירפה ד״ר ד"ר וכו׳'),
    ("_Very_ snake_case 'quoted' 90's", "very snake_case quoted 90's"),
    ("[laughter] a [vocalized-noise], <v-noise>. {breath}", "[laughter] a [vocalized-noise] <v-noise> {breath}"),
    ("你好[noise]世界，他说‘好’。", "你好[noise]世界 他说 好"),
    ("[T]he end[1] [2] [...] [of it].", "t he end 1 2 of it"),
    ("He [the baker] left, too", "he the baker left too"),
]


@pytest.mark.parametrize(("text", "expected"), WHOLE)
def test_marks_stay_inside_words_numbers_and_tags(text, expected):
    assert SPOKEN.words(text) == expected.split() == SPOKEN.words(expected)
    assert Form("lower", "").apply(text).split() == expected.split()


def test_a_tag_of_several_words_is_one_word_in_a_line_without_punctuation():
    assert SPOKEN.words("so [Background noise] yes") == ["so", "[background_noise]", "yes"]
    assert SPOKEN.words("so [background_noise] yes") == ["so", "[background_noise]", "yes"]


def test_spelled_punctuation_is_punctuation():
    assert SPOKEN.words("YES <COMMA> IT IS <PERIOD> <question_mark> <SIL>") == ["yes", "it", "is", "<sil>"]


def test_the_words_are_those_of_unicode():
    """But for the marks that we treat differently, which are not among these."""
    draw = random.Random(0)
    for _ in range(2000):
        text = "".join(draw.choices("aaéאא77,;·!«״ ", k=8))
        expected = [word for word in regex.split(r"(?wV1)\b", text) if any(map(str.isalnum, word))]
        assert SPOKEN.words(text) == expected, text


@pytest.mark.parametrize(
    "rewriting",
    [NO_PUNCTUATION, *(Form.of_text([text]).punctuation for text in ["it's", "it’s", "u.s. a-b", "it's, so"])],
)
def test_the_table_of_bytes_agrees_with_the_patterns(rewriting):
    draw = random.Random(0)
    for _ in range(20_000):
        text = "".join(draw.choices("aaaaaBéя7   .,:;'`\"_-%/<>[]{}!)\n’", k=draw.randint(1, 6)))
        assert rewriting.apply(text) == outside_tags(rewriting._by_patterns, text), text


@pytest.mark.parametrize("steps", ["nfkc,lower,no-punctuation", "upper,turkish"])
@pytest.mark.parametrize("form", [Form(), Form("lower", "'"), Form("upper", "", inner_marks="’")])
def test_many_lines_at_once_have_the_words_of_each_alone(steps, form):
    tokenizer = word_list([*(f"{i}" for i in range(40)), "B", "a"]).normalizing(Normalizer.parse(steps)).in_form(form)
    parts = [*"aaaBiΣé7    .,'’-%[]［\n\r\ufeff", "<s>", "</s>", "<comma>", "[a b]", "[B]"]
    draw = random.Random(0)
    for _ in range(500):
        lines = ["".join(draw.choices(parts, k=draw.randint(0, 6))) for _ in range(4)]
        assert list(tokenizer.words_of_all(lines)) == list(map(tokenizer.words, lines)), lines


@pytest.mark.parametrize("separator", "\x1c\x1d\x1e\x1f")
def test_an_ascii_separator_ends_a_word_in_many_lines_too(separator):
    form, line, known = Form("upper", ""), f"a{separator}.7 [b{separator}c]", frozenset({"n"})
    assert form.apply_all([line], known)[0].split() == form.apply(line, known).split() == ["A", ".7", "B", "C"]


@pytest.mark.parametrize("typed", APOSTROPHES)
def test_all_apostrophes_are_one(typed):
    assert SPOKEN.words(f"do{typed}koni") == ["do'koni"]
    for learnt in APOSTROPHES:
        for corpus in (f"it{learnt}s so", f"Yes, it{learnt}s so."):
            assert Form.of_text([corpus]).apply(f"we can{typed}t") == f"we can{learnt}t"


def test_dev_text_gets_the_apostrophe_of_the_training_text(corpus_of):
    corpus_of(["we can’t carry the baker’s bread", "the boat won’t wait", "open the market"], "train")
    dev = Corpus(corpus_of(["we can't open the market", "the baker's boat won't wait"], "dev", "--tokenizer=train.h5"))
    assert dev.words == 10 and dev.sample[1] == "the baker’s boat won’t wait"


def test_a_model_of_format_4_keeps_an_apostrophe_that_is_a_letter(cli, corpus_of):
    corpus_of(["non doʻkoni tongda ochiladi"] * 20, "train", "--model-type", "word")
    cli("train", *TINY, "data.train=train.h5", "run_dir=run").ok()
    path = store.find("run").path / MANIFEST
    manifest = json.loads(path.read_text())
    del manifest["form"]["inner_marks"], manifest["checksum"]
    path.write_text(json.dumps({**manifest, "checksum": manifest_checksum(manifest)}))
    assert hvdlm.load("run").tokenizer.normalizing(SPOKEN).words("Doʻkoni") == ["doʻkoni"]


def test_a_model_without_full_stops_reads_an_abbreviation_as_letters():
    assert Form.of_text(["THE U S"]).apply("The U.S. won.").split() == ["THE", "U", "S", "WON"]
    assert Form.of_text(["THE U.K"]).apply("The U.S. won.").split() == ["THE", "U.S", "WON"]


def test_marks_in_numbers_do_not_make_a_text_punctuated():
    lines = ["it rose by 3.5% to 1,200", "it was -4 at 6:30"]
    assert Form.of_text(lines).apply("It rose, by 3.5% - so.").split() == ["it", "rose", "by", "3.5%", "so"]
    assert case_and_punctuation([*lines, "la col·lecció [noise]"]) == "one case, no punctuation"
    assert case_and_punctuation([*lines, "so it was."]) == "one case, punctuation"


def test_excluded_text_matches_however_its_marks_were_removed():
    assert loosely("The U.S. rose 3.5% <COMMA> didn’t it?") == loosely("the u s rose 3 5 didn't it")


@pytest.mark.parametrize("odd", ["a b", "A, b", "<s> a b </s>", "\ufeffa", "a’b", "b -", ".5"])
def test_one_line_among_many_that_are_in_form_is_converted(odd):
    tokenizer = word_list(["a", "b", "a'b", ".5"]).in_form(Form("lower", "'"))
    lines = ["a a'b b"] * 1000 + [odd, "b"]
    assert [ids[:-1].tolist() for ids in tokenizer.encode_all(lines).sentences()] == list(map(tokenizer.encode, lines))


def word_list(words):
    return Words.from_table({word: i for i, word in enumerate(["<unk>", "</s>", *words])}, Specials())


def test_many_spelled_lines_are_read_like_one(corpus_of):
    Path("letters").write_text("<unk>\n</s>\n|\na\nb\n")
    corpus = Corpus(corpus_of(["a b | b a"] * 200, "spelled", "--tokenizer=letters"))
    assert corpus.words == 400


def test_a_listed_word_keeps_its_case_unless_the_list_was_made_for_other_text():
    common = [f"w{i}" for i in range(40)]
    assert word_list([*common, "n", "N"]).in_form(Form("lower", "")).words("W1 N, n") == ["w1", "N", "n"]
    both_cases = word_list([*common, *map(str.upper, common)])
    assert both_cases.in_form(Form("lower", "")).words("W1") == ["w1"]


def test_a_word_with_its_own_piece_keeps_its_case(corpus_of):
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefgh", k=6)) for _ in range(100)]
    train = Corpus(
        corpus_of([" ".join(draw.choices(words, k=10)) for _ in range(900)] + ["N N"] * 5, "train", "--model-type=bpe")
    )
    assert train.form.case == "lower"
    assert Corpus(corpus_of(["A Bad N"], "dev", "--tokenizer=train.h5")).sample[0] == "a bad N"


def test_an_arpa_models_only_capital_stays(cli):
    words = ["</s>", "<unk>", "N", *(f"word{'a' * i}" for i in range(70))]
    unigrams = "".join(f"-2\t{word}\t0\n" for word in ["<s>", *words])
    header = f"\\data\\\nngram 1={len(words) + 1}\nngram 2=1\n"
    Path("lm.arpa").write_text(f"{header}\n\\1-grams:\n{unigrams}\n\\2-grams:\n-0.5\tword N\n\n\\end\\\n")
    Path("text").write_text("Word N\n")
    row = cli("ppl", "lm.arpa", "text", "--json").json
    assert (row["unknown"], row["ppl"]) == (0, pytest.approx(10 ** (4.5 / 3)))
