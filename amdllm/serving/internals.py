"""Every use of a private name of Ray Serve's. tests/serving/test_endpoint.py fails when one changes."""

from typing import Any


def open_no_grpc_port() -> None:
    """For a replica to call as it starts.

    Serve gives each replica a gRPC server on every interface, even in a Ray that keeps to loopback. No setting turns
    it off, and calls that go through Ray's own actors do not need it.
    """
    from ray.serve._private import replica

    replica.add_port_to_grpc_server = lambda *_: 0


def without_grpc(handle: Any) -> Any:
    """Whatever RAY_SERVE_USE_GRPC_BY_DEFAULT says."""
    return handle.options(_by_reference=True)
