"""Every use of a private name of Ray. tests/cluster/test_embedded.py fails when one changes."""

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock


@contextmanager
def no_metadata_query() -> Iterator[None]:
    """While `ray.init` starts a cluster, keep its dashboard process from asking cloud metadata services who hosts it.

    That process starts even with the dashboard and usage statistics off, and no setting stops the query. So it is not
    started unless the dashboard is wanted, and then with a home folder that holds the file that answers the question.
    """
    from ray._private.node import Node

    start_api_server = Node.start_api_server

    def start_if_wanted(node: Any, *, include_dashboard: bool, **options: Any) -> None:
        if include_dashboard:
            home = tempfile.mkdtemp(dir=node.get_session_dir_path())
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            with mock.patch.dict(os.environ, HOME=home, PYTHONUSERBASE=site.getuserbase()):
                start_api_server(node, include_dashboard=True, **options)

    with mock.patch.object(Node, "start_api_server", start_if_wanted):
        yield


def free_resources() -> dict[str, dict[str, float]]:
    """By node id. Ray's public function gives only the cluster's total, and verl needs them on one node."""
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()


@contextmanager
def job_id_of_this_process() -> Iterator[None]:
    """While `ray.init` starts a cluster, number its job by process id.

    Every new cluster calls its first job 1, and verl names the socket in /tmp that carries the weights to vLLM after
    that number. Two runs on different GPUs of one machine would share it.
    """
    import ray

    with mock.patch("ray._private.state.next_job_id", lambda: ray.JobID.from_int(os.getpid())):
        yield
