"""Folders that imitate published models. The right values are transformers' own."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import hvdlm
from tests.support import SHARED, needs_shared

pytestmark = needs_shared

TEXT = SHARED / "cases/import-refused/text.txt"
TURN = [{"role": "user", "content": "the baker\n  waits"}]


def copy(folder, **changes):
    """As `source`. `changes` are by JSON file."""
    shutil.copytree(SHARED / "cases" / folder, "source", copy_function=shutil.copyfile)
    Path("source").chmod(0o755)
    for name, change in changes.items():
        path = Path(f"source/{name}.json")
        path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **change}))


def their_score(folder, text):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([[*AutoTokenizer.from_pretrained(folder)(text).input_ids, model.config.eos_token_id]])
    return -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)


@pytest.mark.parametrize(
    ("folder", "tokens", "nll"),
    [
        ("import-start-symbol/distilled", 35, 264.267),
        ("import-start-symbol/early-llama", 41, 296.038),
        ("import-refused/head-only", 41, 302.776),
        ("import-refused/extra-pad", 41, 296.038),
        ("import-refused/mistral", 41, 295.080),
        ("import-refused/compiled", 41, 296.038),
        ("import-refused/no-max-positions", 41, 311.730),
    ],
)
def test_an_import_has_transformers_score_and_keeps_it_through_an_export(cli, folder, tokens, nll):
    cli("import_model", SHARED / "cases" / folder, "m").ok()
    cli("export", "m", "hf").ok()
    cli("import_model", "hf", "again").ok()
    for model in ("m", "again"):
        row = cli("ppl", model, TEXT, "--json").json
        assert (row["tokens"], row["nll"]) == (tokens, pytest.approx(nll, abs=2e-3))


def test_a_config_that_is_wrong_about_the_start_is_not_believed_about_the_end(cli):
    copy("import-start-symbol/early-llama", tokenizer_config={"bos_token": None, "eos_token": None})
    row = cli("import_model", "source", "m", "--json").json
    assert (row["bos"], row["eos"]) == ("<s>", "</s>")


@pytest.mark.parametrize("window", [256, 255])
def test_a_sliding_window_is_the_context(cli, window):
    copy("import-refused/mistral", config={"sliding_window": window})
    result = cli("import_model", "source", "m").ok()
    assert hvdlm.load("m").module.config.max_len == window and ("sliding_window" in result.err) == (window < 256)


def test_a_head_that_differs_is_kept_though_the_config_says_tied(cli):
    copy("export-tokenizer/llama", config={"tie_word_embeddings": True})
    cli("import_model", "source", "m").ok()
    assert cli("ppl", "m", TEXT, "--json").json["nll"] == pytest.approx(296.038, abs=2e-3)


def test_the_names_of_wrappers_are_dropped_at_any_depth(cli):
    copy("export-tokenizer/llama")
    weights = {name: weight.clone() for name, weight in load_file("source/model.safetensors").items()}
    wrapped = {"module." + name.replace(".0.", ".0._orig_mod."): weight for name, weight in weights.items()}
    save_file(wrapped, "source/model.safetensors", {"format": "pt"})
    cli("import_model", "source", "m").ok()
    assert cli("ppl", "m", TEXT, "--json").json["nll"] == pytest.approx(296.038, abs=2e-3)


def test_text_is_split_as_the_tokenizer_class_does(cli):
    """Qwen2's class composes accents, which the folder's tokenizer.json does not."""
    copy("import-start-symbol/distilled")
    cli("import_model", "source", "m").ok()
    text = "the cafe\u0301 (the baker's) opens"
    assert hvdlm.load("m").score([text]) == pytest.approx([their_score("source", text)], abs=1e-3)


def test_a_class_that_loses_text_is_refused(cli):
    copy("export-tokenizer/llama", tokenizer_config={"tokenizer_class": "GPT2Tokenizer"})
    cli("import_model", "source", "m").refused("GPT2Tokenizer", "tokenizer.json")
    assert not Path("m").exists()


def test_an_export_keeps_the_normalizer_where_qwen2s_class_would_drop_it(cli):
    cli("import_model", SHARED / "cases/export-tokenizer/qwen2-chat", "m", "--normalize", "lower").ok()
    cli("export", "m", "hf").ok()
    assert AutoTokenizer.from_pretrained("hf")("THE BAKER").input_ids == [310, 257, 301, 262]


def test_an_export_keeps_line_ends_and_indents(cli):
    cli("import_model", SHARED / "cases/export-tokenizer/llama", "m").ok()
    cli("export", "m", "hf").ok()
    assert AutoTokenizer.from_pretrained("hf")("a\n    b").input_ids == [1, 319, 13, 281, 281, 281, 285]


@pytest.mark.parametrize("in_own_file", [False, True])
def test_a_chat_template_survives_fine_tuning(cli, in_own_file):
    copy("export-tokenizer/qwen2-chat", generation_config={"eos_token_id": 312, "do_sample": True, "top_k": 7})
    if in_own_file:
        Path("source/chat_template.jinja").write_text("{{ messages[0].content }}\r\n{{ eos_token }}\n")
    source = AutoTokenizer.from_pretrained("source")
    cli("import_model", "source", "m").ok()
    cli("dump", SHARED / "cases/export-tokenizer/train.txt", "t.h5", "--tokenizer", "m", "--workers", 1).ok()
    cli("train", "init_from=m", "data.train=t.h5", "run_dir=run", "log.tensorboard=false").ok()
    cli("export", "run", "hf").ok()
    cli("export", "run", "hf", "--force", "--dtype", "fp32").ok()
    exported, generation = AutoTokenizer.from_pretrained("hf"), GenerationConfig.from_pretrained("hf")
    assert exported.apply_chat_template(TURN, tokenize=False) == source.apply_chat_template(TURN, tokenize=False)
    assert (exported.eos_token, generation.eos_token_id, generation.top_k) == ("<|im_end|>", [312, 310], 7)
    assert exported("a\nb").input_ids == [310, *source("a\nb").input_ids]
    text = "THE Baker, [NOISE] waits!"
    assert hvdlm.load("run").score([text]) == pytest.approx([their_score("hf", text)], abs=1e-3)


def test_an_export_that_transformers_saved_again_keeps_its_symbols_and_its_reading(cli):
    cli("import_model", SHARED / "cases/export-tokenizer/qwen2-chat", "m", "--normalize", "lower", "--eos", ".").ok()
    cli("export", "m", "hf").ok()
    for auto in (AutoTokenizer, AutoModelForCausalLM):
        auto.from_pretrained("hf").save_pretrained("saved")
    cli("import_model", "saved", "again").ok()
    assert hvdlm.load("again").score(["THE BAKER"]) == pytest.approx(hvdlm.load("m").score(["the baker"]), abs=1e-4)
