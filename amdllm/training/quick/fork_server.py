"""A process that imports torch and its kin once, while Ray starts, and forks each worker that would import them again.

It imports neither Ray nor verl, and opens no GPU, so a worker does all of that for itself. A worker with variables of
its own, such as a rank, is not forked: the imports might have read them.
"""

import json
import os
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from amdllm.cluster.processes import end_with_parent, ending_descendants
from amdllm.training.quick import fork_client
from amdllm.training.quick.heap import import_for_good

# Not torch._inductor or peft: the one opens the GPU as it is imported, and the other imports engines that may.
SHARED_MODULES = (
    "tensordict",
    "transformers.modeling_utils",
    "transformers.models.auto.processing_auto",
    "datasets",
    "fastapi",
    "hydra",
)
# The beginnings of the names that Ray, its shell, verl and amdllm set for single workers, and no shared module reads.
UNREAD = ("RAY_", "SPT_", "_", "SHLVL", "PWD", "OLDPWD", "NCCL_", "SGLANG_", "AMDLLM_")
GPU_FILES = ("/dev/kfd", "/dev/dri/", "/dev/nvidia")


@contextmanager
def fork_server(env: Mapping[str, str], modules: Sequence[str] = SHARED_MODULES) -> Iterator[str]:
    """Yields a `py_executable` for Ray. A worker that comes before the imports are done waits for them."""
    with tempfile.TemporaryDirectory(prefix="amdllm-") as folder, ending_descendants():
        address = f"{folder}/fork"
        with socket.socket(socket.AF_UNIX) as door, suppress(OSError):  # A socket's path has at most 107 bytes.
            door.bind(address)
            door.listen(socket.SOMAXCONN)
            command = [sys.executable, "-m", __name__, str(door.fileno()), *modules]
            subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, pass_fds=[door.fileno()])
        yield shlex.join([sys.executable, "-I", "-S", fork_client.__file__, address])


def main(door: socket.socket, modules: Sequence[str]) -> None:
    end_with_parent()
    env = dict(os.environ)
    _import_for_workers(modules)
    line = _fork_for_each_caller(door)
    try:
        streams = socket.recv_fds(line, 1, len(fork_client.STREAMS))[1]
        command, wanted, folder = json.load(line.makefile())
        changes = {name: wanted.get(name) for name in {*env, *wanted} if env.get(name) != wanted.get(name)}
        if not all(name.startswith(UNREAD) for name in changes):
            os._exit(0)
        line.sendall(b" ")
    except (OSError, ValueError):  # Ray has tired of waiting, and ended the caller.
        os._exit(0)
    line.detach()  # It stays open, and the caller ends when this process does.
    _become_like_a_new_process(streams, changes, folder)
    sys.argv, sys.path[0] = command, str(Path(command[0]).parent)
    runpy.run_path(command[0], run_name="__main__")


def _import_for_workers(modules: Sequence[str]) -> None:
    """Ray gives OpenMP one thread in a worker that has one CPU or none, as all of these do."""
    is_open = "OMP_NUM_THREADS" not in os.environ
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        import_for_good(modules)
    except ImportError as cause:
        sys.exit(f"Each worker imports for itself: {cause}")
    if is_open:
        del os.environ["OMP_NUM_THREADS"]
    if any(os.path.realpath(file).startswith(GPU_FILES) for file in Path("/proc/self/fd").iterdir()):
        sys.exit("Each worker imports for itself: an import has opened the GPU, which a fork could not use.")
    sys.stdout.flush()


def _fork_for_each_caller(door: socket.socket) -> socket.socket:
    """Returns only in a child, with the line to its caller."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with door, warnings.catch_warnings(action="ignore"):  # Of Arrow's allocator's thread, which provides for forks.
        while True:
            line, _ = door.accept()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return line
            line.close()


def _become_like_a_new_process(streams: Sequence[int], changes: Mapping[str, str | None], folder: str) -> None:
    os.setpgid(0, 0)  # Ray ends a worker's whole group.
    os.chdir(folder)
    for stream, number in zip(streams, fork_client.STREAMS, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    for name, value in changes.items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
