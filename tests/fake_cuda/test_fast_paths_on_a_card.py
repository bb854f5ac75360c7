"""How a start chooses FlexAttention, whole blocks and a CUDA graph, and what a step then launches."""

import json
import re
import sys
from pathlib import Path

import pytest

from hvdlm.model.kernels import flex as flex_module
from hvdlm.training import backprop, cuda_graph
from tests.fake_cuda.card import H100, T4
from tests.fake_cuda.jobs import SHAPE, train_without_waiting
from tests.support import ROOT, shell

pytestmark = pytest.mark.slow


def three_steps(card, words, name, flex=True):
    """Returns the steps and the log."""
    steps = train_without_waiting(card, [*words, *SHAPE, "train.stop_after_steps=3", f"run_dir={name}"], flex)
    return steps, Path(name, "train.log").read_text()


def replays(steps):
    return [step["launches"].count("replay") for step in steps]


def count_launches(card, words):
    steps, log = three_steps(card, words, "run")
    assert "inside whole compiled blocks" in log and "A CUDA graph is used" in log
    assert replays(steps) == [2] * 3
    assert all(len(step["launches"]) <= 8 and step["copied"] < 25 * 256 for step in steps), steps

    steps, _ = three_steps(card, [*words, "model.family=plus", "optim.name=sgd"], "plus")
    assert replays(steps) == [2] * 3
    assert max(len(step["launches"]) for step in steps) <= 8 + 3, "a table adds its rate, and two for its rows"


def test_a_small_models_step_is_two_graphs_and_a_few_copies(on, data):
    assert "warning" not in on(H100, count_launches, data.words).err


def count_compilations(card, words, teacher):
    def with_attention():
        return sum("flex_attention" in graph.code for graph in card.graphs)

    three_steps(card, words, "run")
    assert with_attention() == 1

    # The teacher's whole blocks, and its other heads alone. The model's blocks are compiled already.
    three_steps(card, [*words, f"train.teacher={teacher}"], "taught")
    assert with_attention() == 3


def test_flex_attention_is_compiled_alone_only_for_heads_that_the_trial_cannot_check(on, data, run):
    assert "warning" not in on(H100, count_compilations, data.words, run).err


def lose_the_timing(card, words):
    card.costs["replay"] = 1e6
    steps, log = three_steps(card, words, "graph")
    assert "A CUDA graph is not used" in log and replays(steps) == [0] * 3
    steps, _ = three_steps(card, [*words, "train.cuda_graphs=true"], "asked")
    assert replays(steps) == [2] * 3


def test_a_graph_that_is_slower_is_not_taken(on, data):
    assert "warning" not in on(H100, lose_the_timing, data.words).err


def fail_the_checks(card, words):
    def differs(found, expected, tolerance, problem):
        raise ArithmeticError(problem)

    card.capture_fails = True
    steps, log = three_steps(card, words, "capture")
    assert card.stream == "default" and replays(steps) == [0] * 3
    assert "A CUDA graph does not work" in log and "during capture" in log

    card.capture_fails, cuda_graph.require_close = False, differs
    steps, log = three_steps(card, words, "update")
    assert "its update differs" in log and replays(steps) == [0] * 3

    flex_module.require_close = differs
    steps, log = three_steps(card, [*words, "model.dropout=0.1"], "attention", flex=False)
    assert "FlexAttention does not work" in log and "differ from plain" in log
    assert all(packed.static for step in steps for packed in step["passes"])

    flex_module.require_close, backprop.require_close = lambda *arguments: None, differs
    steps, log = three_steps(card, words, "blocks", flex=False)
    assert "Compiling whole blocks does not work" in log and log.count("its gradients differ") == 2
    assert not any(packed.static for step in steps for packed in step["passes"])


def test_a_path_that_fails_its_check_falls_back_with_the_reason(on, data):
    on(H100, fail_the_checks, data.words)


def fail_to_link(card, words):
    def compiler(graph, inputs):
        raise RuntimeError("/usr/bin/ld: cannot find -lcuda")

    card.compiler = compiler
    three_steps(card, words, "run", flex=False)


def test_a_compiler_that_fails_costs_only_speed_and_its_needs_are_named(on, data):
    assert "libcuda.so.1" in on(H100, fail_to_link, data.words).err


def train_on_an_old_card(card, words):
    steps, log = three_steps(card, words, "run", flex=False)
    assert "needs an Ampere card" in log
    assert "flex_attention" not in card.launches and replays(steps) == [0] * 3


def test_flex_attention_is_not_tried_below_ampere(on, data):
    assert "warning" not in on(T4, train_on_an_old_card, data.words).err


def count_casts(card, words):
    steps, log = three_steps(card, [*words, "train.micro_batch_tokens=128"], "run")
    assert "A CUDA graph is used" in log
    assert replays(steps) == [sum(each.static for each in step["passes"]) + 1 for step in steps]
    assert all(len(step["passes"]) > 1 and step["launches"].count("aten::_foreach_copy_") == 1 for step in steps)


def test_weights_are_cast_once_for_all_passes_of_a_step(on, data):
    on(H100, count_casts, data.words)


@pytest.mark.parametrize("card", ["RTX3090", "H100"])
def test_the_kernels_compile_for_each_card_and_fit_its_shared_memory(guard, card):
    command = [sys.executable, "-m", "tests.fake_cuda.kernels", card, "--head-dim", 128, "--guard", guard]
    figures = json.loads(shell(*command, cwd=ROOT, timeout=900).ok().out)
    attention = [size for name, size in figures["shared"].items() if name.startswith("triton_tem")]
    assert len(attention) == 2 and min(attention) > 0
    assert max(figures["shared"].values()) <= figures["limit"]


def test_the_element_wise_kernels_move_few_bytes_in_whole_vectors(guard, tmp_path):
    from tests.fake_cuda import inductor  # slow to import

    command = [sys.executable, "-m", "tools.bench.traffic", "--guard", guard, "--sources", tmp_path]
    step = json.loads(shell(*command, cwd=ROOT, timeout=900).ok().out.splitlines()[-1])
    assert 20 < step["blocks"] <= 36
    for source in ((tmp_path / name).read_text() for name in ("0.py", "1.py")):
        assert "SPARSE_Q_BLOCK_SIZE : tl.constexpr = 64" in source
        rotary = [code for name, code in inductor.kernels(source).items() if "shift" in name]
        indices = [index for code in rotary for index in re.findall(r"tl\.load\(\w+ \+ \((.*?)\), ", code)]
        assert indices and not [index for index in indices if re.search(r"\*r0_|r0_\d+ (//|%)", index)]
