"""No command loses a file: an existing output needs --force, and an input is never replaced."""

import os
import shutil
from pathlib import Path

import pytest

from hvdlm.checkpoint import store
from hvdlm.errors import UserError
from hvdlm.outputs import Kind, Output


def snapshot(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("dump {text} out.h5 --tokenizer {run} --workers 1", "out.h5"),
        ("info {run} --plot fig.svg", "fig.svg"),
        ("export {run} out.model --format tokenizer", "out.model"),
        ("average {run} {run} mean", "mean/model.safetensors"),
        ("builtin_text text", "text/dev.txt"),
    ],
    ids=lambda value: value.split()[0],
)
def test_an_existing_output_needs_force(cli, data, run, command, output):
    words = command.format(run=run, text=data.dev_text).split()
    cli(*words).ok()
    with open(output, "ab") as file:
        file.write(b"mine")
    before = snapshot()
    cli(*words).refused("--force")
    assert snapshot() == before
    cli(*words, "--force").ok()
    assert snapshot().keys() == before.keys() and not Path(output).read_bytes().endswith(b"mine")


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
