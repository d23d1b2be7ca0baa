"""Declare a patch, apply it, and fail loudly if its target is gone.

A patch for correctness or security applies on every version. A patch for speed belongs to parts of the tuned path,
which the plan turns off on a version outside `TESTED`.
"""

import importlib
import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., Any])

# By import name. Widen a range only after the tests have passed on the new version.
TESTED = {
    "ray": ">=2.58,<2.61",
    "torch": ">=2.11,<2.17",
    "torchdata": "==0.11.*",
    "transfer_queue": "==0.1.11",
    "transformers": ">=5.9,<5.20",
    "triton": ">=3.6,<3.10",
    "verl": ">=0.9.0,<=0.9.1",
    "vllm": ">=0.27,<0.33,!=0.28.*,!=0.29.*,!=0.30.*,!=0.31.*",
}
DISTRIBUTIONS = {"transfer_queue": "TransferQueue"}  # pip's name, where it differs from the import name.
DECLARING_MODULES = (
    "ports", "ray", "torch", "transfer_queue", "transformers", "triton", "verl_scorers", "verl_trainer", "verl_workers",
    "vllm", "vllm_decoding",
)  # fmt: skip

_declared: list["Patch"] = []


class MissingTarget(RuntimeError):
    """The installed version of a project lacks a name that amdllm patches."""


@dataclass(frozen=True)
class Patch:
    """One name of another project that amdllm replaces, overrides or uses although it is private.

    Where a method takes an `owner`, it acts on that instance, subclass or module instead of the declared owner.
    """

    target: str  # MODULE:NAME or MODULE:CLASS.NAME
    reason: str
    speeds_up: tuple[str, ...] = ()  # The `tuned_path` keys that need it, if it is only for speed.
    since: str = ""  # The first version on which it is used, if not all the tested ones have the target.

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def name(self) -> str:
        return self.target.partition(":")[2].rpartition(".")[2]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def tested_versions(self) -> str:
        return TESTED[self.package]

    @property
    def requirement(self) -> str:
        """The tested versions, as pip takes them."""
        return DISTRIBUTIONS.get(self.package, self.package) + self.tested_versions

    def require(self) -> None:
        """Import the target's module and check the target, which may be an attribute that only instances have."""
        owner = self._declared_owner()
        if not (hasattr(owner, self.name) or _methods_mention(owner, self.name)):
            raise self.missing()

    def get(self, owner: Any = None) -> Any:
        return getattr(self._checked(owner), self.name)

    def set(self, value: Any, owner: Any = None) -> None:
        setattr(self._checked(owner), self.name, value)

    def replaced(self, value: Any, owner: Any = None) -> AbstractContextManager[None]:
        """Replace the target for the length of a `with` block."""
        return replaced(self._checked(owner), self.name, value)

    def missing(self) -> MissingTarget:
        keys = " ".join(f"tuned_path.{part}=false" for part in self.speeds_up)
        return MissingTarget(
            f"The installed {self.package} has no {self.target}, which amdllm relies on. {self.reason}\n"
            f"  fix: install '{self.requirement}'{f', or add {keys}' if keys else ''}"
        )

    def _checked(self, owner: Any) -> Any:
        owner = self._declared_owner() if owner is None else owner
        if not hasattr(owner, self.name):
            raise self.missing()
        return owner

    def _declared_owner(self) -> Any:
        try:
            module = importlib.import_module(self.module)
        except ModuleNotFoundError as cause:
            if cause.name != self.package and f"{self.module}.".startswith(f"{cause.name}."):
                raise self.missing() from None
            raise
        if not (class_name := self.target.partition(":")[2].rpartition(".")[0]):
            return module
        if not hasattr(module, class_name):
            raise self.missing()
        return getattr(module, class_name)


def declare(target: str, reason: str, speeds_up: Sequence[str] = (), since: str = "") -> Patch:
    _declared.append(patch := Patch(target, reason, tuple(speeds_up), since))
    return patch


def declared() -> list[Patch]:
    """Every patch, in the order of their targets. This imports none of the patched projects."""
    for name in DECLARING_MODULES:
        importlib.import_module(f"{__package__}.{name}")
    return sorted(_declared, key=lambda patch: patch.target)


def overrides(owner: str, reason: str, speeds_up: Sequence[str] = ()) -> Callable[[Method], Method]:
    """Declare that a method of a `Mixin` overrides the one of the same name in `owner`, given as MODULE:CLASS."""

    def mark(method: Any) -> Any:
        method.patch = declare(f"{owner}.{method.__name__}", reason, speeds_up)
        return method

    return mark


class Mixin:
    """Base of the classes that override another project's methods.

    Python accepts an override of a method that no longer exists, and then nothing calls it. So combining a mixin with
    a class that lacks a method marked with `overrides` raises `MissingTarget`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        mixins = [base for base in cls.__mro__ if Mixin in base.__bases__]
        patched = [base for base in cls.__mro__ if base is not object and not issubclass(base, Mixin)]
        for mixin in mixins if patched else ():
            patches = [member.patch for member in vars(mixin).values() if hasattr(member, "patch")]
            parts = tuple(dict.fromkeys(part for patch in patches for part in patch.speeds_up))
            for patch in patches:
                if not any(patch.name in vars(base) for base in patched):  # Any of the parts brings the whole mixin.
                    raise replace(patch, speeds_up=parts if patch.speeds_up else ()).missing()


def when_imported(name: str, apply: Callable[[Any], None]) -> None:
    """Patch a module now if it is imported, and otherwise when it is. Most workers never import most of them."""
    if name in sys.modules:
        apply(sys.modules[name])
    else:
        sys.meta_path.insert(0, _PatchingFinder(name, apply))


class _PatchingFinder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, apply: Callable[[Any], None]) -> None:
        self._name, self._apply, self._is_finding = name, apply, False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != self._name or self._is_finding:
            return None
        with replaced(self, "_is_finding", True):
            spec: Any = importlib.util.find_spec(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._apply(module)

            spec.loader.exec_module = execute_and_patch
        return spec


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of a `with` block. One that was inherited is inherited again afterwards."""
    was_own, original = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


@contextmanager
def updated(mapping: MutableMapping[str, Any], **values: Any) -> Iterator[None]:
    """Set items of a mapping for the length of a `with` block."""
    originals = {key: mapping[key] for key in values if key in mapping}
    mapping.update(values)
    try:
        yield
    finally:
        for key in values.keys() - originals.keys():
            mapping.pop(key, None)
        mapping.update(originals)


def _methods_mention(owner: Any, name: str) -> bool:
    """Whether the code of a class reads or writes an attribute of this name."""
    members = (member for base in getattr(owner, "__mro__", ()) for member in vars(base).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return any(name in method.__code__.co_names for method in methods if inspect.isfunction(method))
