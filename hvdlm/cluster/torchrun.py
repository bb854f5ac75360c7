"""torchrun for elastic jobs, with a rendezvous that listens on one interface. It takes torchrun's own flags.

example: python -m hvdlm.cluster.torchrun --nnodes=2:4 --rdzv-endpoint=gpu1:29400 -m hvdlm.train config.yaml
"""

import os
import sys

from torch.distributed import TCPStore, run
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from hvdlm.cluster import network, routes
from hvdlm.cluster.launch import Launch
from hvdlm.console import say
from hvdlm.errors import UserError

_DEFAULT_PORT = 29400
_STORE_TIMEOUT = 60  # seconds, as in torchrun


def _rendezvous(endpoint: str) -> tuple[str, int]:
    try:
        host, port = parse_rendezvous_endpoint(endpoint, _DEFAULT_PORT)
        return network.master_address(Launch(master=host, one_host=False)), port
    except (OSError, ValueError) as error:
        raise UserError(f"--rdzv-endpoint={endpoint} cannot be used ({error}); give a host's HOST:PORT") from error


def main() -> None:
    args = run.parse_args(sys.argv[1:])
    address, port = _rendezvous(args.rdzv_endpoint)
    # torchrun's store shares this one's server.
    server: TCPStore | None = network.serve(address, port, _STORE_TIMEOUT) if routes.is_local(address) else None
    if server:
        port = server.port
    args.standalone = False
    args.rdzv_backend = "c10d"
    args.rdzv_endpoint = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    args.rdzv_conf = ",".join(filter(None, [args.rdzv_conf, f"is_host={server is not None}"]))
    args.local_addr = args.local_addr or routes.source_address(address)
    # Else torchrun opens a second store on every interface, and a host that joins later waits for ever.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    run.run(args)


if __name__ == "__main__":
    try:
        main()
    except UserError as mistake:
        say(f"error: {mistake}")
        sys.exit(mistake.status)
