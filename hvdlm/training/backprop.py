"""One rank's forward and backward pass, by the fastest means that work on its device."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdlm.cluster import threads
from hvdlm.common.lengths import Lengths
from hvdlm.config.schema import TrainConfig
from hvdlm.data.batches import Batch, made_up
from hvdlm.model.kernels.attention import group_slack
from hvdlm.model.kernels.flex import BLOCK, CHECKED_LENGTH, cut_to, flex_serves, mask_block
from hvdlm.model.kernels.linear import padding_rows
from hvdlm.model.kernels.loss import IGNORE, Loss, SoftmaxGradient, gradient_of, softmax_gradient, summed_loss
from hvdlm.model.kernels.sampled import SampledSoftmax
from hvdlm.model.kernels.trials import falling_back, require_close
from hvdlm.model.layers import CastWeights
from hvdlm.model.lora import Adapter
from hvdlm.model.transformer import Transformer, eagerly
from hvdlm.optim.parameters import Parameters
from hvdlm.training.distillation import Teachers, blend
from hvdlm.training.micro_batch import MicroBatch
from hvdlm.training.mixed_precision import Precision

log = logging.getLogger(__name__)

_HEADROOM = 8  # tokens: ranks' shares are never quite equal, and passes never quite full
_COMPILER_NEEDS = {
    "cpu": "It needs a C++ compiler and Python's headers (python3-dev)",
    "cuda": "Triton needs a C compiler, Python's headers (python3-dev) and the driver's libcuda.so.1, "
    "in older releases also by the name libcuda.so: TRITON_LIBCUDA_PATH names a folder that has both",
}
#: How far the compiled gradient of each weight may be from the eager one, as a share of its norm.
_TOLERANCE = 0.1
#: Fewer elements, as in a shard of a gain, may all be near zero by chance, and then show only their rounding.
_FEWEST_TO_COMPARE = 8


class _Code(NamedTuple):
    #: Calls a method of a block.
    run: Callable[..., Any]
    softmax_gradient: SoftmaxGradient
    blend: Callable[..., Tensor]
    #: Whether it has FlexAttention, and with that whole blocks. Else a block's halves surround the grouped attention.
    flex: bool = False


class Backprop:
    """It starts eager. Compiled code has a single static size: a batch that fills over half of that is padded."""

    def __init__(
        self,
        model: Transformer,
        config: TrainConfig,
        precision: Precision,
        loss: Loss | None = None,
        teachers: Teachers | None = None,
        parameters: Parameters | None = None,
        context: int = 0,
    ) -> None:
        """Passages of up to `context` tokens divide less evenly than sentences do."""
        self.model = model
        self._stored_names = set(model.state_dict())
        self.precision = precision
        #: The most tokens that a pass may have.
        self.cap = config.pass_cap
        #: The tokens of the largest pass that was tried or reckoned to fit the memory. Evaluation takes no more.
        self.known_to_fit = config.pass_cap
        #: While there is one, it takes the place of the whole softmax.
        self.sampled: SampledSoftmax | None = None
        self._config = config
        self._device = model.device
        self._headroom = max(_HEADROOM, context // 4)
        self._teachers = teachers or Teachers()
        self._eager = _Code(eagerly, gradient_of(loss, model.vocab_size) if loss else softmax_gradient, blend)
        self._fast = self._eager
        self._alone = parameters.alone if parameters else nullcontext
        self._is_sharded = bool(parameters and parameters.are_sharded)
        self._cast = CastWeights(model)
        self._static: int | None = None
        self._mask_block = BLOCK

    @property
    def capacity(self) -> int | None:
        """The tokens that a pass is filled up to."""
        return self._static or self.cap

    @property
    def compiled(self) -> bool:
        return self._fast is not self._eager

    @property
    def uses_flex(self) -> bool:
        return self._fast.flex

    def expect(self, fraction: float) -> None:
        """This rank's part of the steps that are packed from now on. Another size is compiled when it first runs."""
        if self.compiled:
            self._static = static_size(self._config.batch_tokens, fraction, self.cap, self._headroom)

    def begin_step(self) -> None:
        """The weights may have changed since the last pass."""
        self._cast.refresh()

    def __call__(self, micro_batch: MicroBatch, scale: Tensor) -> Tensor:
        """Add `scale` times the gradients of the summed loss, and return that sum."""
        threads.adjust()
        micro_batch = micro_batch.moved(lambda tensor: tensor.to(self._device, non_blocking=True))
        dtype = self.precision.dtype
        code = self._fast if micro_batch.static else self._eager
        attention = micro_batch.attention()
        recompute = self._config.activation_checkpointing
        with torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            correction = self._teachers.correction(micro_batch, attention, scale, dtype, code.run, code.blend)
            hidden = self.model(micro_batch.inputs, micro_batch.positions, attention, code.run, recompute)
        head = self.model.head
        terms = hidden, head.matrix, head.bias, micro_batch.targets, scale, dtype, code.softmax_gradient
        loss = self.sampled.summed_loss(*terms) if self.sampled else summed_loss(*terms, correction)
        loss.backward()
        return loss.detach()

    def idle(self, scale: Tensor) -> None:
        """A pass that adds nothing to the gradients."""
        batch = made_up(1, 1, self.model.vocab_size)
        self(self.pack(replace(batch, targets=np.full(1, IGNORE))), scale)

    def pack(self, batch: Batch) -> MicroBatch:
        """The host's part of the work, which the prefetching thread does."""
        tokens = len(batch.inputs)
        if self._static and self._static / 2 < tokens <= self._static:
            padding = self._static - tokens
        else:
            padding = padding_rows(tokens, self._device)
        static = tokens + padding == self._static
        slack = None if static and self._fast.flex else group_slack(self._device)
        micro_batch = MicroBatch.of(batch, padding, slack, static, self._mask_block)
        if sentences := self._teachers.sentences_of(batch):
            by_sentence = MicroBatch.of(sentences, padding, slack, static, self._mask_block)
            micro_batch = replace(micro_batch, by_sentence=by_sentence)
        if self._device.type != "cuda":
            return micro_batch
        with torch.cuda.device(self._device):  # a new thread starts on GPU 0
            return micro_batch.moved(Tensor.pin_memory)

    def made_up(self, tokens: int, longest: int = 64) -> MicroBatch:
        return self.pack(made_up(tokens, min(longest, self.model.config.max_len), self.model.vocab_size))

    def trial(self, tokens: int, longest: int = 64, gradients_of: Sequence[Tensor] = ()) -> list[Tensor]:
        """Make a pass over made-up sentences, and leave no trace. Returns copies of the gradients asked for."""
        self.model.zero_grad(set_to_none=False)  # a step before it has left its own
        buffers = {name: buffer.clone() for name, buffer in self.stored_buffers.items()}
        try:
            scale = (256 if self.precision.scale_loss else 1) / tokens  # in fp16, they would vanish otherwise
            with self._alone():
                self(self.made_up(tokens, longest), torch.full((), scale, device=self._device))
            return [_local(weight.grad).clone() for weight in gradients_of if weight.grad is not None]
        finally:
            self.model.zero_grad(set_to_none=False)
            for name, buffer in self.stored_buffers.items():
                buffer.copy_(buffers[name])

    @property
    def stored_buffers(self) -> dict[str, Tensor]:
        """Those that a checkpoint holds. A user's block may count or average in them."""
        return {name: buffer for name, buffer in self.model.named_buffers() if name in self._stored_names}

    @property
    def cast_bytes(self) -> int:
        """What `speed_up` keeps for the weights in 16 bits. Unless it recomputes, a pass holds such copies anyway."""
        is_kept = self._device.type == "cuda" and self.precision.compile and not self._config.activation_checkpointing
        return 2 * self._cast.size if is_kept and self.precision.dtype != torch.float32 and not self._is_sharded else 0

    def speed_up(self, fraction: float = 1, lengths: Lengths | None = None) -> None:
        """`fraction` is this rank's part of a step's tokens, and `lengths` are those of a real step's sequences."""
        if not self.precision.compile:
            return
        size = static_size(self._config.batch_tokens, fraction, self.cap, self._headroom)
        log.info("Compiling the model for %d tokens per pass", size)
        # Else the compiler builds and runs a program for each instruction set, which is a third of its time on a CPU.
        import_module("torch._inductor.config").cpp.vec_isa_ok = True
        # Beyond its limit of variants, a function would silently run eagerly.
        import_module("torch._dynamo.config").recompile_limit = 256  # type: ignore[attr-defined]
        if self._device.type == "cuda" and lengths is not None:
            shapes = [model.config for model in [self.model, *self._teachers.models]]
            sample = _typical_pass(lengths, fraction, size)
            length = round(np.average(sample, weights=sample))  # of the average token's sequence
            self._mask_block = mask_block(shapes, self.precision.dtype, length)
            if flex_serves(shapes, self._device, self.precision.dtype, self._mask_block, size):
                self._try("Compiling whole blocks", size, flex=True)
        if self.uses_flex:
            log.info("Attention: FlexAttention, inside whole compiled blocks")
        else:
            self._try("Compilation", size, flex=False)

    def _try(self, what: str, size: int, flex: bool) -> None:
        """The first block's gradients are compared, since they have passed through all other blocks."""
        is_taken = False
        weights = [weight for weight in self.model.blocks[0].parameters() if weight.requires_grad]
        matrices = [weight for weight in weights if weight.dim() == 2]
        scale = max((module.scale for module in self.model.modules() if isinstance(module, Adapter)), default=1)
        with falling_back(what, _COMPILER_NEEDS[self._device.type]), _without_zeros(matrices, scale):
            expected = self._gradients_by_each_softmax(size, weights)
            self._fast, self._static = self._compile(flex), size
            if self.cast_bytes:
                self._cast.keep(self.precision.dtype)
            self._check(self._gradients_by_each_softmax(size, weights), expected)
            is_taken = True
        if not is_taken:
            self._fast, self._static = self._eager, None
            self._cast.drop()
        self._cast.refresh()

    def _gradients_by_each_softmax(self, size: int, weights: Sequence[Tensor]) -> list[Tensor]:
        """The whole one is compiled and checked now too, so that the run's last part holds no surprise."""
        sampled = self.sampled
        gradients = self.trial(size, CHECKED_LENGTH, weights) if sampled else []
        try:
            self.sampled = None
            return gradients + self.trial(size, CHECKED_LENGTH, weights)
        finally:
            self.sampled = sampled

    def _compile(self, flex: bool) -> _Code:
        compiled = functools.cache(functools.partial(torch.compile, dynamic=False))

        def run(method: Any, *arguments: Any) -> Any:
            return compiled(method.__func__)(method.__self__, *arguments)

        gradient = self._eager.softmax_gradient
        return _Code(run, compiled(gradient) if gradient is softmax_gradient else gradient, compiled(blend), flex)

    def _check(self, found: list[Tensor], expected: list[Tensor]) -> None:
        may_be_random = self.model.config.dropout or self.model.config.block  # compiled code draws other numbers
        for ours, eager in zip(found, expected, strict=True):
            if not eager.isfinite().all():  # fp16 may overflow at a scale that training would lower
                continue
            if not ours.isfinite().all():
                raise ArithmeticError("its gradients are not finite")
            if not may_be_random and eager.numel() >= _FEWEST_TO_COMPARE:
                require_close(ours, eager, _TOLERANCE, "its gradients differ from those without it")


def _local(tensor: Any) -> Tensor:
    """This rank's rows, if it is sharded."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


@contextmanager
def _without_zeros(matrices: Sequence[Tensor], scale: float) -> Iterator[None]:
    """A new branch or adapter ends in a matrix of zeros, which lets no gradient through to be checked.

    What stands in for them undoes an adapter's `scale`, since a swamped layer would magnify the rounding.
    """
    zeros = [matrix for matrix in map(_local, matrices) if not matrix.any()]
    random = torch.Generator().manual_seed(0)
    try:
        for matrix in zeros:
            matrix.copy_(torch.randn(matrix.shape, generator=random) * max(matrix.shape) ** -0.5 / scale)
        yield
    finally:
        for matrix in zeros:
            matrix.zero_()


def _typical_pass(lengths: Lengths, fraction: float, size: int) -> Lengths:
    """A rank's sequences are sorted by length before they are divided into passes. This is the pass in the middle."""
    share = np.sort(lengths[: math.ceil(len(lengths) * fraction)])
    skipped = share.cumsum().searchsorted((share.sum() - size) / 2)
    return cut_to(np.resize(share[skipped:], size), size)


def static_size(batch_tokens: int, fraction: float, cap: int | None, headroom: int = _HEADROOM) -> int:
    """The one size that is compiled: this rank's part of a step, or an equal part of that.

    It exceeds `cap` by a few tokens if that saves a pass.
    """
    share = batch_tokens * fraction
    passes = math.ceil(share / cap) if cap else 1
    headroom = 0 if fraction == 1 and passes == 1 else headroom
    size = math.ceil((share / passes + headroom) / 8) * 8
    return min(size, cap + min(_HEADROOM, cap // 64)) if cap else size
