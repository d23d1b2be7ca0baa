from types import SimpleNamespace

import pytest
import ray
from ray.cluster_utils import Cluster

from tests.support.commands import REPOSITORY

QUICK_TO_MISS_A_NODE = {
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 2000,
    "health_check_failure_threshold": 4,
}


@pytest.fixture(scope="module")
def cluster():
    """Two real Ray nodes, with two logical GPUs and one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(REPOSITORY))
        patch.setenv("RAY_enable_worker_prestart", "0")
        head = {"num_cpus": 2, "num_gpus": 2, "include_dashboard": False, "_system_config": QUICK_TO_MISS_A_NODE}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            second = cluster.add_node(num_cpus=2, num_gpus=1)
            ray.init(cluster.address)
            yield SimpleNamespace(
                ids=[cluster.head_node.node_id, second.node_id],
                lose_second=lambda: cluster.remove_node(second, allow_graceful=False),
            )
        finally:
            ray.shutdown()
            cluster.shutdown()
