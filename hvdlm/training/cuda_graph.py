"""A whole pass as one CUDA graph, for models so small that launching kernels takes longer than running them."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hvdlm.model.kernels.varlen import Varlen
from hvdlm.model.transformer import Transformer
from hvdlm.training.packed import Packed

_SHORTEST_MEAN = 4  # tokens a sentence; a batch of shorter ones does not fit the graph
_WARM_UPS = 3


class RecordedPass:
    """A graph reads and writes fixed places, so each batch is copied into those of the first."""

    def __init__(
        self, model: Transformer, run: Callable[[Packed, Tensor], Tensor], first: Packed, scale: Tensor
    ) -> None:
        if not isinstance(first.attention, Varlen):
            raise NotImplementedError("it needs a GPU with variable-length attention")
        self._model = model
        # Their gradients have passed through all others. In a new model, only the block has seen an attention.
        self._deepest = [model.embedding.weight, *model.blocks[0].parameters()]
        self._scale = scale
        self._bounds = first.attention.bounds.new_empty(len(first) // _SHORTEST_MEAN + 2)
        self._static = replace(first, attention=Varlen(self._bounds, model.config.max_len))
        self._graph = torch.cuda.CUDAGraph()
        self._fill(first, scale)

        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # This also restores the current stream after a failed capture, which `torch.cuda.graph` does not.
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UPS):
                expected = self._gradient_of(lambda: run(self._static, scale))
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._loss = run(self._static, scale)
        torch.cuda.current_stream().wait_stream(stream)
        if not (self._gradient_of(self._graph.replay) - expected).norm() < 0.05 * expected.norm():
            raise ArithmeticError("its gradients differ from those without it")

    def fits(self, packed: Packed) -> bool:
        assert isinstance(packed.attention, Varlen)
        return len(packed) == len(self._static) and len(packed.attention.bounds) <= len(self._bounds)

    def replay(self, packed: Packed, scale: Tensor) -> Tensor:
        self._fill(packed, scale)
        self._graph.replay()
        return self._loss.clone()

    def _fill(self, packed: Packed, scale: Tensor) -> None:
        assert isinstance(packed.attention, Varlen)
        self._static.inputs.copy_(packed.inputs)
        self._static.positions.copy_(packed.positions)
        self._static.targets.copy_(packed.targets)
        self._scale.copy_(scale)
        self._bounds.fill_(len(packed))  # the spare sequences are empty
        self._bounds[: len(packed.attention.bounds)] = packed.attention.bounds

    def _gradient_of(self, run: Callable[[], object]) -> Tensor:
        self._model.zero_grad(set_to_none=False)
        torch.manual_seed(0)
        run()
        return torch.cat([weight.grad.flatten() for weight in self._deepest if weight.grad is not None])
