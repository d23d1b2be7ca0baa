"""Run a program in isolation: under bubblewrap on this machine, or on a SandboxFusion server."""

import math
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
from abc import ABC, abstractmethod
from pathlib import Path

from amdllm.rewards.code import runner
from amdllm.rewards.config import SANDBOX_URL, Sandbox
from amdllm.rewards.http import JsonClient

RUNNER = Path(runner.__file__).read_text(encoding="utf-8")
LIBRARIES = ("/etc/ld.so.cache", "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib")
NOBODY, SPARE_UIDS = 65534, range(40_000, 60_000)
MIB = 2**20
CHOICES = (
    "Install bubblewrap (`apt-get install bubblewrap`), and in Docker add `--security-opt seccomp=unconfined "
    f"--security-opt apparmor=unconfined`. Or name a SandboxFusion server in {SANDBOX_URL}"
)


class NoIsolationError(Exception):
    pass


class Isolation(ABC):
    def __init__(self, limits: Sandbox) -> None:
        self.limits = limits
        self.wall_s = 3 * limits.cpu_s + 2  # For a program that sleeps. A busy machine stays well within it.

    @abstractmethod
    def run(self, program: str, text: str, has_asserts: bool) -> str | None:
        """What a program prints for the input `text`, or None if it fails or exceeds a limit."""

    def fault_in(self, program: str, asserts: str) -> str | None:
        """Why the program fails the asserts, or None if it passes."""
        verdict = (self.run(program, asserts, has_asserts=True) or "").strip()
        return None if verdict == runner.PASSED else verdict[:100] or "it failed, exited or exceeded a limit"

    def _job(self, program: str, has_asserts: bool, limits: dict[str, int], packages: list[str], uid: int = 0) -> str:
        limits = limits | {
            "RLIMIT_CPU": math.ceil(self.limits.cpu_s),
            "RLIMIT_AS": self.limits.memory_mib * MIB,
            "RLIMIT_FSIZE": self.limits.output_mib * MIB,
            "RLIMIT_CORE": 0,
        }
        job = ascii(
            {"program": program, "has_asserts": has_asserts, "limits": limits, "packages": packages, "uid": uid}
        )
        return f"{len(job):{runner.SIZE_DIGITS}}{job}"


class Bubblewrap(Isolation):
    """The program sees only the system's libraries and Python's, read-only, and a scratch folder in memory.

    The kernel does not limit root's processes, so under root it runs as another user. Either bubblewrap itself starts
    as nobody, or with `stays_root` the runner changes its user inside, which also reaches a Python under /root.
    """

    def __init__(self, limits: Sandbox, stays_root: bool) -> None:
        super().__init__(limits)
        if not (bwrap := shutil.which("bwrap")):
            raise NoIsolationError("bubblewrap is not installed")
        self._stays_root, self._packages = stays_root, [sysconfig.get_path("purelib")]
        python = str(Path(sys.executable).resolve())
        visible = dict.fromkeys([*LIBRARIES, f"{sys.base_prefix}/lib", *self._packages, python])
        can_limit_size = "--size" in subprocess.check_output([bwrap, "--help"], text=True)  # From 0.7.
        self._argv = [
            bwrap, "--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts", "--new-session",
            "--die-with-parent", "--cap-drop", "ALL",
            *(["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if stays_root else ["--unshare-user"]),
            *(word for path in visible for word in ("--dir", str(Path(path).parent), "--ro-bind-try", path, path)),
            "--dir", "/dev", *(word for name in ("null", "urandom") for word in ("--dev-bind", *[f"/dev/{name}"] * 2)),
            "--symlink", "/scratch/input", "/dev/stdin",
            *(["--size", str(limits.memory_mib * MIB)] if can_limit_size else []),
            "--tmpfs", "/scratch", "--chmod", "0777", "/scratch", "--chdir", "/scratch", "--remount-ro", "/",
            python, "-I", "-S", "-X", "utf8", "-c", f"import site; site.setquit()\nexec({RUNNER!r})",
        ]  # fmt: skip

    def run(self, program: str, text: str, has_asserts: bool) -> str | None:
        uid = SPARE_UIDS[threading.get_native_id() % len(SPARE_UIDS)] if self._stays_root else 0
        job = self._job(program, has_asserts, {"RLIMIT_NPROC": self.limits.processes + 2}, self._packages, uid)
        user = NOBODY if os.getuid() == 0 and not self._stays_root else None
        with tempfile.TemporaryFile() as output:
            try:
                ended = subprocess.run(
                    self._argv,
                    input=(job + text).encode(errors="replace"),
                    stdout=output,
                    stderr=subprocess.PIPE,
                    env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TMPDIR": "/scratch"},
                    timeout=self.wall_s,
                    user=user,
                    group=user,
                    extra_groups=[] if user else None,
                )
            except subprocess.TimeoutExpired:
                return None
            if ended.returncode and ended.stderr:  # The runner closes that stream before the program starts.
                raise NoIsolationError(ended.stderr.decode(errors="replace").strip().splitlines()[-1])
            output.seek(0)
            return None if ended.returncode else output.read(self.limits.output_mib * MIB).decode(errors="replace")


class SandboxFusion(Isolation):
    def __init__(self, limits: Sandbox, url: str, timeout_s: float) -> None:
        super().__init__(limits)
        self._client = JsonClient(f"{url.rstrip('/').removesuffix('/run_code')}/run_code", timeout_s)

    def run(self, program: str, text: str, has_asserts: bool) -> str | None:
        stdin = self._job(program, has_asserts, {}, []) + text
        reply = self._client.post({"code": RUNNER, "stdin": stdin, "language": "python", "run_timeout": self.wall_s})
        if reply["status"] == "SandboxError":
            raise NoIsolationError(f"the server failed: {reply.get('message')}")
        return reply["run_result"]["stdout"] if reply["status"] == "Success" else None


def find_isolation(limits: Sandbox, url: str | None, timeout_s: float) -> Isolation:
    """The first way of isolating in which a correct program passes."""
    causes = []
    for stays_root in [False, True][: 1 + (os.getuid() == 0 and not url)]:
        try:
            found = SandboxFusion(limits, url, timeout_s) if url else Bubblewrap(limits, stays_root)
            if not found.fault_in("def one(): return 1", "assert one() == 1"):
                return found
            causes.append("a correct program fails within the limits under `sandbox`")
        except (NoIsolationError, OSError) as cause:
            causes.append(str(cause))
    raise NoIsolationError(f"programs cannot be isolated here ({causes[0]:.150}). {CHOICES}")
