"""Run a command on a cluster of two Ray nodes that share this machine's first GPU: python one_card.py COMMAND...

NCCL takes the nodes for two hosts, and joins them through loopback sockets. That shows correctness, and never speed.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ray.cluster_utils import Cluster

from amdllm.core.processes import ending_descendants

CLONE_NEWNS = 0x20000
RESOURCES = {"num_gpus": 1, "num_cpus": 16, "object_store_memory": 2**29}
NO_DIRECT_LINKS = {"NCCL_IB_DISABLE": "1", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}


def separate_new_files_in_tmp():
    """Give this process a /tmp with the same folders. verl's sockets there are named by node-local rank."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0, "no mount namespace is allowed here"
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    folders = {}
    for path in filter(Path.is_dir, Path("/tmp").iterdir()):
        with suppress(FileNotFoundError):  # Other processes may remove theirs at any time.
            folders[path] = os.open(path, os.O_PATH)
    subprocess.run(["mount", "-t", "tmpfs", "none", "/tmp"], check=True)
    for path, descriptor in folders.items():
        path.mkdir()
        bind = ["mount", "--no-canonicalize", "--rbind", f"/proc/self/fd/{descriptor}", path]
        assert subprocess.call(bind, pass_fds=[descriptor]) == 0 or os.fstat(descriptor).st_nlink == 0
        os.close(descriptor)


def main(command):
    sockets = tempfile.mkdtemp(dir="/tmp")  # Both nodes must find them, by a short path.
    os.environ.update(NO_DIRECT_LINKS, RAY_TMPDIR=sockets, VLLM_RPC_BASE_PATH=sockets, NCCL_HOSTID="head")
    os.environ.update(RAY_enable_worker_prestart="0")
    separate_new_files_in_tmp()  # Every new cluster's first job has the same number, which is in those names too.
    cluster = Cluster(initialize_head=True, head_node_args=RESOURCES | {"include_dashboard": False})
    try:
        separate_new_files_in_tmp()
        os.environ["NCCL_HOSTID"] = "worker"
        cluster.add_node(**RESOURCES)
        env = {name: value for name, value in os.environ.items() if name != "NCCL_HOSTID"}
        return subprocess.call(command, env=env | {"RAY_ADDRESS": cluster.address})
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    with ending_descendants():
        status = main(sys.argv[1:])
    sys.exit(status)
