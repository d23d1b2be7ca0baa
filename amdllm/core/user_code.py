"""The user's own code that a job names, such as a reward or a tool, with the user's modules that it imports."""

import ast
import hashlib
import importlib.util
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from amdllm.core.files import replacing

LIBRARIES = frozenset({"amdllm", "verl", *sys.stdlib_module_names})
_CLASS_IN_YAML = re.compile(r"""\b(?:_target_|class_name)["']?\s*:\s*["']?([\w.]+)""")


@dataclass(frozen=True)
class UserCode:
    path: str  # The absolute path of the file that the job names, or its pkg://MODULE.
    files: dict[str, Path]  # By their relative paths in the run's copy.
    digest: str

    @property
    def folder(self) -> Path:
        return copy_folder(self.digest)

    def copy_into(self, run_dir: Path) -> None:
        if not (run_dir / self.folder).exists():
            with replacing(run_dir / self.folder) as folder:
                for name, file in self.files.items():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(file, folder / name)

    def has_word(self, word: str) -> bool:
        return any(re.search(rf"\b{re.escape(word)}\b".encode(), file.read_bytes()) for file in self.files.values())

    def mentions(self, word: str) -> bool:
        return any(
            re.search(rf"""["']{re.escape(word)}["']""".encode(), file.read_bytes()) for file in self.files.values()
        )


def copy_folder(digest: str) -> Path:
    """Where a run keeps its copy of the code, relative to the run folder."""
    return Path("inputs", "code", digest)


def find_code(named: str) -> UserCode | None:
    """The code at a path or pkg://MODULE. None for an installed package, or a file that this machine cannot read."""
    roots, files = _import_roots(), dict[str, Path]()
    if named.startswith("pkg://"):
        waiting = [named.removeprefix("pkg://").replace("/", ".")]
    else:
        entry = Path(named.removeprefix("file://")).absolute()
        named, roots, files, waiting = str(entry), [entry.parent, *roots], {entry.name: entry}, []
    try:
        waiting += [module for name, file in files.items() for module in _imports(name, file)]
        while waiting:
            for name, file in _module_files(waiting.pop(), roots):
                if name not in files:
                    files[name] = file
                    waiting += _imports(name, file)
        digests = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files.values())
    except OSError:
        return None
    return UserCode(named, files, hashlib.sha256(b"".join(digests)).hexdigest()[:16]) if files else None


def file_of(path: str) -> Path | None:
    return None if path.startswith("pkg://") else Path(path.removeprefix("file://"))


def load_module(path: str, name: str) -> ModuleType:
    """Import pkg://MODULE, or run a file as the module `name`."""
    if not (file := file_of(path)):
        return importlib.import_module(path.removeprefix("pkg://").replace("/", "."))
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a .py file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def unchanged_or_copy(original: Path, copy: Path) -> Path:
    """The file to load: the original, which may read data beside it, until it or a module beside it is edited."""
    kept = {original.parent / file.relative_to(copy): file for file in copy.rglob("*.py")} | {
        original: copy / original.name
    }
    if not kept[original].is_file():
        return original
    is_edited = any(file.is_file() and file.read_bytes() != stored.read_bytes() for file, stored in kept.items())
    return kept[original] if is_edited or not original.is_file() else original


def _import_roots() -> list[Path]:
    """The folders of the module search path, without those of installed packages."""
    roots = dict.fromkeys(Path(folder).absolute() for folder in ["", *sys.path])
    return [
        root
        for root in roots
        if not (root.is_relative_to(sysconfig.get_path("stdlib")) or any(root.glob("*.dist-info")))
    ]


def _module_files(module: str, roots: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """The user's files that importing a dotted name runs. The name's last parts may be a class or a function."""
    parts = module.split(".")
    for depth in range(1, len(parts) + 1) if parts[0] not in LIBRARIES else ():
        relative = "/".join(parts[:depth])
        candidates = ((name, root / name) for root in roots for name in (f"{relative}/__init__.py", f"{relative}.py"))
        if found := next((candidate for candidate in candidates if candidate[1].is_file()), None):
            yield found


def _imports(name: str, file: Path) -> list[str]:
    if file.suffix != ".py":
        return _CLASS_IN_YAML.findall(file.read_text(encoding="utf-8", errors="replace"))
    modules, package = [], name.split("/")[:-1]
    with suppress(SyntaxError, ValueError):  # Loading it says what is wrong.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                parent = package[: len(package) + 1 - node.level] if node.level else []
                modules += [".".join([*parent, *filter(None, [node.module]), alias.name]) for alias in node.names]
    return modules
