import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
import yaml

import hvdlm
from hvdlm.config import overrides
from hvdlm.config.layering import resolve
from hvdlm.config.schema import FIELDS
from tests.support import ROOT, shell

COMMANDS = [
    "average",
    "decode",
    "doctor",
    "dump",
    "export",
    "import_model",
    "info",
    "install_horovod",
    "mix",
    "ppl",
    "rescore",
    "sample",
    "score",
    "train",
]
DOCS = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_defaults_then_file_then_overrides(cli):
    Path("c.yaml").write_bytes(b"\xef\xbb\xbfseed: 3\r\nmodel: {dim: 64, layers: 2}\r\noptim:\r\n  lr: 1e-3\r\n")
    words = "c.yaml", "model.dim=96", "--print-config", "model.dim=32", "data.train=[a.h5, {path: b.h5, weight: 3}]"
    config = yaml.safe_load(cli("train", *words).ok().out)
    assert (config["seed"], config["model"]["dim"], config["model"]["layers"], config["optim"]["lr"]) == (
        3,
        32,
        2,
        0.001,
    )
    assert config["data"]["train"] == [{"path": "a.h5", "weight": 1}, {"path": "b.h5", "weight": 3}]
    assert list(Path().iterdir()) == [Path("c.yaml")]


@pytest.mark.parametrize("name", ["2024_01", "${HOME}", "1e5", "no", "a: b", "007", "runs/lr=0.1", "a #b"])
def test_a_path_stays_text(name):
    config = overrides.build(overrides.from_words([f"run_dir={name}"]))
    Path("c.yaml").write_text(overrides.to_yaml(config))
    assert config.run_dir == name and overrides.build(overrides.from_file(Path("c.yaml"))) == config


def test_paths_in_a_file_may_use_the_environment(cli, monkeypatch):
    Path("c.yaml").write_text("run_dir: ${SCRATCH}/lm\ndata: {train: [{path: $SCRATCH/a$$.h5}]}\n")
    monkeypatch.delenv("SCRATCH", raising=False)
    cli("train", "c.yaml").refused("c.yaml", "${SCRATCH}", "not set")
    monkeypatch.setenv("SCRATCH", "/fast")
    assert overrides.from_file(Path("c.yaml")) == {"run_dir": "/fast/lm", "data.train": [{"path": "/fast/a$.h5"}]}


@pytest.mark.parametrize(
    ("word", "hint"),
    [
        ("train.epoch=2", "train.epochs"),
        ("sync_step=2", "sync.sync_step"),
        ("data.partition_epoch=2", "data.epoch_split"),
        ("param_sync_step=2", "sync.sync_step"),
        ("horovod_dataset_distribution=shard", "sync.reduce_type"),
        ("data.valid=dev.h5", "data.dev"),
        ("model.hidden_size=64", "model.dim"),
        ("train.max_steps=1000", "train.epochs"),
        ("train.gradient_accumulation_steps=4", "train.micro_batch_tokens"),
        ("optim.max_grad_norm=1", "optim.clip"),
        ("train.max_hours=1", "train has only budget_minutes, epochs"),
        ("optim.warmup=1000", "share of the run, not the steps"),
        ("model.layers=many", "model.layers"),
        ("model={heads: 3, dim: 128}", "model.dim"),
        ("optim.lr=nan", "optim.lr"),
        ("sync.reduce_type=params", "'grad' or 'param'"),
        ("model=3", "model.family"),
        ("data.train=[{path: a, wait: 2}]", "weight"),
        ("missing.yaml", "missing.yaml"),
        ("data.train=missing.h5", "missing.h5"),
    ],
)
def test_mistakes_are_refused_before_any_work(cli, word, hint):
    cli("train", word).refused(hint)
    assert not list(Path().iterdir())


GUESSES = {
    "dropout": "model.dropout",
    "train.dropout": "model.dropout",
    "model.dropuot": "model.dropout",
    "modle.dim": "model.dim",
    "optimizer.learning_rate": "optim.lr",
    "optimizer": "section optim",
    "optim.epochs": "train.epochs",
    "context": "data.context",
    "data.batch_size": "train.batch_tokens",
    "lora.r": "lora.rank",
    "sync.outer_momentun": "sync.outer_momentum",
}
#: Each resembles a key that means something else.
NO_GUESSES = ["lora.dropout", "lora.dropuot", "lora.lora_dropout", "lora_dropout", "peft.dropout", "lora.bias"]
NO_GUESSES += ["lora.num_layers", "checkpoint.every_steps", "log.every_minutes", "model.name", "optim.alpha"]


def advice_for(key):
    with pytest.raises(hvdlm.UserError) as refusal:
        overrides.from_words([f"{key}=1"])
    return str(refusal.value).partition("; ")[2]


@pytest.mark.parametrize("key", GUESSES)
def test_an_unknown_key_leads_to_the_one_that_was_meant(key):
    assert re.match(f"(did you mean|the nearest key here is) (the )?{GUESSES[key]}[?:]", advice_for(key))


@pytest.mark.parametrize("key", NO_GUESSES)
def test_no_key_of_another_section_is_guessed(key):
    assert not any(field in advice_for(key) for field in FIELDS if "." in field)


def test_the_keys_of_a_section_are_listed_where_none_is_near(cli):
    Path("lora.yaml").write_text("lora:\n  rank: 8\n  dropout: 0.05\n")
    cli("train", "lora.yaml", "--print-config").refused("'lora.dropout' in lora.yaml; lora has only rank, alpha")


@pytest.mark.parametrize(
    ("text", "hint"),
    [("seed: 1\nseed: 2\n", "line 2"), ("model:\n\tdim: 2\n", "line 2"), ("seed: !!python/name:os.getcwd\n", "line 1")],
)
def test_bad_yaml_is_named_by_line(cli, text, hint):
    Path("c.yaml").write_text(text)
    cli("train", "c.yaml").refused("c.yaml", hint)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_load(cli, path):
    published = {"librispeech-bpe-24x512": 82e6, "librispeech-bpe-24x1024": 314e6, "librispeech-word-96x512": 431e6}
    count = cli("info", path, "--vocab-size", 200_002 if "word" in path.stem else 10_025, "--json").json["parameters"]
    assert count == pytest.approx(published[path.stem], rel=0.01) if path.stem in published else count > 1e6


@pytest.mark.parametrize(("dim", "muon", "adamw"), [(16, 0.0174, 0.004), (128, 0.01, 0.004), (512, 0.0033, 0.001)])
def test_the_default_rate_follows_the_width(dim, muon, adamw):
    short = {"model.dim": dim, "train.epochs": 1, "train.batch_tokens": 2048}
    rates = [resolve({**short, "optim.name": name}).config.optim.lr for name in ("muon", "adamw")]
    assert rates == pytest.approx([muon, adamw], rel=0.001)


def test_help_has_an_example_and_needs_no_torch():
    script = (
        "import sys, importlib\n"
        f"for name in {COMMANDS}:\n"
        "    try: importlib.import_module('hvdlm.cli.' + name).main(['--help'])\n"
        "    except SystemExit as exit: assert exit.code == 0\n"
        "assert 'torch' not in sys.modules"
    )
    text = shell(sys.executable, "-c", script).ok().out
    assert text.count("\nexample:\n") == len(COMMANDS)
    assert [line for line in text.splitlines() if len(line) > 80] == []
    assert all(f"  {key} = " in text for key in overrides.FIELDS)


@pytest.mark.parametrize("count", [1, 2, 9])
def test_tables_fit_80_columns(cli, run, data, count):
    for name in range(count):
        shutil.copy(data.dev, f"a-long-name-for-a-dev-set-{name}.h5")
    files = sorted(Path().glob("*.h5"))
    printed = cli("ppl", run, *files).ok().out + cli("info", *files).ok().out
    assert max(map(len, printed.splitlines())) <= 80 and all(printed.count(file.name) == 2 for file in files)


def test_the_public_surface():
    assert sorted(hvdlm.__all__) == [
        "Block",
        "CtcDecoder",
        "LanguageModel",
        "RunError",
        "UserError",
        "__version__",
        "fit",
        "load",
    ]
    assert all(getattr(hvdlm, name) for name in hvdlm.__all__)


def test_the_config_reference_has_every_key_and_default():
    text = (ROOT / "docs/config.md").read_text()
    assert [row[0] for row in overrides.reference() if "| `{}` | `{}` | {} |".format(*row) not in text] == []


@pytest.mark.parametrize("page", DOCS, ids=lambda path: path.name)
def test_the_docs_name_only_what_exists(page):
    text = page.read_text()
    flags = {name: set(import_module(f"hvdlm.cli.{name}").parser()._option_string_actions) for name in COMMANDS}
    for name, rest in re.findall(r"hvdlm[-.]([a-z-]+) ([^`|\n]*)", text.replace("\\\n", " ")):
        if known := flags.get(name.replace("-", "_")):
            assert set(re.findall(r"(?<!\S)--[a-z-]+", rest)) <= known
    scripts = "".join(
        path.read_text() for path in (ROOT / "tools").rglob("*") if path.suffix in (".py", ".sh", ".sbatch")
    )
    others = {"--mpi", "--gpus-per-task", "--gpu-bind", "--network-interface"}  # horovodrun's
    for flag in re.findall(r"`(--[a-z-]+)", text):
        assert flag in set().union(others, *flags.values()) or flag in scripts
    for key in re.findall(r"(?<![\w/.-])(?:data|model|train|optim|sync|checkpoint|log)\.[a-z_0-9]+", text):
        assert key in overrides.FIELDS or key.split(".")[1] in {
            "h5",
            "txt",
            "md",
            "log",
            "json",
            "safetensors",
            "sbatch",
            "py",
            "hdf",
        }
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists()


def test_an_empty_config_is_not_taken_for_the_defaults(cli):
    Path("lost.yaml").write_text("\n")
    cli("train", "lost.yaml").refused("lost.yaml is empty")


def test_info_finds_a_corpus_under_home_or_takes_its_size(cli, data, monkeypatch):
    monkeypatch.setenv("HOME", str(data.train.parent))
    Path("home.yaml").write_text("data: {train: ~/train.h5}\n")
    assert cli("info", "home.yaml", "--json").json["vocab_size"] == data.corpus.tokenizer.ids.size
    cli("train", *data.words, "run_dir=run", "train.stop_after_steps=1").ok()
    shutil.rmtree("run/checkpoints")
    Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace("train.h5", "gone.h5"))
    cli("info", "run").refused("--vocab-size")
    assert cli("info", "run", "--vocab-size", 77, "--json").json["vocab_size"] == 77


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    [
        "data: {train: &a [*a]}",
        "data:\n  dev:\n  - &a0 [x, x]\n" + "".join(f"  - &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)),
        "data: {dev: " + "[" * 5000 + "]" * 5000 + "}",
    ],
    ids=["loop", "doubling", "deep"],
)
def test_yaml_without_end_is_refused(cli, content):
    Path("config.yaml").write_text(content)
    cli("train", "config.yaml").refused("config.yaml")


@pytest.mark.parametrize("word", ["model.layers=40000", "model.dim=1280000"])
def test_a_model_beyond_the_memory_is_refused(cli, data, word):
    cli("train", *data.words, word, "run_dir=run").refused(word.partition("=")[0])
    assert not Path("run/config.yaml").exists()


def test_a_first_word_longer_than_any_file_name():
    assert overrides.from_words(["data.dev=[" + "a.h5," * 99 + "]"]) == {"data.dev": ["a.h5"] * 99}


def test_info_takes_overrides(cli, data):
    words = ROOT / "configs/small.yaml", "model.dim=256", f"data.train={data.train}"
    assert cli("info", *words, "--json").json["dim"] == 256
    cli("info", data.train, "model.dim=256").refused("model.dim=256")
