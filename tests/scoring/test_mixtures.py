"""`hvdlm-mix`, and its result as a MODEL.

Run this file to write the fixture of a new version of the format. Never rewrite an old one.
"""

import json
import os
import random
import shlex
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import hvdlm
from hvdlm.cli import mix
from hvdlm.counts.distributions import Places
from hvdlm.counts.recency import WINDOW, DocumentCounts
from hvdlm.scoring.context import latest_part
from hvdlm.scoring.mixing import folder, making
from tests.support import ROOT, TINY, shell

FIXTURES = sorted((ROOT / "tests/fixtures").glob("mixture-*"))
SENTENCES = ["the red fox sees a stone", "a café hides the river", ""]


def stepped(lm, text, context=()):
    state, total = lm.start(context), 0.0
    ids = lm.encode(text)
    for token, target in zip([lm.bos_id, *ids], [*ids, lm.eos_id], strict=True):
        log_probs, (state,) = lm.step([state], [token])
        assert log_probs.exp().sum().item() == pytest.approx(1, abs=1e-4)
        total += log_probs[0, target].item()
    return total


def test_the_documents_counts_against_a_plain_sum():
    text = np.array([9, 0, *random.Random(0).choices(range(5), k=WINDOW + 50)], np.int32)
    ends = np.array([2, 3, 4, 30, 31, 200, WINDOW + 40])
    counts = DocumentCounts(Places(text, np.full(len(ends), 2), ends), eos=0, vocab_size=5)
    expected = np.zeros((3, len(ends), 5))
    for place, end in enumerate(ends):
        for depth in range(2 if text[end - 1] == 0 else 3):
            for earlier in range(max(2, end - WINDOW), end):
                if (text[earlier - depth : earlier] == text[end - depth : end]).all():
                    expected[depth, place, text[earlier]] += 1 / (1 + (end - earlier) / 100)
    expected /= np.maximum(expected.sum(2, keepdims=True), 1e-9)
    assert counts.probabilities(text[ends]) == pytest.approx(expected[:, range(len(ends)), text[ends]])
    weights, out = counts.weights() * [[1], [2], [4]], np.zeros((len(ends), 5), np.float32)
    counts.add_to(out, weights)
    assert out == pytest.approx((weights[..., None] * expected).sum(0), abs=1e-5)


def test_a_network_gets_whole_sentences_that_fit_and_seldom_change():
    context = (5, 6, 7, 8, 0) * 100
    parts = [latest_part(context[:end], 64, 0) for end in range(0, 500, 5)]
    assert max(map(len, parts)) <= 56 and all(part[0] == 5 for part in parts[1:])
    assert sum(len(after) != len(before) + 5 for before, after in pairwise(parts)) < 13
    assert latest_part(context, 0, 0) == ()


def test_it_beats_its_parts_and_outlives_them(cli, data, run):
    shutil.copytree(run, "run")
    shutil.copy(data.train, "train.h5")
    result = cli("mix", "run", "train.h5", "--dev", data.dev, "--output", "mixed", "--json")
    assert "holds n-grams of its text" in result.err
    row = result.json
    assert [(part["name"], part["kind"]) for part in row["parts"]] == [("run", "network"), ("train.h5", "counts")]
    assert row["parts"][0]["word_ppl_alone"] == pytest.approx(
        cli("ppl", run, data.dev, "--json").json["word_ppl"], 1e-4
    )
    assert row["word_ppl"] < row["word_ppl_by_sentence"] < min(part["word_ppl_alone"] for part in row["parts"])

    shutil.rmtree("run")
    os.remove("train.h5")
    os.rename("mixed", "moved")
    read, alone = (cli("ppl", "moved", data.dev_text, "--json", *flag).json for flag in ([], ["--context", 0]))
    assert read["context"] and not alone["context"] and read["word_ppl"] < alone["word_ppl"]
    # The gates know this text, and the reported figures come from gates that did not.
    assert read["word_ppl"] < row["word_ppl"] and alone["word_ppl"] < row["word_ppl_by_sentence"]
    assert cli("info", "moved", "--json").json["kind"] == "mixture"
    assert len(cli("sample", "moved", "--count", 2, "--json").json) == 2


@pytest.fixture
def ensemble(cli, data, run, monkeypatch):
    """With a network that reads a context, and one that does not."""
    monkeypatch.setattr(making, "LEAST_GAIN", -100)
    cli("train", *data.words, "run_dir=long", "data.context=48", "model.max_len=48", "train.epochs=4").ok()
    parts = cli("mix", run, "long", "--dev", data.dev, "--output", "mixed", "--json").json["parts"]
    assert [part["kept"] for part in parts] == [True, True]
    return "mixed"


@pytest.mark.parametrize("name", ["mixture", pytest.param("ensemble", marks=pytest.mark.slow)])
def test_steps_scores_and_lists_agree_in_a_document(cli, data, request, name):
    model = request.getfixturevalue(name)
    lm, lines = hvdlm.load(model), data.lines[:12]
    Path("text").write_text("".join(f"{line}\n" for line in lines))
    scores = [row["log_prob"] for row in cli("score", model, "text", "--context", "all", "--json").json]
    assert [stepped(lm, line, lines[:n]) for n, line in enumerate(lines)] == pytest.approx(scores, abs=2e-3)
    assert [stepped(lm, line) for line in lines] == pytest.approx(lm.score(lines), abs=2e-3)
    assert stepped(lm, lines[3], lines[:4]) > stepped(lm, lines[3], lines[:3]) + 3

    context, contexts = lm.scorer.empty_context(100), []
    for sentence in lm.scorer.sentences(lm.tokenizer.encode_all(lines)):
        contexts.append(context.ids)
        context = context.then(sentence)
    assert lm.scorer.totals(lines, contexts) == pytest.approx(scores, abs=2e-3)


def test_rescoring_prefers_what_the_document_has_said(cli, mixture):
    name, other = "the zqxj vvk", "the name of the value"
    rows = [("a-1", 1, 0, name), ("a-2", 1, 0, name), ("a-3", 1, 0, other), ("a-3", 2, 0, name)]
    lm = hvdlm.load(mixture)
    gap = lm.score([other])[0] - lm.score([name])[0]
    rows[3] = ("a-3", 2, gap - 3, name)
    Path("nbest").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    for context, expected in [(0, other), ("all", name)]:
        chosen = cli("rescore", mixture, "nbest", "--lm-weight", 1, "--context", context, "--scores", "log").ok().out
        assert chosen.splitlines()[-1] == f"a-3 {expected}"


def test_a_useless_part_is_left_out(cli, data, run):
    Path("noise.txt").write_text("".join(f"{'xqz' * (n % 7 + 1)} {n}\n" for n in range(200)))
    result = cli("mix", run, "noise.txt", data.train, "--dev", data.dev_text, "--output", "mixed", "--json")
    assert [part["kept"] for part in result.json["parts"]] == [True, False, True]
    assert "noise.txt adds" in result.err and "left out" in result.err
    assert sorted(os.listdir("mixed")) == [
        "counts-2",
        "gates.safetensors",
        "mixture.json",
        "network-1",
        "tokenizer.bin",
    ]
    assert stepped(hvdlm.load("mixed"), data.lines[0]) < 0


def test_an_n_gram_model_is_made_without_torch_or_numba(data):
    script = "import sys; from hvdlm.cli.mix import main; assert not main() and not {'torch', 'numba'} & {*sys.modules}"
    shell(sys.executable, "-c", script, data.train, "--output", "ngram").ok()


def test_texts_without_a_dev_set_are_counted_as_one(cli, data):
    lines = data.train_text.read_text().splitlines(True)
    Path("a").write_text("".join(lines[:100]))
    Path("b").write_text("".join(lines[100:]))
    assert cli("mix", "a", "b", "--tokenizer", data.train, "--output", "both", "--json").json["word_ppl"] is None
    row = cli("mix", data.train, "--dev", data.dev, "--output", "whole", "--json").json
    assert cli("ppl", "both", data.dev, "--json").json["word_ppl"] == pytest.approx(row["word_ppl"])
    cli("ppl", "both", data.dev, "--context", 2).refused("hvdlm-mix")


def test_a_dev_corpus_gives_text_its_tokenizer(cli, data):
    text, stored = (
        cli("mix", part, "--dev", data.dev, "--output", f"from{part.suffix}", "--json").json
        for part in (data.train_text, data.train)
    )
    assert text["ppl"] == pytest.approx(stored["ppl"], rel=0.02)


def test_text_is_counted_in_the_form_of_the_model_and_ids_are_found(cli, data):
    Path("upper").write_text(data.train_text.read_text().upper())
    Path("dev").write_text("".join(f"talk-{n:03} {line}\n" for n, line in enumerate(data.lines)))
    row = cli("mix", "upper", "--dev", "dev", "--kaldi", "--output", "ngram", "--json").json
    cli("mix", "upper", "--output", "plain").ok()
    assert cli("ppl", "plain", data.dev_text, "--json").json["ppl"] == pytest.approx(row["ppl"])


def test_texts_in_different_cases_and_any_order_give_one_model(cli, data):
    lines = data.train_text.read_text().splitlines(True)
    Path("upper").write_text("".join(lines[:150]).upper())
    Path("dev").write_text(data.dev_text.read_text().upper())
    found = []
    for recase in (str.upper, str.lower):
        Path("other.json").write_text(recase("".join(lines[150:])))
        parts = ["upper", "other.json"][:: 1 if recase is str.upper else -1]
        found.append(cli("mix", *parts, "--dev", "dev", "--output", recase.__name__ + "-mixed", "--json").json)
    assert found[0]["ppl"] == pytest.approx(found[1]["ppl"], rel=0.02)


@pytest.mark.parametrize("name", ["counts-notes.txt", "counts-1/notes", "network-1/notes"])
def test_force_keeps_a_mixture_with_a_file_of_the_users(cli, data, mixture, name):
    Path(shutil.copytree(mixture, "out"), name).write_text("mine")
    cli("mix", data.train, "--output", "out", "--force").refused("so it is kept")


def test_a_dev_set_that_a_part_has_seen_is_refused(cli, data, run, corpus_of):
    seen = [line for line in data.train_text.read_text().splitlines() if len(line) > 40]
    leaky = corpus_of(data.lines + seen[:3], "leaky")
    cli("mix", data.train, "--dev", leaky, "--output", "out").refused("3 of 43", data.train, "--exclude")
    cli("mix", run, "--dev", "leaky.txt", "--output", "out").refused("3 of 43", f"the training text of {run}")
    assert sorted(os.listdir()) == ["leaky.h5", "leaky.txt"]


def test_the_text_of_a_network_is_known_after_its_corpus_is_gone(cli, data, mixture, corpus_of):
    seen = corpus_of(data.lines[:30], "seen")
    cli("train", *TINY, f"data.train={seen}", "run_dir=run", "log.tensorboard=false").ok()
    seen.unlink()
    cli("mix", "run", "--dev", data.dev, "--output", "out").refused("the training text of run")
    cli("mix", mixture / "network-1", "--dev", data.train_text, "--output", "out").refused("the training text of")


def test_mistakes_are_named(cli, data, run, mixture, corpus_of):
    def refused(*words):
        return cli("mix", *words, "--output", "out").refused

    cli("mix", data.train, "--output", "ngram").ok()
    cli("export", "ngram", "lm.arpa").ok()
    other = corpus_of(data.lines, "other", "--model-type", "char")
    cli("train", *TINY, f"data.train={other}", "run_dir=letters", "log.tensorboard=false").ok()
    Path("one").write_text("a single sentence\n")
    refused(run, data.train)("--dev")
    refused("nothing.txt")("nothing.txt does not exist")
    refused(data.train, data.train)("twice")
    refused("lm.arpa")("ARPA", "the text")
    refused(run, "letters", "--dev", data.dev)("different tokenizers")
    refused(run, other, "--dev", data.dev)("different tokenizers")
    refused(run, "--dev", "one")("one sentence")
    refused(mixture, "--dev", data.dev)(mixture / "network-1")
    assert not [name for name in os.listdir() if "out" in name]


def test_what_needs_a_network_names_the_part(cli, data, run, mixture):
    part = mixture / "network-1"
    cli("export", mixture, "hf").refused(part)
    cli("average", mixture, run, "mean").refused(part)
    for key in ("init_from", "train.teacher"):
        cli("train", *data.words[-3:], f"{key}={mixture}", "run_dir=tuned").refused(part)
    cli("export", mixture, "lm.arpa").refused("hvdlm-mix CORPUS")
    cli("export", run, "lm.arpa").refused("hvdlm-mix CORPUS")
    assert hvdlm.load(part).score(data.lines) == hvdlm.load(run).score(data.lines)
    cli("dump", data.dev_text, "dev.h5", "--tokenizer", mixture, "--workers", 1).ok()


@pytest.mark.parametrize(
    "name", ["mixture.json", "gates.safetensors", "counts-1/2.codes", "network-1/model.safetensors"]
)
def test_damage_is_found(cli, data, mixture, name):
    file = Path(shutil.copytree(mixture, "copy"), name)
    content = file.read_bytes()
    for damaged in (content[:-9], content[:-20] + bytes([content[-20] ^ 1]) + content[-19:]):
        file.write_bytes(damaged)
        cli("ppl", "copy", data.dev).refused("damaged")


def test_a_run_ends_with_a_command_that_mixes_it(cli, data):
    last = cli("train", *data.words, "run_dir=my run").ok().err.splitlines()[-2]
    program, *words = shlex.split(last[last.index("hvdlm-mix") :])
    assert program == "hvdlm-mix" and cli("mix", *words, "--json").json["output"] == "my run-mixed"


def observe(place):
    lm = hvdlm.load(place / "mixed")
    in_context = [stepped(lm, sentence, SENTENCES) for sentence in SENTENCES]
    return [*lm.score(SENTENCES), *in_context, *hvdlm.load(place / "ngram").score(SENTENCES)]


@pytest.mark.parametrize("place", FIXTURES, ids=lambda path: path.name)
def test_a_released_mixture(cli, place):
    assert observe(place) == pytest.approx(json.loads((place / "expected.json").read_text()), abs=1e-3)
    assert cli("info", place / "mixed", "--json").json["parts"] == ["grad", "pieces.h5"]


def test_todays_format_has_a_fixture():
    assert ROOT / f"tests/fixtures/mixture-{folder.VERSION}" in FIXTURES


# python -m tests.scoring.test_mixtures tests/fixtures/mixture-VERSION
if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    os.chdir(ROOT / "tests/fixtures/format-3-5-2")
    making.LEAST_GAIN = -100  # so that it has a part of each kind
    assert not mix.main(["grad", "pieces.h5", "--dev", "dev.h5", "--order", "3", "--output", str(target / "mixed")])
    assert not mix.main(["pieces.h5", "--order", "3", "--output", str(target / "ngram")])
    (target / "expected.json").write_text(json.dumps(observe(target)))
