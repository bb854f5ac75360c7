"""A sampled softmax (Bengio and Senécal, 2008), which spares training most of the output layer's work.

The vocabulary is divided into groups of ids that are about equally frequent, and a frequent id is a group by itself.
In each step one member stands for each group, and its logit is raised by the log of the group's size. A token's target
stands for its own group. The softmax over these stand-ins is then exactly the model's chance that the target is the
true one among them, so the model that minimises this loss also minimises the whole one.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hvdlm.common.lengths import starts_of
from hvdlm.model.kernels.loss import IGNORE, SoftmaxGradient, summed_loss

#: The groups have equal sums of their ids' counts to this power.
_POWER = 0.75


def group_sizes(counts: NDArray[np.int64], groups: int) -> NDArray[np.int64]:
    """For `counts` in falling order, of which there are more than `groups`."""
    masses = (1000 * (counts + 1.0) ** _POWER).astype(np.int64)
    from_here_on = masses[::-1].cumsum()[::-1]
    is_alone = masses[:groups] * np.arange(groups, 0, -1) > from_here_on[:groups]
    alone = int(is_alone.argmin())
    group_of_the_rest = starts_of(masses[alone:]) * (groups - alone) // from_here_on[alone]
    return np.concatenate([np.ones(alone, np.int64), np.bincount(group_of_the_rest)])


@dataclass(frozen=True)
class SampledSoftmax:
    #: On the host: the ids of one group after another, and the size of each group.
    members: NDArray[np.int64]
    sizes: NDArray[np.int64]
    #: On the device: each id's group, each group's size, and the id that stands for each group in this step.
    group_of: Tensor
    size_of: Tensor
    drawn: Tensor

    @classmethod
    def of(cls, counts: NDArray[np.int64], groups: int, device: torch.device) -> "SampledSoftmax":
        """`counts` has each id's frequency."""
        members = np.argsort(-counts, kind="stable")
        sizes = group_sizes(counts[members], groups)
        group_of = np.empty_like(members)
        group_of[members] = np.arange(groups).repeat(sizes)
        on_host = group_of, sizes.astype(np.float32), members[starts_of(sizes)]
        return cls(members, sizes, *(torch.from_numpy(array).to(device) for array in on_host))

    def draw(self, seed: int) -> None:
        """The result keeps its address, since a CUDA graph reads it."""
        places = np.random.PCG64(seed).random_raw(len(self.sizes)) % self.sizes.astype(np.uint64)
        ids = torch.from_numpy(self.members[starts_of(self.sizes) + places.astype(np.int64)])
        self.drawn.copy_(ids.pin_memory() if self.drawn.is_cuda else ids, non_blocking=True)

    def summed_loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scale: Tensor,
        dtype: torch.dtype,
        gradient: SoftmaxGradient,
    ) -> Tensor:
        """As `loss.summed_loss`. Its gradients are the sampled loss's, and its value estimates the whole loss."""
        known = targets.clamp(min=0)
        groups = self.group_of[known]
        ids, counts = torch.cat([self.drawn, known]), [len(self.drawn), len(known)]
        sizes = torch.cat([self.size_of, self.size_of[groups]])
        offsets = sizes.log() if bias is None else sizes.log() + bias.index_select(0, ids)

        drawn_rows, target_rows = F.embedding(ids, weight).float().split(counts)
        drawn_offsets, target_offsets = offsets.split(counts)
        target_logits = torch.linalg.vecdot(hidden, target_rows) + target_offsets

        def estimating(logits: Tensor, columns: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
            losses, grad = gradient(logits, columns, scale)
            return _as_one_of_its_group(losses, self.size_of[columns]), grad

        columns = groups.masked_fill(targets == IGNORE, IGNORE)
        return summed_loss(hidden, drawn_rows, drawn_offsets, columns, scale, dtype, estimating, None, target_logits)


def _as_one_of_its_group(losses: Tensor, sizes: Tensor) -> Tensor:
    """The losses if each target counted once in its sum, and not for its whole group. A loss of 0 stays 0."""
    return losses + torch.log1p((1 - sizes) * torch.expm1(-losses))
