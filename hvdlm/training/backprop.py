"""One rank's forward and backward passes, by the fastest means that work on its device."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hvdlm.config import TrainConfig
from hvdlm.data.batches import Batch, even_lengths, made_up
from hvdlm.errors import UserError
from hvdlm.model.attention import Grouped, Move, Varlen, choose_kernel, positions_of
from hvdlm.model.linear import padding_rows
from hvdlm.model.loss import IGNORE, backpropagate, softmax_gradient
from hvdlm.model.transformer import Kernels, Transformer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Packed:
    """A batch as tensors. `rows` is [3, tokens]: inputs, positions and targets."""

    rows: Tensor
    attention: Grouped | Varlen

    def moved(self, move: Move) -> "Packed":
        return Packed(move(self.rows), self.attention.moved(move))


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        if dtype == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16; set train.precision=auto")
        return dtype
    if device.type != "cuda":
        return torch.float32
    capability = torch.cuda.get_device_capability(device)
    return torch.bfloat16 if capability >= (8, 0) else torch.float16 if capability >= (7, 0) else torch.float32


def static_size(batch_tokens: int, share: float, cap: int | None) -> int:
    """The one size that is compiled: this rank's part of a step, or an equal part of that under `cap`."""
    tokens = batch_tokens if share == 1 else batch_tokens * share + 8  # headroom: parts are never quite equal
    if cap:
        tokens /= math.ceil(batch_tokens * share / cap)
    return min(math.ceil(tokens / 8) * 8, cap or batch_tokens + 8)


class Backprop:
    """Compiled code has a single static size. A batch that fills over half of it is padded; others run eagerly."""

    def __init__(self, model: Transformer, config: TrainConfig, dtype: torch.dtype, share: float) -> None:
        self.model, self.dtype, self.device = model, dtype, model.output_weight.device
        self._plan = choose_kernel(self.device, dtype, model.config.dim // model.config.heads)
        self._eager = Kernels(recompute=config.activation_checkpointing), softmax_gradient
        self._fast = self._eager
        self._graph: Callable[[Packed, Tensor], Tensor | None] | None = None
        self._static: int | None = None
        size = static_size(config.batch_tokens, share, config.micro_batch_tokens)
        if self.device.type == "cuda" if config.compile is None else config.compile:
            self._try("compilation", self._compile, size)
        if config.cuda_graphs:
            self._try("a CUDA graph", self._capture, size)
        #: The most tokens in one pass.
        self.capacity = self._static or config.micro_batch_tokens

    def pack(self, batch: Batch) -> Packed:
        """The host's part of the work, which the prefetching thread does."""
        lengths, tokens = batch.lengths, len(batch.inputs)
        if self._static and self._static / 2 < tokens <= self._static:
            padding = self._static - tokens
        else:
            padding = padding_rows(tokens, self.device)
        if padding:
            lengths = np.concatenate([lengths, even_lengths(padding, int(lengths.max()))])
        rows = np.zeros((3, tokens + padding), np.int64)
        rows[0, :tokens], rows[1], rows[2, :tokens] = batch.inputs, positions_of(lengths), batch.targets
        rows[2, tokens:] = IGNORE
        packed = Packed(torch.from_numpy(rows), self._plan(lengths))
        if self.device.type != "cuda":
            return packed
        with torch.cuda.device(self.device):  # a new thread starts on GPU 0
            return packed.moved(Tensor.pin_memory)

    def __call__(self, packed: Packed, scale: Tensor) -> Tensor:
        """Add `scale` times the gradients of the summed loss, and return that sum."""
        packed = packed.moved(lambda tensor: tensor.to(self.device, non_blocking=True))
        if self._graph and (loss := self._graph(packed, scale)) is not None:
            return loss
        return self._run(packed, scale)

    def _run(self, packed: Packed, scale: Tensor) -> Tensor:
        inputs, positions, targets = packed.rows
        kernels, gradient = self._fast if len(inputs) == self._static else self._eager
        with torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False):
            hidden = self.model(inputs, positions, packed.attention, kernels)
        weight, bias = self.model.output_weight, self.model.output_bias
        return backpropagate(hidden, weight, bias, targets, scale, self.dtype, gradient)

    def _try(self, what: str, attempt: Callable[[Packed, Tensor], None], size: int) -> None:
        """Set a fast path up on a made-up batch, so that its failure costs speed and not the run."""
        before = self._fast, self._graph, self._static
        batch = made_up(size, min(64, self.model.config.max_len), self.model.vocab_size)
        try:
            self._static = size
            attempt(self.pack(batch).moved(lambda t: t.to(self.device)), torch.full((), 1 / size, device=self.device))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._fast, self._graph, self._static = before
            log.warning(
                "%s does not work here, so training goes on without it (%.200s)", what, " ".join(str(error).split())
            )
        self.model.zero_grad(set_to_none=False)

    def _compile(self, packed: Packed, scale: Tensor) -> None:
        log.info("Compiling the model for %d tokens a pass", self._static)
        self._fast = self._eager[0].compiled(), torch.compile(softmax_gradient, dynamic=False)
        if not self._run(packed, scale).isfinite():
            raise ArithmeticError("its loss is not finite")

    def _capture(self, packed: Packed, scale: Tensor) -> None:
        """Record a whole pass, for models so small that launching kernels takes longer than running them."""
        if not isinstance(packed.attention, Varlen):
            raise NotImplementedError("it needs a GPU with variable-length attention")
        rows, weight = packed.rows, self.model.embedding.weight
        bounds = packed.attention.bounds.new_empty(rows.shape[1] // 4 + 2)  # room for sentences of four tokens
        static, graph = Packed(rows, Varlen(bounds, self.model.config.max_len)), torch.cuda.CUDAGraph()

        def fill(batch: Packed, factor: Tensor) -> bool:
            assert isinstance(batch.attention, Varlen)
            if fits := batch.rows.shape == rows.shape and len(batch.attention.bounds) <= len(bounds):
                rows.copy_(batch.rows)
                scale.copy_(factor)
                bounds.fill_(rows.shape[1])[: len(batch.attention.bounds)] = batch.attention.bounds
            return fits

        def gradient_of(run: Callable[[], object]) -> Tensor:
            self.model.zero_grad(set_to_none=False)
            torch.manual_seed(0)
            run()
            assert weight.grad is not None
            return weight.grad.clone()

        fill(packed, scale)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                expected = gradient_of(lambda: self._run(static, scale))
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            loss = self._run(static, scale)
        if not (gradient_of(graph.replay) - expected).norm() < 0.05 * expected.norm():
            raise ArithmeticError("its gradients differ from those without it")

        def replay(batch: Packed, factor: Tensor) -> Tensor | None:
            if not fill(batch, factor):
                return None
            graph.replay()
            return loss.clone()

        self._graph = replay
