"""The number formats that a rank trains in, and whether it compiles."""

import logging
from dataclasses import dataclass, replace

import torch

from hvdlm.cluster.communicator import Communicator
from hvdlm.common.dtypes import DTYPES
from hvdlm.common.errors import UserError
from hvdlm.config.schema import Config, ModelConfig
from hvdlm.config.sizing.rules import CorpusSize
from hvdlm.model.kernels import linear
from hvdlm.runs.run_state import CpuChoice

log = logging.getLogger(__name__)

#: From this width on, a step is nearly all matrix products, and even a short run repays compiling.
_WIDE = 384
#: bf16 has not been timed below this width.
_NARROW = 128
#: In tokens times layers times channels. Compiled bf16 saves 100 ns on each, and compiling takes half a minute.
_WORTH_BF16 = 8e8
#: Compiled float32 saves 10 ns on each.
_WORTH_COMPILING = 5e9


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    compile: bool
    #: The rest is the same on all ranks, whose devices may differ.
    scale_loss: bool = False
    muon_dtype: torch.dtype = torch.float32
    #: The type in which sharded weights travel.
    gathered_dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.")


@dataclass(frozen=True)
class _Vote:
    scale_loss: bool
    muon_in_bf16: bool
    dtype: str


def cpu_has_bf16() -> bool:
    """Without the instructions, torch emulates it tens of times more slowly."""
    cpu: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return torch.backends.mkldnn.is_available() and bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16"))


def choose_for_cpu(model: ModelConfig, has_bf16: bool, tokens: int, ranks: int = 1, vocab_size: int = 0) -> CpuChoice:
    """For a new run of so many `tokens`. The precision does not depend on the ranks, as the result should not."""
    work = tokens * (model.layers * model.dim + vocab_size / 12)  # a block has 12 weights for each pair of channels
    if model.dim >= _WIDE:
        return CpuChoice(bf16=has_bf16, compile=has_bf16)
    if has_bf16 and model.dim >= _NARROW and work >= _WORTH_BF16:
        return CpuChoice(bf16=True, compile=True)
    # Compiled code cannot take oneDNN's products, which gain as much.
    return CpuChoice(compile=not linear.ONEDNN and work / ranks >= _WORTH_COMPILING)


def agree_on_cpu(config: Config, corpus: CorpusSize, comm: Communicator, ranks: int) -> CpuChoice:
    has_bf16 = all(comm.gather_json(cpu_has_bf16(), "bf16"))
    tokens, ids = round(config.train.epochs * corpus.tokens), config.train.softmax_ids(corpus.vocab_size)
    choice = choose_for_cpu(config.model, has_bf16, tokens, ranks, ids)
    if has_bf16 and config.train.budget_minutes:  # whatever its shape, such a run trains on more tokens so
        choice = CpuChoice(bf16=True, compile=True)
    return replace(choice, compile=False) if config.lora.rank else choice  # with adapters, it gains nothing


def choose_precision(config: Config, device: torch.device, cpu: CpuChoice) -> Precision:
    """For one rank alone."""
    setting, compiles = config.train.precision, config.train.compile
    if device.type == "cuda":
        muon_dtype = torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float32
        dtype = _on_gpu(setting, device)
        return Precision(dtype, compiles is not False, dtype == torch.float16, muon_dtype)
    if cpu.bf16 and not cpu_has_bf16():
        log.warning("this run began on a CPU with bf16 instructions, which this one lacks, so `auto` means float32")
        cpu = CpuChoice()
    usual = torch.bfloat16 if cpu.bf16 else torch.float32
    dtype = DTYPES.get(setting, usual)
    fast_bf16 = cpu.bf16 and dtype == torch.bfloat16
    if compiles is None:
        compiles = cpu.compile and dtype == usual
    return Precision(dtype, compiles, dtype == torch.float16, torch.bfloat16 if fast_bf16 else torch.float32)


def agree_on_precision(config: Config, device: torch.device, cpu: CpuChoice, comm: Communicator) -> Precision:
    """Gradients that are summed must share one scale, and weights that are replicated one way of updating."""
    with comm.together():
        mine = choose_precision(config, device, cpu)
    votes = comm.gather_records(_Vote(mine.scale_loss, mine.muon_dtype == torch.bfloat16, str(mine)), "precision")
    muon_dtype = torch.bfloat16 if all(vote.muon_in_bf16 for vote in votes) else torch.float32
    gathered_dtype = mine.dtype if all(vote.dtype == str(mine) for vote in votes) else torch.float32
    scale_loss = any(vote.scale_loss for vote in votes)
    return replace(mine, scale_loss=scale_loss, muon_dtype=muon_dtype, gathered_dtype=gathered_dtype)


def _on_gpu(setting: str, device: torch.device) -> torch.dtype:
    capability = torch.cuda.get_device_capability(device)
    if setting == "bf16" and capability < (8, 0):
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16; set train.precision=auto")
    if setting != "auto":
        return DTYPES[setting]
    if capability >= (8, 0):
        return torch.bfloat16
    return torch.float16 if capability >= (7, 0) else torch.float32
