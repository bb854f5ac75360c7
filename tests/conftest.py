import os
import sysconfig
from importlib import import_module
from types import SimpleNamespace

os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = os.path.dirname(os.path.dirname(__file__))  # so that the fork server finds tests.support

import pytest
import torch

from hvdlm.common.outputs import Output
from hvdlm.data import builtin
from hvdlm.data.corpus import Corpus
from hvdlm.data.dumping import Recipe, dump
from hvdlm.text.formats import TextFormat
from tests.support import TINY, Rank, Result, preload, train


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="leave the GPUs visible, and run only the tests that need one")


def pytest_configure(config):
    """Exact comparisons need the CPU. CUDA reads the variable once, so it is set before any test or fixture."""
    if config.getoption("--gpu"):  # such a machine may have nothing but hvdlm's own dependencies and pytest
        return
    from hypothesis import settings

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")
    preload("tests.fake_cuda.inductor")  # with a real card it may start CUDA, which no forked rank could then use


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        items[:] = [item for item in items if item.get_closest_marker("cuda")]
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU, and --gpu"))


@pytest.fixture(autouse=True)
def _in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    def run(command, *words):
        capsys.readouterr()
        status = import_module(f"hvdlm.cli.{command}").main(list(map(str, words)))
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """300 training and 40 dev sentences of English, as text and as corpora, and the settings of a tiny run."""
    folder = tmp_path_factory.mktemp("data")
    train_text, dev_text = builtin.write_text(folder)
    for path, count in [(train_text, 300), (dev_text, 40)]:
        path.write_text("".join([line for line in path.read_text().splitlines(True) if len(line) < 120][:count]))
    train_h5, dev_h5 = folder / "train.h5", folder / "dev.h5"
    totals, tokenizer = dump([str(train_text)], Output(train_h5), Recipe(vocab_size=600), TextFormat())
    dump([str(dev_text)], Output(dev_h5), tokenizer, TextFormat())
    return SimpleNamespace(
        train_text=train_text,
        dev_text=dev_text,
        lines=dev_text.read_text().splitlines(),
        train=train_h5,
        dev=dev_h5,
        corpus=Corpus(train_h5),
        tokens=totals.tokens,
        words=[*TINY, f"data.train={train_h5}", f"data.dev={dev_h5}", "log.tensorboard=false"],
    )


@pytest.fixture(scope="session")
def run(data, tmp_path_factory):
    """A finished run, which tests must not change."""
    path = tmp_path_factory.mktemp("trained") / "run"
    train(1, *data.words, f"run_dir={path}", "model.layers=2", "model.dim=32", "train.epochs=4", "optim.lr=0.02")
    return path


@pytest.fixture(scope="session")
def plus_run(data, tmp_path_factory):
    """The same with `model.family=plus`."""
    path = tmp_path_factory.mktemp("plus") / "run"
    train(1, *data.words, f"run_dir={path}", "model.family=plus", "optim.lr=0.02")
    return path


@pytest.fixture(scope="session")
def mixture(data, run, tmp_path_factory):
    """`run` with the counts of its text."""
    path = tmp_path_factory.mktemp("mixed") / "mixture"
    Rank([run, data.train, "--dev", data.dev, "--output", path], command="mix").wait().ok()
    return path


@pytest.fixture
def corpus_of(cli, data, tmp_path):
    def make(lines, name="corpus", *options):
        (tmp_path / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
        cli("dump", f"{name}.txt", f"{name}.h5", "--workers", 1, *(options or ["--tokenizer", data.train])).ok()
        return tmp_path / f"{name}.h5"

    return make
