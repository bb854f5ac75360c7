import gzip
import io
import math
import sys
import tarfile
from itertools import pairwise
from pathlib import Path

import pytest

import hvdlm
from hvdlm.cli import rescore
from hvdlm.scoring.tuning import tune
from tests.support import SHARED, needs_shared

GOOD, BAD = "the value of the name", "the value of the of"
ARPA = """made by a toolkit

\\data\\
ngram 1=5
ngram 2=2

\\1-grams:
-2\t<unk>
-99\t<s>\t-0.5
-1\t</s>
-0.5\t{a}\t-0.25
-0.75\t{b}

\\2-grams:
-0.1\t<s> {a}
-0.2\t{a} {b}

\\end\\
"""


@pytest.fixture
def nbest():
    Path("nbest.tsv").write_text(f"u1\t1\t-1.0\t{BAD}\nu1\t2\t-1.01\t{GOOD}\nu2\t1\t-2\t\n")
    Path("ref").write_text(f"u1 {GOOD}\nu2\n")


def test_rescoring_and_tuning(cli, run, nbest):
    assert cli("rescore", run, "nbest.tsv", "--lm-weight", 0).out == f"u1 {BAD}\nu2\n"
    row = cli("rescore", run, "nbest.tsv", "--ref", "ref", "--tune", "--output", "best", "--json").json
    assert (row["wer_first_pass"], row["wer"], row["wer_oracle"]) == (20, 0, 0) and row["lm_weight"] > 0
    assert Path("best").read_text() == Path("ref").read_text()


def test_tuning_returns_weight_0_for_a_model_that_only_hurts(cli, run, nbest):
    Path("ref").write_text(f"u1 {BAD}\nu2\n")
    row = cli("rescore", run, "nbest.tsv", "--ref", "ref", "--tune", "--json").json
    assert (row["wer"], row["lm_weight"], row["word_bonus"]) == (0, 0, 0)


def test_rescoring_names_what_is_wrong(cli, run, nbest):
    Path("other").write_text("u1 x\nu3 y\n")
    cli("rescore", run, "nbest.tsv", "--ref", "other").refused("(u2)", "(u3)")
    cli("rescore", run, "nbest.tsv", "--tune").refused("--ref")
    cli("rescore", run, "nbest.tsv", "--encoding", "bogus").refused("--encoding bogus")
    cli("rescore", run, "nbest.tsv", "--output", "nbest.tsv").refused("input")
    Path("upper.tsv").write_text(f"u1\t1\t-1\t{GOOD.upper()}\nu2\t1\t0\t\n")
    warnings = cli("rescore", run, "upper.tsv", "--ref", "ref").ok().err
    assert "lower case" in warnings and "references" in warnings
    for text in ("u1\t1\t-1\ta\nu1 2 -1 b\n", "u1\t1\t-1\ta\nu1\t2\tnan\tb\n", "u1\t1\t-1\ta\nu1\t1\t-2\tb\n"):
        Path("bad.tsv").write_text(text)
        cli("rescore", run, "bad.tsv").refused("bad.tsv, line 2")
    Path("bad.tsv").write_text('"u1"\t1\t-1\t"a"b"\n')
    cli("rescore", run, "bad.tsv").refused("bad.tsv, line 1")


@pytest.mark.parametrize(
    "line",
    [
        'u1\t1\t-1\t"no" he said',
        'u1\t1\t-1\t"""no"" he said"\r',
        '"id"\t"rank"\t"score"\t"words"\n"u1"\t1\t-1\t"\\"no\\" he said"',
        '\ufeff"u1"\t"1"\t"-1"\t"""no""\the said"',
    ],
)
def test_a_list_as_r_pandas_or_a_spreadsheet_quotes_it(cli, run, line):
    Path("quoted.tsv").write_text(f"{line}\n", encoding="utf-8")
    assert cli("rescore", run, "quoted.tsv").ok().out == 'u1 "no" he said\n'


def test_results_are_utf_8_in_any_locale(run, monkeypatch):
    Path("nbest.tsv").write_text("u1\t1\t-1\tgrüß 你好\n", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert rescore.main([str(run), "nbest.tsv"]) == 0
    assert printed.getvalue().decode() == "u1 grüß 你好\n"


@needs_shared
def test_real_lists_in_both_forms(cli, arpa):
    with tarfile.open(SHARED / "nbest/dev-other.espnet.tar.gz") as archive:
        archive.extractall("espnet", filter="data")
    Path("linked").mkdir()
    Path("linked/decode").symlink_to("../espnet")
    Path("linked/loop").symlink_to(".")
    reference = "--ref", SHARED / "nbest/dev-other.ref.gz", "--json", "--lm-weight", 0
    tsv, espnet = (
        cli("rescore", arpa, path, *reference).json for path in (SHARED / "nbest/dev-other.nbest.tsv.gz", "linked")
    )
    assert tsv == espnet and (round(tsv["wer_first_pass"], 2), round(tsv["wer_oracle"], 2)) == (16.76, 13.02)
    kinds = [tsv[kind] for kind in ("substitutions", "deletions", "insertions")]
    assert (sum(kinds), tsv["reference_units"]) == (8541, 50_948)  # sclite's
    assert kinds == pytest.approx([6784, 679, 1078], abs=85)
    assert tsv["wer_low"] < tsv["wer"] < tsv["wer_high"] and tsv["p_value"] == 1


@pytest.fixture
def arpa():
    Path("lm.arpa.gz").write_bytes(gzip.compress(ARPA.format(a="the", b="name").replace("\n", "\r\n").encode()))
    return "lm.arpa.gz"


def test_an_arpa_model_is_scored_in_nats_with_our_counting(cli, arpa):
    Path("text").write_text("the name\nname the zebra\n")
    by_hand = [-0.1 - 0.2 - 1, (-0.5 - 0.75) - 0.5 + (-0.25 - 2) - 1]
    scores = [row["log_prob"] for row in cli("score", arpa, "text", "--json").json]
    assert scores == pytest.approx([math.log(10) * score for score in by_hand])
    row = cli("ppl", arpa, "text", "--json").json
    assert (row["tokens"], row["unknown"]) == (7, 1) and row["word_ppl"] == pytest.approx(10 ** (-sum(by_hand) / 7))
    Path("cut.arpa").write_text(ARPA.format(a="the", b="name")[:-30])
    cli("ppl", "cut.arpa", "text").refused("cut.arpa")


def test_an_arpa_model_of_pieces_needs_their_tokenizer(cli, run, nbest):
    Path("lm.arpa").write_text(ARPA.format(a="▁the", b="▁name"))
    Path("text").write_text("the name\n")
    cli("score", "lm.arpa", "text").refused("--tokenizer")
    assert float(cli("score", "lm.arpa", "text", "--tokenizer", run).out) == pytest.approx(-1.3 * math.log(10))
    assert GOOD in cli("rescore", run, "nbest.tsv", "--lm-weight", 0, "--lm", "lm.arpa").ok().out


def test_several_models_and_tuning_on_other_lists(cli, run, nbest, arpa):
    assert BAD in cli("rescore", run, "nbest.tsv", "--lm", f"{arpa}=-20").ok().out
    Path("dev.tsv").write_text(Path("nbest.tsv").read_text().replace("u", "u0").replace("valu0e", "value"))
    Path("dev").write_text(f"u01 {BAD}\nu02\n")
    words = run, "nbest.tsv", "--ref", "ref", "--lm-weight", 0.3, "--lm", arpa, "--json"
    row = cli("rescore", *words, "--tune-on", "dev.tsv", "dev").json
    assert row["weights"][0] == 0.3 and row["weights"][1] < 0 and row["wer"] == 20 and not row["tuned_on_same_lists"]
    row = cli("rescore", *words, "--tune", "--output", "best.trn").json
    assert row["wer"] == 0 and row["tuned_on_same_lists"] and Path("best.trn").read_text() == f"{GOOD} (u1)\n(u2)\n"


def test_tuning_finds_weights_that_only_help_together():
    assert tuple(tune(lambda weights: int(tuple(weights) != (0.4, -0.2, 0)), [None] * 3)) == (0.4, -0.2, 0)


def test_a_second_score_is_no_word(cli, arpa):
    Path("nbest.tsv").write_text("u1\t1\t-1\t-7.5\tthe name\n")
    cli("rescore", arpa, "nbest.tsv").refused("line 1", "-7.5")
    Path("nbest.py").write_text("{'u1': [(-1, open('ran', 'w').write('x'))]}")
    cli("rescore", arpa, "nbest.py").refused("never executed")
    Path("nbest.tsv").write_text("u1\t1\t-1\t▁the ▁na me ▁ 7\n")
    assert cli("rescore", arpa, "nbest.tsv").out == "u1 the name 7\n" and not Path("ran").exists()


def after(lm, context, sentence):
    """By single steps."""
    ids = [*lm.encode(sentence), lm.eos_id]
    inputs = [lm.bos_id, *(i for text in context for i in [*lm.encode(text), lm.eos_id]), *ids]
    states, scores = [lm.start()], []
    for token, target in pairwise(inputs):
        log_probs, states = lm.step(states, [token])
        scores.append(float(log_probs[0, target]))
    return sum(scores[-len(ids) :])


def test_a_context_is_the_sentences_before_in_the_same_document(cli, run, data):
    lm, (a, b, c, d, e) = hvdlm.load(run), data.lines[:5]
    Path("text").write_text(f"x-1 {a}\nx-2 {b}\ny-1 {c}\nx-3 {d}\nx-4 {e}\n")
    expected = [after(lm, *pair) for pair in [([], a), ([a], b), ([], c), ([a, b], d), ([b, d], e)]]
    result = cli("score", run, "text", "--kaldi", "--context", 2, "--json")
    assert [row["log_prob"] for row in result.json] == pytest.approx(expected, abs=1e-3)
    assert "single sentences" in result.err
    assert cli("ppl", run, "text", "--kaldi", "--context", 2, "--json").json["nll"] == pytest.approx(-sum(expected))
    cli("ppl", run, "text", "--kaldi", "--context", 2, "--document", "(x)-").refused("y-1")


@pytest.mark.parametrize("margin", [-0.01, 0.01])
def test_in_rescoring_the_context_is_what_was_chosen(cli, run, data, margin):
    lm, (first, second) = hvdlm.load(run), data.lines[:2]
    tie = after(lm, [GOOD], first) - after(lm, [GOOD], second)
    assert all(abs(after(lm, c, first) - after(lm, c, second) - tie) > 0.02 for c in ([], [BAD]))
    rows = [f"a-10\t1\t0\t{first}", f"a-10\t2\t{tie + margin}\t{second}", f"a-9\t1\t0\t{BAD}", f"a-9\t2\t0\t{GOOD}"]
    Path("nbest.tsv").write_text("\n".join(rows))
    chosen = cli("rescore", run, "nbest.tsv", "--context", 1, "--lm-weight", 1).ok().out
    assert chosen == f"a-10 {second if margin > 0 else first}\na-9 {GOOD}\n"


@needs_shared
@pytest.mark.parametrize(
    ("case", "nbest", "ref", "flags", "rates"),
    [
        ("trn-and-ids", "nbest.tsv", "ref.trn", "", (11.86, 3.39)),
        ("returnn-nbest", "search_results.py", "ref.txt", "", (11.86, 3.39)),
        ("no-spaces", "nbest.tsv", "ref.txt", "--unit char", (9.84, 3.28)),
        ("no-spaces", "nbest-spaced.tsv", "ref.txt", "--unit char", (9.84, 3.28)),
        ("no-spaces", "nbest.tsv", "ref-spaced.txt", "--unit char", (9.84, 3.28)),
        ("cased-nbest", "nbest.tsv", "ref.txt", "--normalize lower,no-punctuation", (11.86, 3.39)),
        ("cased-nbest", "nbest-upper.tsv", "ref.txt", "--normalize no-punctuation", (11.86, 3.39)),
    ],
)
def test_lists_as_they_come(cli, arpa, case, nbest, ref, flags, rates):
    words = arpa, SHARED / "cases" / case / nbest, "--ref", SHARED / "cases" / case / ref, "--json"
    assert not flags or f"add {flags}" in cli("rescore", *words).ok().err
    result = cli("rescore", *words, *flags.split())
    assert (round(result.json["wer_first_pass"], 2), round(result.json["wer_oracle"], 2)) == rates
    assert "add --" not in result.err
