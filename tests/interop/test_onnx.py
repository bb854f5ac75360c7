from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import hvdlm


@pytest.mark.slow
@pytest.mark.parametrize("model", ["run", "plus_run"])
def test_sherpas_inputs_give_our_scores(cli, data, model, request):
    run = request.getfixturevalue(model)
    lm = hvdlm.load(run)
    pieces = ["<blk>", "<sos/eos>", "<unk>", *reversed(lm.pieces[3:]), "#0"]
    Path("tokens.txt").write_text("".join(f"{piece} {i}\n" for i, piece in enumerate(pieces)))
    assert not cli("export", run, "lm.onnx", "--format", "onnx", "--tokens", "tokens.txt").ok().err
    graph = Path("lm.onnx").read_bytes()
    assert not any(str(Path(module.__file__).parent).encode() in graph for module in (hvdlm, torch))
    session = onnxruntime.InferenceSession("lm.onnx")
    for lines in ([*data.lines[:6], ""], [""], ["", ""], ["the"]):
        rows = [[pieces.index(lm.pieces[i]) for i in lm.encode(line)] for line in lines]
        lengths = np.array([len(row) for row in rows], np.int64)
        x = np.array([row + [0] * (lengths.max() - len(row)) for row in rows], np.int64)
        (nll,) = session.run(["nll"], {"x": x, "x_lens": lengths})
        assert nll.dtype == np.float32 and (-nll).tolist() == pytest.approx(lm.score(lines), abs=1e-3)
