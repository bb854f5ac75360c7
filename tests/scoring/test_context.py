from itertools import pairwise
from pathlib import Path

import pytest

import hvdlm
from hvdlm.text.documents import DocumentRule
from tests.scoring.ngrams import write_arpa
from tests.support import SHARED, needs_shared, train

GOOD, BAD = "the value of the name", "the value of the of"


@pytest.fixture(scope="module")
def reader(data, tmp_path_factory):
    """A model that claims to have learnt running text."""
    path = tmp_path_factory.mktemp("reader") / "run"
    words = "model.dim=32", "train.epochs=3", "optim.lr=0.02", "optim.average=null"
    train(1, *data.words, *words, f"run_dir={path}", "model.pretrained=true")
    return path


def after(lm, context, sentence):
    """By single steps."""
    ids = [*lm.encode(sentence), lm.eos_id]
    inputs = [lm.bos_id, *(i for text in context for i in [*lm.encode(text), lm.eos_id]), *ids]
    states, scores = [lm.start()], []
    for token, target in pairwise(inputs):
        log_probs, states = lm.step(states, [token])
        scores.append(float(log_probs[0, target]))
    return sum(scores[-len(ids) :])


def test_a_context_is_the_sentences_before_in_the_same_document(cli, reader, data):
    lm, (a, b, c, d, e) = hvdlm.load(reader), data.lines[:5]
    Path("text").write_text(f"x-1 {a}\nx-2 {b}\ny-1 {c}\nx-3 {d}\nx-4 {e}\n")
    expected = [after(lm, *pair) for pair in [([], a), ([a], b), ([], c), ([a, b], d), ([b, d], e)]]
    result = cli("score", reader, "text", "--kaldi", "--context", 2, "--json")
    assert [row["log_prob"] for row in result.json] == pytest.approx(expected, abs=1e-3)
    assert cli("ppl", reader, "text", "--kaldi", "--context", 2, "--json").json["nll"] == pytest.approx(-sum(expected))
    cli("ppl", reader, "text", "--kaldi", "--context", 2, "--document", "(x)-").refused("y-1")


@pytest.mark.parametrize("margin", [-0.01, 0.01])
def test_in_rescoring_the_context_is_what_was_chosen(cli, reader, data, margin):
    lm, (first, second) = hvdlm.load(reader), data.lines[:2]
    tie = after(lm, [GOOD], first) - after(lm, [GOOD], second)
    assert all(abs(after(lm, c, first) - after(lm, c, second) - tie) > 0.02 for c in ([], [BAD]))
    rows = [f"a-10\t1\t0\t{first}", f"a-10\t2\t{tie + margin}\t{second}", f"a-9\t1\t0\t{BAD}", f"a-9\t2\t0\t{GOOD}"]
    Path("nbest.tsv").write_text("\n".join(rows))
    chosen = cli("rescore", reader, "nbest.tsv", "--context", 1, "--lm-weight", 1).ok().out
    assert chosen == f"a-10 {second if margin > 0 else first}\na-9 {GOOD}\n"


def test_only_a_model_that_has_learnt_running_text_gets_a_context(cli, run, reader):
    Path("text").write_text("the name\nthe value\n")
    for model in (run, write_arpa()):
        cli("ppl", model, "text", "--context", 1).refused(model, "single sentences")
    alone = hvdlm.load(run).score([GOOD, BAD])
    tie = alone[0] - alone[1]
    for margin, best in [(-0.001, GOOD), (0.001, BAD)]:
        Path("nbest.tsv").write_text(f"a-1\t1\t0\tthe\na-2\t1\t-50\t{GOOD}\na-2\t2\t{tie + margin - 50}\t{BAD}\n")
        result = cli("rescore", reader, "nbest.tsv", "--context", 1, "--lm-weight", 0, "--lm", f"{run}=1")
        assert result.ok().out == f"a-1 the\na-2 {best}\n"


@pytest.mark.parametrize(
    ("utterance", "document"),
    [
        ("116-288045-0003", "116-288045"),
        ("10214_101080_000003", "10214_101080"),
        ("sw02001-A_000098-001156", "sw02001-A"),
        ("AMI_ES2011a_H00_0003427_0003714", "AMI_ES2011a_H00"),
        ("talk-9.5-12.25", "talk"),
        ("utt7", "utt7"),
    ],
)
def test_the_default_document(utterance, document):
    assert DocumentRule().of(utterance) == document


def test_a_context_that_no_sentence_gets_is_refused(cli, reader):
    Path("text").write_text("the name\n\nthe value\n")
    cli("ppl", reader, "text", "--context", 1).refused("blank line")
    Path("text").write_text("a-1-7 the name\na-2-8 the value\n")
    assert not cli("score", reader, "text", "--kaldi", "--context", 1).refused("--document").out
    Path("nbest.tsv").write_text("a-1-7\t1\t0\tthe name\na-2-8\t1\t0\tthe value\n")
    cli("rescore", reader, "nbest.tsv", "--context", 1, "--lm-weight", 1).refused("--document")
    Path("text").write_text("a-1-7 the name\n")
    cli("ppl", reader, "text", "--kaldi", "--context", 1).ok()


@needs_shared
def test_ids_of_segments_and_of_cuts(cli):
    folder = SHARED / "cases/context-ids"
    cli("import_model", folder / "model", "m").ok()
    flags = "--kaldi", "--context", 2, "--json"
    assert cli("ppl", "m", folder / "text", *flags).json["nll"] == pytest.approx(683.573, abs=0.01)
    advised = cli("ppl", "m", folder / "text-cuts", *flags).refused("--document").err.split("'")[1]
    row = cli("ppl", "m", folder / "text-cuts", *flags, "--document", advised).json
    assert row["nll"] == pytest.approx(683.573, abs=0.01)
