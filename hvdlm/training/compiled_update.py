"""Compiling Muon's element-wise chain on a GPU, where a large model's update is limited by the memory's speed.

AdamW and SGD need none, since torch has a fused kernel for each.
"""

import torch
from torch import Tensor

from hvdlm.cluster.communicator import Communicator
from hvdlm.config.schema import Config
from hvdlm.model.kernels.trials import falling_back, require_close
from hvdlm.optim.muon import LookAhead, look_ahead
from hvdlm.optim.optimizer import Optimizer

#: The weights for which the kernel saves an H100 a third of a millisecond. With fewer, compiling it does not pay.
_WORTH_COMPILING = 1 << 25
_TRIAL_SIZE = 1 << 20


@torch.no_grad()
def compile_update(config: Config, optimizer: Optimizer, comm: Communicator, device: torch.device) -> None:
    """All ranks take it or none does, since it rounds differently and their weights must stay the same."""
    if config.optim.name != "muon" or config.train.compile is False:
        return
    stacks = optimizer.muon_stacks
    chosen: LookAhead = look_ahead
    if device.type == "cuda" and sum(stack.size for stack in stacks) >= _WORTH_COMPILING:
        chosen = compiled_look_ahead(config.optim.momentum or 0.0, device)
    if all(comm.gather_json(chosen is not look_ahead or not stacks, "compiled update")):
        for stack in stacks:
            stack.look_ahead = chosen


def compiled_look_ahead(beta: float, device: torch.device) -> LookAhead:
    """One kernel for stacks of any size, or the eager function if that fails its check."""
    with falling_back("Compiling Muon's momentum"):
        compiled = torch.compile(look_ahead, fullgraph=True)
        drawn = torch.randn(2, _TRIAL_SIZE, generator=torch.Generator().manual_seed(0))
        drawn[0, 0] = torch.nan  # as in a step that overflows
        divisor = torch.full((), 3.0, device=device)

        def arguments(is_finite: bool) -> tuple[Tensor, Tensor, Tensor, Tensor, float]:
            grad, momentum = (values.to(device, copy=True) for values in drawn)
            for tensor in (grad, momentum):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
            return grad, momentum, divisor, torch.full((), is_finite, device=device), beta

        for is_finite in (False, True):
            found, expected = arguments(is_finite), arguments(is_finite)
            compiled(*found)
            look_ahead(*expected)
            for ours, eager in zip(found[:2], expected[:2], strict=True):
                require_close(ours, eager, 1e-5, "its results differ from those without it")
        return compiled
    return look_ahead
