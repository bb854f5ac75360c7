"""What each weight is for. Its optimizer, its weight decay, its place in the buckets and its shard follow from that."""

from enum import Enum

from torch import nn


class Role(Enum):
    #: It maps one hidden state to another. Only these take Muon, and so a shard holds them whole.
    MATRIX = "matrix"
    #: It belongs to the input, as an embedding does.
    LOOKUP = "lookup"
    #: The output layer's matrix, whose gradient is ready first.
    HEAD = "head"
    #: A gain, a bias, or anything else that is not a matrix. It has no weight decay.
    VECTOR = "vector"
    #: It is saved with the model, but has no gradient and no optimizer state.
    FROZEN = "frozen"


def owner_of(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def role_of(model: nn.Module, name: str) -> Role:
    """A module declares the role of its matrix in its attribute `role`. Without one, it is what torch suggests."""
    weight, owner = model.get_parameter(name), owner_of(model, name)
    if not weight.requires_grad:
        return Role.FROZEN
    if weight.dim() != 2:
        return Role.VECTOR
    declared = getattr(owner, "role", None)
    if isinstance(declared, Role):
        return declared
    return Role.LOOKUP if isinstance(owner, nn.Embedding) else Role.MATRIX
