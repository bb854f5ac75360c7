"""One rank's forward and backward pass, by the fastest means that work on its device."""

import functools
import logging
import math
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdlm.cluster import threads
from hvdlm.config import TrainConfig
from hvdlm.data.batches import Batch, made_up
from hvdlm.model.kernels.attention import Lengths, Planner
from hvdlm.model.kernels.choice import choose_attention
from hvdlm.model.kernels.linear import padding_rows
from hvdlm.model.kernels.loss import Loss, SoftmaxGradient, gradient_of, softmax_gradient
from hvdlm.model.kernels.varlen import Varlen
from hvdlm.model.transformer import Transformer, eagerly
from hvdlm.training.arithmetic import Arithmetic
from hvdlm.training.cuda_graph import RecordedPass
from hvdlm.training.packed import Packed
from hvdlm.training.teachers import Teachers, blend

log = logging.getLogger(__name__)

_HEADROOM = 8  # tokens: ranks' shares are never quite equal, and passes never quite full
_COMPILER_NEEDS = {
    "cpu": "It needs a C++ compiler and Python's headers (python3-dev)",
    "cuda": "Triton needs a C compiler, Python's headers (python3-dev) and the driver's libcuda.so.1, "
    "in older releases also by the name libcuda.so: TRITON_LIBCUDA_PATH names a folder that has both",
}


class _Code(NamedTuple):
    #: Calls each half of a block.
    run: Callable[..., Any]
    softmax_gradient: SoftmaxGradient
    blend: Callable[..., Tensor]


class Backprop:
    """It starts eager. Compiled code has a single static size: a batch that fills over half of that is padded."""

    def __init__(
        self,
        model: Transformer,
        config: TrainConfig,
        arithmetic: Arithmetic,
        loss: Loss | None = None,
        teachers: Teachers | None = None,
    ) -> None:
        self.model = model
        self.arithmetic = arithmetic
        #: The most tokens that a pass may have.
        self.cap = config.pass_cap
        self._config = config
        self._device = model.device
        self._teachers = teachers or Teachers()
        self._eager = _Code(eagerly, gradient_of(loss, model.vocab_size) if loss else softmax_gradient, blend)
        self._fast = self._eager
        self._graph: RecordedPass | None = None
        self._static: int | None = None
        self._plan = self._choose_attention(None)

    def speed_up(self, fraction: float = 1, lengths: Lengths | None = None) -> None:
        """`fraction` is this rank's part of a step's tokens, and `lengths` are those of a real step's sequences."""
        size = static_size(self._config.batch_tokens, fraction, self.cap)
        if lengths is not None and not self._config.cuda_graphs:  # a graph holds only variable-length attention
            sample = _one_pass_of(lengths, size)
            self._plan = self._choose_attention(sample)
        if self.arithmetic.compile:
            self._try("compilation", self._compile, size, _COMPILER_NEEDS[self._device.type])
        if self._config.cuda_graphs:
            self._try("a CUDA graph", self._record, size, "Set train.cuda_graphs=false")

    def _choose_attention(self, sample: Lengths | None) -> Planner:
        """The teachers read the same passes, so the model that the fewest kernels serve decides."""
        dtype, shapes = self.arithmetic.dtype, [model.config for model in [self.model, *self._teachers.models]]
        shape = min(shapes, key=lambda shape: Varlen.serves(self._device, dtype, shape.head_width))
        return choose_attention(shape, self._device, dtype, sample)

    @property
    def capacity(self) -> int | None:
        """The tokens that a pass is filled up to."""
        return self._static or self.cap

    def expect(self, fraction: float) -> None:
        """This rank's part of the steps that are packed from now on. Another size is compiled when it first runs."""
        if self.compiled:
            self._static = static_size(self._config.batch_tokens, fraction, self.cap)

    @property
    def compiled(self) -> bool:
        return self._fast is not self._eager

    def __call__(self, packed: Packed, scale: Tensor) -> Tensor:
        """Add `scale` times the gradients of the summed loss, and return that sum."""
        threads.adjust()
        packed = packed.moved(lambda tensor: tensor.to(self._device, non_blocking=True))
        if self._graph and self._graph.fits(packed):
            return self._graph.replay(packed, scale)
        return self._forward_and_backward(packed, scale)

    def _forward_and_backward(self, packed: Packed, scale: Tensor) -> Tensor:
        dtype = self.arithmetic.dtype
        code = self._fast if packed.static else self._eager
        recompute = self._config.activation_checkpointing
        with torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            correction = self._teachers.correction(packed, scale, dtype, code.run, code.blend)
            hidden = self.model(packed.inputs, packed.positions, packed.attention, code.run, recompute)
        loss = self.model.head.summed_loss(hidden, packed.targets, scale, dtype, code.softmax_gradient, correction)
        loss.backward()
        return loss.detach()

    def pack(self, batch: Batch) -> Packed:
        """The host's part of the work, which the prefetching thread does."""
        tokens = len(batch.inputs)
        if self._static and self._static / 2 < tokens <= self._static:
            padding = self._static - tokens
        else:
            padding = padding_rows(tokens, self._device)
        packed = Packed.of(batch, padding, self._plan, static=tokens + padding == self._static)
        if self._device.type != "cuda":
            return packed
        with torch.cuda.device(self._device):  # a new thread starts on GPU 0
            return packed.moved(Tensor.pin_memory)

    def trial(self, tokens: int, run: Callable[[Packed, Tensor], object] | None = None) -> None:
        """Make a pass over made-up sentences, or `run` something else on them, and leave no gradients."""
        batch = made_up(tokens, min(64, self.model.config.max_len), self.model.vocab_size)
        try:
            packed = self.pack(batch).moved(lambda tensor: tensor.to(self._device))
            (run or self._forward_and_backward)(packed, torch.full((), 1 / tokens, device=self._device))
        finally:
            self.model.zero_grad(set_to_none=False)

    def _try(self, what: str, attempt: Callable[[Packed, Tensor], None], size: int, remedy: str) -> None:
        """Set a fast path up in a trial, so that its failure costs speed and not the run."""
        before = self._fast, self._static
        try:
            self._static = size
            self.trial(size, attempt)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._fast, self._static = before
            cause = " ".join(str(error).split())
            log.warning("%s does not work here, so training goes on without it (%.200s). %s", what, cause, remedy)

    def _compile(self, packed: Packed, scale: Tensor) -> None:
        log.info("Compiling the model for %d tokens per pass", len(packed))
        # Else the compiler builds and runs a program for each instruction set, which is a third of its time on a CPU.
        import_module("torch._inductor.config").cpp.vec_isa_ok = True
        compiled = functools.cache(functools.partial(torch.compile, dynamic=False))

        def run(method: Any, *arguments: Any) -> Any:
            return compiled(method.__func__)(method.__self__, *arguments)

        gradient = self._eager.softmax_gradient
        self._fast = _Code(run, compiled(gradient) if gradient is softmax_gradient else gradient, compiled(blend))
        if not self._forward_and_backward(packed, scale).isfinite():
            raise ArithmeticError("its loss is not finite")

    def _record(self, packed: Packed, scale: Tensor) -> None:
        self._graph = RecordedPass(self.model, self._forward_and_backward, packed, scale)


def _one_pass_of(lengths: Lengths, size: int) -> Lengths:
    return lengths[: max(1, int(lengths.cumsum().searchsorted(size, side="right")))]


def static_size(batch_tokens: int, fraction: float, cap: int | None) -> int:
    """The one size that is compiled: this rank's part of a step, or an equal part of that under `cap`."""
    if fraction == 1 and batch_tokens <= (cap or batch_tokens):
        tokens: float = batch_tokens  # one pass holds the whole step
    else:
        room = max(1, cap - _HEADROOM) if cap else math.inf
        passes = max(1, math.ceil(batch_tokens * fraction / room))
        tokens = batch_tokens * fraction / passes + _HEADROOM
    size = math.ceil(tokens / 8) * 8
    return min(size, cap or size)
