"""No command loses a file: an existing output needs --force, and an input is never replaced."""

import os
import shutil
import stat
from pathlib import Path

import h5py
import pytest

from hvdlm.checkpoint import store
from hvdlm.common.errors import UserError
from hvdlm.common.outputs import Kind, Output


def snapshot(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


#: For each kind of output: its command, its path, and a file that it writes.
OUTPUTS = {
    "corpus": ("dump {text} {out} --tokenizer {run} --workers 1", "out.h5", "out.h5"),
    "svg": ("info {run} --plot {out}", "fig.svg", "fig.svg"),
    "png": ("info {run} --plot {out}", "fig.png", "fig.png"),
    "pdf": ("info {run} --plot {out}", "fig.pdf", "fig.pdf"),
    "tokenizer": ("export {run} {out} --format tokenizer", "out.model", "out.model"),
    "average": ("average {run} {run} {out}", "mean", "mean/model.safetensors"),
    "mixture": ("mix {text} --tokenizer {run} --output {out}", "ngram", "ngram/tokenizer.bin"),
    "text": ("builtin_text {out}", "text", "text/dev.txt"),
    "kaldi": ("rescore {run} nbest.tsv --lm-weight 0 --output {out}", "best", "best"),
    "trn": ("rescore {run} nbest.tsv --lm-weight 0 --output {out}", "best.trn", "best.trn"),
    "hf": ("export {run} {out}", "hf", "hf/model.safetensors"),
    "onnx": ("export {run} {out} --format onnx", "lm.onnx", "lm.onnx"),
}
KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (kind in ("hf", "onnx"))) for kind in OUTPUTS]


@pytest.fixture
def output(kind, data, run):
    Path("nbest.tsv").write_text("first\t1\t-1\tthe value\nsecond\t1\t-1\tthe name\n")
    command, path, file = OUTPUTS[kind]
    return command.format(run=run, text=data.dev_text, out=path).split(), Path(path), Path(file)


@pytest.mark.parametrize("kind", KINDS)
def test_an_existing_output_needs_force_and_keeps_its_mode(cli, output):
    words, path, file = output
    cli(*words).ok()
    with open(file, "ab") as opened:
        opened.write(b" " * 7)
    path.chmod(0o750)
    file.chmod(0o600)
    before, modes = snapshot(), (mode(path), mode(file))
    cli(*words).refused("--force")
    assert snapshot() == before
    cli(*words, "--force").ok()
    assert snapshot().keys() == before.keys() and not file.read_bytes().endswith(b" " * 7)
    assert (mode(path), mode(file)) == modes


@pytest.mark.parametrize("kind", KINDS)
def test_force_keeps_a_file_of_another_kind(cli, data, run, kind, output):
    words, _, file = output
    with h5py.File("features.h5", "w") as features:
        features["mfcc"] = [1.0]
    Path("notes").write_text("Things to do\nBuy more disks\n")
    Path("paper").write_bytes(b"%PDF-1.5\n%\xd0\xd4\xc5\xd8\n")
    checkpoint = store.listed(run)[0]
    others = ["features.h5", "notes", "paper", "nbest.tsv", run / "config.yaml", run / "metrics.jsonl"]
    others += [checkpoint / "model.safetensors", checkpoint / "checkpoint.json"]
    others += [data.train] * (kind != "corpus") + [data.train_text] * (kind != "text")
    file.parent.mkdir(exist_ok=True)
    for other in others:
        shutil.copy(other, file)
        cli(*words, "--force").refused("so it is kept")
        assert file.read_bytes() == Path(other).read_bytes()


@pytest.mark.parametrize("model_type", ["word", "char"])
def test_a_tokenizer_replaces_a_tokenizer_but_not_a_checkpoints(cli, data, run, corpus_of, model_type):
    corpus = corpus_of(data.lines, "text", "--model-type", model_type)
    for _ in range(2):
        cli("export", corpus, "out", "--format", "tokenizer", "--force").ok()
    shutil.copytree(store.listed(run)[0], "copy")
    cli("export", corpus, "copy/tokenizer.bin", "--format", "tokenizer", "--force").refused("so it is kept")


def test_a_damaged_corpus_can_be_dumped_again(cli, data):
    Path("cut.h5").write_bytes(data.train.read_bytes()[:3000])
    cli("dump", data.dev_text, "cut.h5", "--tokenizer", data.train, "--force").ok()


def test_an_input_is_never_replaced_under_any_name(cli, data, run):
    shutil.copytree(run, "run")
    shutil.copy(data.train, "train.h5")
    os.link("train.h5", "hard.h5")
    os.symlink("train.h5", "soft.h5")
    before = snapshot()
    for name in ("train.h5", "hard.h5", "soft.h5"):
        cli("dump", data.dev_text, name, "--tokenizer", "train.h5", "--force").refused("input train.h5")
    for name in ("run/config.yaml", store.listed(Path("run"))[0] / "model.safetensors", "run"):
        cli("export", "run", name, "--format", "tokenizer", "--force").refused("input")
    cli("average", *store.listed(Path("run")), "--force").refused("is not an imported or averaged model")
    assert snapshot() == before
    for _ in range(2):
        cli("info", "run", "--plot", "run/curves.svg", "--force").ok()


def test_force_keeps_a_folder_that_holds_anything_else():
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="is not an export"):
        Output(Path("out"), force=True, kind=Kind.folder("an export", "config.json"))


@pytest.mark.parametrize("flag", ["--status-file", "--error-file"])
def test_only_a_file_that_the_flag_wrote_is_replaced(cli, data, flag):
    Path("notes.txt").write_text("seed: 1\n")
    cli("train", *data.words, flag, "notes.txt").refused("notes.txt", flag)
    assert snapshot() == {Path("notes.txt"): b"seed: 1\n"}

    flags = "--status-file", "status", "--error-file", "error"
    cli("train", *data.words, "data.dev=missing.h5", *flags).refused("missing.h5")
    assert "missing.h5" in Path("error").read_text()
    cli("train", *data.words, "train.stop_after_steps=1", *flags).ok()
    cli("train", *data.words, *flags).ok()
    assert Path("status").read_text() == "finished\n" and not Path("error").exists()
