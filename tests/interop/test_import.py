import json
from pathlib import Path

import pytest
import torch
import transformers

import hvdlm
from hvdlm.checkpoint import store
from tests.interop.published import FAMILIES, LINES, publish, score_of
from tests.model.reference import by_steps
from tests.support import records, shell


@pytest.fixture
def published(data):
    return lambda name: publish(name, data.train_text)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_scores_as_in_transformers_and_goes_back(cli, published, name):
    model, tokenizer = published(name)
    assert cli("import_model", "hf", "ours", "--json").json["parameters"] == model.num_parameters()
    expected = [score_of(model, [0, *tokenizer.encode(line).ids, 0]) for line in LINES]
    lm = hvdlm.load("ours")
    assert lm.score(LINES) == pytest.approx(expected, abs=1e-3)
    assert by_steps(lm, LINES[1]) == pytest.approx(expected[1], abs=1e-3)
    cli("export", "ours", "back").ok()
    back = transformers.AutoModelForCausalLM.from_pretrained("back", dtype=torch.float32)
    assert type(back) is (transformers.LlamaForCausalLM if name in ("mistral", "ministral") else type(model))
    assert score_of(back, [0, *tokenizer.encode(LINES[0]).ids, 0]) == pytest.approx(expected[0], abs=1e-4)


def test_speech_text_is_read_as_written_text_alone_and_in_context(cli, published):
    model, tokenizer = published("smol")
    cli("import_model", "hf", "ours", "--normalize", "lower", "--eos", ".").ok()
    Path("text").write_text("THE NAME\nA VALUE\n")
    result = cli("score", "ours", "text", "--context", 1, "--json")
    first, second = tokenizer.encode("the name.").ids, tokenizer.encode(" a value.").ids
    expected = [score_of(model, [0, *first]), score_of(model, [0, *first, *second], len(second))]
    assert [row["log_prob"] for row in result.json] == pytest.approx(expected, abs=1e-3) and not result.err
    cli("export", "ours", "back").ok()
    assert transformers.AutoTokenizer.from_pretrained("back")("THE NAME.").input_ids == [0, *first]


def test_our_own_export_comes_back(cli, run, data):
    cli("export", run, "hf").ok()
    cli("import_model", "hf", "ours").ok()
    assert hvdlm.load("ours").score(data.lines) == pytest.approx(hvdlm.load(run).score(data.lines), abs=1e-3)
    imported = store.find("ours")
    assert imported.tokenizer().fingerprint == data.corpus.tokenizer.fingerprint
    assert not imported.config.model.pretrained


@pytest.mark.parametrize("slides", [True, False])
def test_qwens_window_is_the_context_if_it_is_used(cli, published, slides):
    published("qwen2")
    config = json.loads(Path("hf/config.json").read_text())
    window = {"use_sliding_window": slides, "sliding_window": 8, "max_window_layers": 1, "layer_types": None}
    Path("hf/config.json").write_text(json.dumps({**config, **window}))
    assert ("sliding_window of 8" in cli("import_model", "hf", "ours").ok().err) == slides
    assert store.find("ours").config.model.max_len == (8 if slides else config["max_position_embeddings"])


def test_what_would_be_computed_otherwise_is_refused_by_name(cli, published):
    published("qwen2")
    config = json.loads(Path("hf/config.json").read_text())
    for change, hint in [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"auto_map": {"AutoModel": "x.Y"}}, "remote code"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"intermediate_size": 41}, "gate_proj"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 1, "layer_types": None}, "model.layers.1"),
    ]:
        Path("hf/config.json").write_text(json.dumps({**config, **change}))
        cli("import_model", "hf", "ours").refused(hint)
    Path("hf/config.json").write_text(json.dumps(config))
    Path("hf/model.safetensors.index.json").rename("hf/pytorch_model.bin")
    cli("import_model", "hf", "ours").refused("pickled")
    assert not Path("ours").exists()


def test_no_network_gets_a_message(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    shell("hvdlm-import", "someone/model", "ours").refused("someone/model", "network")


def test_fine_tuning_measures_its_start_and_says_if_it_did_harm(cli, published, data):
    published("qwen2")
    cli("import_model", "hf", "ours").ok()
    cli("dump", data.dev_text, "text.h5", "--tokenizer", "ours").ok()
    cli("dump", data.train_text, "train.h5", "--tokenizer", "ours").ok()
    words = "init_from=ours", "data.train=train.h5", "data.dev=text.h5", "train.batch_tokens=256"
    first = cli("train", *words, "run_dir=good", "train.stop_after_steps=2").ok()
    assert "adamw at a rate of 0.0004" in first.err and "never beat" not in cli("train", "run_dir=good").ok().err
    (start,), (end,) = records("good", "start"), records("good")
    assert start["step"] == 0 and end["dev_ppl"] < start["dev_ppl"]
    assert start["dev_word_ppl"] == pytest.approx(cli("ppl", "ours", "text.h5", "--json").json["word_ppl"])
    assert "never beat its start" in cli("train", *words, "run_dir=bad", "optim.name=adamw", "optim.lr=20").ok().err
