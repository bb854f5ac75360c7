"""From the settings to a way of syncing."""

from hvdlm.cluster.communicator import Communicator
from hvdlm.config import Config
from hvdlm.optim.flat import FlatParameters
from hvdlm.sync.base import Sync, Wishes
from hvdlm.sync.grad import GradientSum
from hvdlm.sync.param import ParameterAverage


def make_sync(config: Config, comm: Communicator, flat: FlatParameters, wishes: Wishes) -> Sync:
    if config.sync.reduce_type == "param" and comm.size > 1:
        return ParameterAverage(comm, flat, wishes, config.sync)
    return GradientSum(comm, flat, wishes)
