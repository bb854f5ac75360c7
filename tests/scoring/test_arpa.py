import gzip
import math
from pathlib import Path
from unittest.mock import Mock

import pytest

from hvdlm.cli import score
from hvdlm.scoring import arpa
from tests.scoring.ngrams import ARPA, write_arpa
from tests.support import SHARED, needs_shared

PLAIN = ARPA.format(a="the", b="name").removeprefix("made by a toolkit\n\n")


def test_an_arpa_model_is_scored_in_nats_with_our_counting(cli):
    path = write_arpa()
    Path("text").write_text("the name\nname the zebra\n")
    by_hand = [-0.1 - 0.2 - 1, (-0.5 - 0.75) - 0.5 + (-0.25 - 2) - 1]
    scores = [row["log_prob"] for row in cli("score", path, "text", "--json").json]
    assert scores == pytest.approx([math.log(10) * score for score in by_hand])
    row = cli("ppl", path, "text", "--json").json
    assert (row["tokens"], row["unknown"]) == (7, 1) and row["ppl"] == pytest.approx(10 ** (-sum(by_hand) / 7))
    assert row["word_ppl"] is None
    Path("cut.arpa").write_text(ARPA.format(a="the", b="name")[:-30])
    cli("ppl", "cut.arpa", "text").refused("cut.arpa")


def test_an_arpa_model_of_pieces_needs_their_tokenizer(cli, run):
    Path("lm.arpa").write_text(ARPA.format(a="▁the", b="▁name"))
    Path("text").write_text("the name\n")
    cli("score", "lm.arpa", "text").refused("--tokenizer")
    assert float(cli("score", "lm.arpa", "text", "--tokenizer", run).out) == pytest.approx(-1.3 * math.log(10))
    Path("nbest.tsv").write_text("u1\t1\t-1\tname the\nu1\t2\t-1.01\tthe name\n")
    assert cli("rescore", run, "nbest.tsv", "--lm-weight", 0, "--lm", "lm.arpa=1").ok().out == "u1 the name\n"
    Path("text").write_text("the value\n")
    row = cli("ppl", "lm.arpa", "text", "--tokenizer", run, "--json").json
    assert (row["unknown"], row["word_ppl"]) == (1, None)


def test_kenlm_prints_nothing(capfd):
    Path("lm.arpa").write_text(ARPA.format(a="the", b="name").replace("<unk>", "other"))
    Path("text").write_text("the name\n")
    assert score.main(["lm.arpa", "text"]) == 0
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("old", "new"),
    [("\t", "  "), ("ngram 1=5", "ngram  1=   5"), ("\n", " \n "), ("-99", "-inf"), ("\n\n", "\n"), ("\n", "\n\n")],
)
def test_other_layouts(cli, old, new):
    Path("lm.arpa").write_text(ARPA.format(a="the", b="name").replace(old, new))
    Path("text").write_text("The name.\n")
    assert float(cli("score", "lm.arpa", "text").ok().out) == pytest.approx(-1.3 * math.log(10))


@pytest.mark.parametrize("opener", [open, gzip.open])
def test_a_file_that_kenlm_takes_as_it_is_is_read_no_further_than_its_unigrams(cli, opener, monkeypatch):
    with opener("lm.arpa", "wt") as file:
        file.write(PLAIN)
    Path("text").write_text("the name\n")
    monkeypatch.setattr(arpa, "_entry", rewritten := Mock(wraps=arpa._entry))
    assert float(cli("score", "lm.arpa", "text").ok().out) == pytest.approx(-1.3 * math.log(10))
    assert [call.args[1] for call in rewritten.call_args_list] == [1] * 5 + [2]


@pytest.mark.parametrize("number", ["nan", "NaN", "inf", "-inf", "-1000", "-99.5", "-3.4e+38"])
def test_a_bigrams_odd_probability_never_reaches_a_score(cli, number):
    Path("lm.arpa").write_text(PLAIN.replace("-0.1\t", f"{number}\t"))
    Path("text").write_text("the name\n")
    result = cli("score", "lm.arpa", "text")
    if number.startswith("-"):
        assert float(result.ok().out) == pytest.approx(-100.2 * math.log(10))
    else:
        result.refused(number)


def test_a_probability_above_one_is_no_rounding(cli):
    Path("lm.arpa").write_text(ARPA.format(a="the", b="name").replace("-0.75", "0.75"))
    cli("score", "lm.arpa", "lm.arpa").refused("line 12", "0.75")


@pytest.mark.parametrize("back_off", ["word", "nan", "\0"])
def test_a_bad_back_off_weight_is_named_by_its_line(cli, back_off):
    Path("lm.arpa").write_text(ARPA.format(a="the", b="name").replace("-0.25", back_off))
    assert "--encoding" not in cli("score", "lm.arpa", "lm.arpa").refused("line 11").err


@needs_shared
@pytest.mark.parametrize(
    ("model", "tokens", "nll"),
    [
        *((f"arpa-layouts/{name}", 21, 33.414) for name in ("tabs", "spaces", "legend", "legend-mixed")),
        ("arpa-layouts/positive", 21, 33.127),
        ("arpa-closed-vocabulary/closed", 52, 63.668),
        ("arpa-closed-vocabulary/unk-99", 52, 63.668),
    ],
)
def test_models_as_toolkits_write_them(cli, model, tokens, nll):
    path = SHARED / f"cases/{model}.arpa"
    row = cli("ppl", path, path.with_name("text.txt"), "--json").json
    assert (row["tokens"], round(row["nll"], 3)) == (tokens, nll)
    assert (row["word_ppl"] is None) == ("closed" in model)


@needs_shared
def test_a_model_in_another_encoding(cli):
    folder = SHARED / "cases/arpa-layouts"
    cli("ppl", folder / "latin1.arpa", folder / "latin1.txt", "--encoding", "latin-1").refused("iconv")
