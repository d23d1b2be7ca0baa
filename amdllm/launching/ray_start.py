"""`ray start --block` for a long job. It uses private names of Ray, and every test that starts a node runs it."""

import ctypes
import signal
from types import SimpleNamespace
from typing import Any
from unittest import mock

from amdllm.cluster.internals import no_metadata_query

PR_SET_PDEATHSIG = 1
VITAL = ("raylet", "gcs_server")


def main() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    from ray._private.node import Node
    from ray.scripts import scripts

    dead_processes = Node.dead_processes

    def dead_and_vital(node: Any) -> list[tuple[str, Any]]:
        """Ray would end the node over its dashboard or its log monitor."""
        return [(kind, process) for kind, process in dead_processes(node) if kind in VITAL]

    # The command alone would refuse to join a cluster that keeps to loopback.
    scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
    no_client_server = mock.patch.object(Node, "start_ray_client_server")  # No flag turns it off.
    with no_metadata_query(), no_client_server, mock.patch.object(Node, "dead_processes", dead_and_vital):
        scripts.start()


if __name__ == "__main__":
    main()
