"""Perplexity, rescoring, `lm.step` and decoding on a card with values, against float32 on the CPU."""

from pathlib import Path

import pytest
import torch

import hvdlm
from tests.fake_cuda.jobs import command
from tests.speech.emissions import LETTERS, heard, plain_lines

pytestmark = pytest.mark.slow

#: In nats, for one token.
TOLERANCE = {"fp32": 1e-4, "bf16": 0.1}


def stepped(lm, lines):
    """The log-probabilities after each token of a beam, whose states differ in length."""
    ids = [lm.encode(line) for line in lines]
    log_probs, states = lm.step([lm.start()] * len(lines), [lm.bos_id] * len(lines))
    results = [log_probs]
    for position in range(3):
        tokens = [sentence[position] for sentence in ids]
        log_probs, (*states, _) = lm.step([*states, lm.start()], [*tokens, lm.bos_id])
        results.append(log_probs)
    return torch.cat(results).cpu()


def rescored(run, *options):
    assert command("rescore", run, "nbest.tsv", "--lm-weight", 1, "--output", "best", "--force", *options) == 0
    return Path("best").read_text()


def compare_scores(card, runs, text):
    lines = [line for line in Path(text).read_text().splitlines() if len(line.split()) > 3][:8]
    hypotheses = [line.rsplit(" ", 1)[0] + " " + last for line in lines for last in ("of", "the", "is")]
    rows = [f"u{number // 3}\t{number % 3 + 1}\t0\t{line}\n" for number, line in enumerate(hypotheses)]
    Path("nbest.tsv").write_text("".join(rows))
    for run in runs:
        cpu = hvdlm.load(run, device="cpu")
        for precision, tolerance in TOLERANCE.items():
            lm = hvdlm.load(run, precision=precision)
            assert lm.device.type == "cuda"
            assert lm.perplexity(text).ppl == pytest.approx(cpu.perplexity(text).ppl, rel=tolerance / 20)
            for found, expected in zip(lm.score_tokens(hypotheses), cpu.score_tokens(hypotheses), strict=True):
                assert found == pytest.approx(expected, abs=tolerance)
            torch.testing.assert_close(stepped(lm, lines), stepped(cpu, lines), atol=tolerance, rtol=0)
        emissions = [heard(line, noise=2) for line in plain_lines(Path(text))[:2]]
        on_card, on_cpu = (hvdlm.CtcDecoder(each, LETTERS, lm_weight=0.5, beam=4) for each in (hvdlm.load(run), cpu))
        assert on_card.decode(emissions) == on_cpu.decode(emissions)
        expected, launches = rescored(run, "--device", "cpu"), len(card.launches)
        assert rescored(run) == expected and len(card.launches) > launches


def test_scores_are_those_of_the_cpu(with_values, run, plus_run, mixture, data):
    with_values("H100", compare_scores, [run, plus_run, mixture], data.dev_text)
