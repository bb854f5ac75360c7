"""`hvdlm-decode`: emissions as people save them, tuning, outputs, ranks, and real recognisers."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import soundfile
import soxr
import torch
from rapidfuzz.distance import Levenshtein
from safetensors.torch import save_file

from hvdlm.speech.decoding.audio import read_audio
from tests.speech.emissions import LETTERS, heard, plain_lines
from tests.support import SHARED, needs_shared, run_ranks

TEXTS = {"a-1": "the name of the value is set", "a-2": "it is a list of all the names"}
TRANSCRIPT = "".join(f"{name} {text}\n" for name, text in TEXTS.items())


@pytest.fixture
def clear():
    Path("vocab.json").write_text(json.dumps({name: column for column, name in enumerate(LETTERS)}))
    return {name: heard(text, clarity=14) for name, text in TEXTS.items()}


@pytest.fixture
def decode(cli, run):
    return lambda path, tokens="vocab.json", *flags: cli(
        "decode", run, path, "--tokens", tokens, "--lm-weight", 0.2, *flags
    )


@pytest.fixture
def noisy(data, clear):
    """A dev and a test half."""
    lines = plain_lines(data.dev_text)
    for half, numbers in [("dev", range(10)), ("test", range(10, 20))]:
        np.savez(f"{half}.npz", **{f"u-{n}": heard(lines[n], noise=2, seed=n) for n in numbers})
        Path(f"{half}.ref").write_text("".join(f"u-{n} {lines[n]}\n" for n in numbers))
    return ["test.npz", "--tokens", "vocab.json", "--ref", "test.ref", "--beam", 8, "--json"]


def test_emissions_in_each_container_and_form(decode, clear):
    np.savez_compressed("logits.npz", **{name: (table + 7)[None] for name, table in clear.items()})
    np.savez("probabilities.npz", **{name: np.exp(table).astype(np.float16) for name, table in clear.items()})
    save_file({name: torch.tensor(table).bfloat16() for name, table in clear.items()}, "half.safetensors")
    Path("folder/inner").mkdir(parents=True)
    Path("folder/._a-1.npy").write_text("as macOS leaves them")
    np.save("folder/a-1.npy", clear["a-1"].astype(np.float64))
    np.save("folder/inner/a-2.npy", np.where(clear["a-2"] > -1, 0, -np.inf))
    np.savez("padded.npz", **{name: np.pad(np.exp(table), [(0, 5), (0, 0)]) for name, table in clear.items()})
    for path in ("padded.npz", "logits.npz", "probabilities.npz", "half.safetensors", "folder"):
        assert decode(path).ok().out == TRANSCRIPT, path
    assert decode("folder/a-1.npy").ok().out == TRANSCRIPT.splitlines(True)[0]


def test_the_blank_wherever_a_toolkit_puts_it(decode, clear):
    np.savez("first.npz", **clear)
    np.savez("last.npz", **{name: np.roll(table, -1, 1) for name, table in clear.items()})
    spoken = LETTERS[1:]
    cases = [
        ("first.npz", ["<blank>", "<space>", *spoken[1:], "<sos/eos>"]),
        ("first.npz", [f"{name} {n}" for n, name in enumerate(["<blk>", *spoken, "#0", "#1"])]),
        ("first.npz", spoken),
        ("last.npz", spoken),
        ("last.npz", [*spoken, "[PAD]"]),
        ("last.npz", [*spoken, "_"]),
        ("first.npz", ["<unk>", *spoken], "--blank", 0),
    ]
    for path, names, *flags in cases:
        Path("tokens.txt").write_text("".join(f"{name}\n" for name in names))
        assert decode(path, "tokens.txt", *flags).ok().out == TRANSCRIPT, names
    for names in (["<unk>", *spoken], [*spoken[::-1], "<blank>"]):
        Path("tokens.txt").write_text("".join(f"{name}\n" for name in names))
        decode("first.npz", "tokens.txt").refused("the blank is unclear", "--blank 0")
    Path("tokens.txt").write_text("".join(f"{name}\n" for name in LETTERS[:-1]))
    decode("first.npz", "tokens.txt").refused("28 columns", "27 tokens")


def test_a_sentencepiece_model_with_a_blank_after_its_pieces(cli, decode, data):
    cli("export", data.train, "bpe.model", "--format", "tokenizer").ok()
    model = sentencepiece.SentencePieceProcessor(model_file="bpe.model")
    frames = {name: [c for i in model.encode(text) for c in (i, len(model))] for name, text in TEXTS.items()}
    np.savez("pieces.npz", **{name: 20 * np.eye(len(model) + 1)[columns] for name, columns in frames.items()})
    assert decode("pieces.npz", "bpe.model").ok().out == TRANSCRIPT


class Trap:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def test_bad_emissions_are_named_and_never_unpickled(decode, clear):
    good = clear["a-1"]
    with_nan = good.copy()
    with_nan[3, 5] = np.nan
    cases = [
        (good[:, :-3], "25 columns"),
        (-good, "negated"),
        (good.T, "transposed"),
        (with_nan, "frame 3"),
        (good.argmax(1), "[frames, tokens]"),
        (np.stack([good, good]), "[frames, tokens]"),
        (np.array([Trap()]), "pickle"),
    ]
    for table, cause in cases:
        for tables in ({"odd": table}, {"first": good, "odd": table}):
            np.savez("bad.npz", **tables)
            decode("bad.npz", "vocab.json", "--output", "best").refused("odd", cause)
    torch.save({"a": Trap()}, "bad.pt")
    Path("bad.pkl").write_bytes(pickle.dumps(Trap()))
    np.savez("spaced.npz", **{"my file": good})
    Path("cut.npz").write_bytes(Path("spaced.npz").read_bytes()[:500])
    Path("empty").mkdir()
    causes = {"bad.pt": "pickle", "bad.pkl": "pickle", "cut.npz": "damaged", "spaced.npz": "one printable word"}
    for path, cause in {**causes, "empty": "no emissions", "vocab.json": ".npz", "gone": "does not exist"}.items():
        decode(path).refused(path, cause)
    assert not Path("unpickled").exists() and not Path("best").exists()


def test_mistakes_in_the_flags(cli, decode, run, clear):
    np.savez("test.npz", **clear)
    cli("decode", run, "test.npz", "--tokens", "vocab.json").refused("--tune-on", "--lm-weight")
    cli("decode", run, "test.npz", "--lm-weight", 1).refused("--tokens", "--recogniser")
    decode("test.npz", "missing.json").refused("missing.json")
    for flags, cause in [
        (["--tune"], "--ref"),
        (["--language", "en"], "Whisper"),
        (["--save-emissions", "e.npz"], "--recogniser"),
        (["--hotwords", "none.txt"], "none.txt"),
        (["--output", "test.npz", "--force"], "input"),
        (["--output", "same", "--nbest-output", "same"], "same name"),
    ]:
        decode("test.npz", "vocab.json", *flags).refused(cause)


def test_tuning_beats_greedy_decoding_and_its_lists_rescore(cli, mixture, noisy):
    outputs = "--output", "best", "--nbest-output", "lists"
    row = cli("decode", mixture, *noisy, "--tune-on", "dev.npz", "dev.ref", *outputs).json
    assert row["wer_oracle"] <= row["wer"] < 0.7 * row["wer_greedy"]
    assert row["real_time_factor"] > 0 and not row["tuned_on_same_lists"]
    references, best = (
        dict(line.split(" ", 1) for line in Path(name).read_text().splitlines()) for name in ("test.ref", "best")
    )
    errors = sum(Levenshtein.distance(references[name].split(), best[name].split()) for name in references)
    assert row["wer"] == pytest.approx(100 * errors / row["reference_units"])

    second = cli("rescore", mixture, "lists", "--lm-weight", 0, "--ref", "test.ref", "--json").json
    assert second["wer"] == row["wer"] and second.keys() == row.keys() - {"wer_greedy", "real_time_factor"}
    weights = "--lm-weight", row["lm_weight"], "--word-bonus", row["word_bonus"]
    cli("decode", mixture, *noisy, *weights, *outputs).refused("--force")
    assert cli("decode", mixture, *noisy, *weights, *outputs, "--force").json["wer"] == row["wer"]


def test_tuning_keeps_a_given_weight_and_admits_its_own_utterances(cli, run, noisy):
    row = cli("decode", run, *noisy, "--tune", "--lm-weight", 0.25).json
    assert row["lm_weight"] == 0.25 and row["tuned_on_same_lists"]


def test_tuning_takes_a_sample_of_many_utterances(cli, run, noisy, monkeypatch):
    monkeypatch.setattr("hvdlm.speech.decoding.tuning._MOST_UTTERANCES", 3)
    result = cli("decode", run, *noisy, "--tune-on", "dev.npz", "dev.ref")
    assert result.json["utterances"] == 10 and result.err.count("Tuning on 3 of the 10") == 1


@pytest.mark.slow
def test_ranks_share_the_work_and_find_the_same(cli, mixture, noisy):
    words = mixture, *noisy, "--tune-on", "dev.npz", "dev.ref", "--output"
    alone = cli("decode", *words, "alone").json
    first, *others = run_ranks(3, *words, "shared", command="decode")
    assert {**first.json, "real_time_factor": 0} == {**alone, "real_time_factor": 0}
    assert Path("shared").read_text() == Path("alone").read_text() and not any(rank.ok().out for rank in others)


@pytest.mark.parametrize(("name", "rate"), [("a.flac", 44100), ("a.wav", 8000), ("a.wav", 16000)])
def test_audio_becomes_one_channel_at_the_recognisers_rate(name, rate):
    def tone(rate):
        return 0.4 * np.sin(2 * np.pi * 440 * np.arange(30 * rate) / rate)

    soundfile.write(name, np.stack([2 * tone(rate), 0 * tone(rate)], 1), rate)
    assert np.abs(read_audio(Path(name), 16000) - tone(16000))[200:-200].max() < 1e-3


@pytest.fixture
def books(cli):
    """An n-gram model of books, and the words that decode some recordings with it."""
    cli("mix", SHARED / "librispeech/train-clean-100.txt.gz", "--order", 3, "--output", "books").ok()
    Path("audio").mkdir()
    for file in sorted((SHARED / "ctc/audio").iterdir())[:4]:
        shutil.copyfile(file, Path("audio", file.name))
    return ["decode", "books", "audio", "--ref", SHARED / "ctc/books-test.ref", "--subset", "--json"]


@pytest.mark.slow
@needs_shared
def test_from_audio_to_a_wer_with_wav2vec2(cli, books):
    samples, rate = soundfile.read("audio/books_001.wav")
    Path("audio/books_001.wav").unlink()
    soundfile.write("audio/books_001.flac", np.tile(soxr.resample(samples, rate, 44100)[:, None], 2), 44100)
    recogniser = "--recogniser", "facebook/wav2vec2-base-960h"
    row = cli(*books, *recogniser, "--tune", "--save-emissions", "saved.npz").json
    assert row["utterances"] == 4 and row["wer"] <= row["wer_greedy"] < 20

    ours, theirs = (np.load(path)["books_011"].astype(float) for path in ("saved.npz", SHARED / "ctc/books-test.npz"))
    assert np.exp(ours) == pytest.approx(np.exp(theirs), abs=0.02)
    weights = "--lm-weight", row["lm_weight"], "--word-bonus", row["word_bonus"]
    assert cli(*books[:2], "saved.npz", *books[3:], *recogniser, *weights).json["wer"] == row["wer"]

    Path("audio/books_003.wav").write_text("no audio")
    cli(*books, *recogniser, *weights).refused("books_003.wav", "ffmpeg")


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("recogniser", ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
def test_a_long_recording_is_heard_in_chunks(cli, books, recogniser):
    files = sorted((SHARED / "ctc/audio").iterdir())
    references = dict(line.split(" ", 1) for line in (SHARED / "ctc/books-test.ref").read_text().splitlines())
    soundfile.write("long.wav", np.concatenate([soundfile.read(file)[0] for file in files]), 16000)
    assert soundfile.info("long.wav").duration > 40
    Path("long.ref").write_text(f"long {' '.join(references[file.stem] for file in files)}\n")
    flags = "--lm-weight", 0.2, "--beam", 3, "--normalize", "upper,no-punctuation", "--json"
    assert cli("decode", "books", "long.wav", "--recogniser", recogniser, "--ref", "long.ref", *flags).json["wer"] < 25


@pytest.mark.slow
@needs_shared
def test_from_audio_to_a_wer_with_whisper(cli, books):
    whisper = "--recogniser", "openai/whisper-tiny", "--normalize", "upper,no-punctuation"
    row = cli(*books, *whisper, "--tune", "--nbest-output", "lists").json
    assert row["utterances"] == 4 and row["wer_oracle"] <= row["wer"] < 30 and row["wer_greedy"] < 30
    assert len(Path("lists").read_text().splitlines()) > 4 * 4
    cli(*books, *whisper, "--tune", "--language", "elvish").refused("elvish")
    cli(*books, "--tune", "--recogniser", "distilbert/distilgpt2").refused("CTC model or Whisper")
