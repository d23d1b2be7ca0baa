"""docker/install.py, with real pip, on made-up packages and an index in a folder."""

import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pip
import pytest

from tests.docker.dockerfiles import DOCKER

ADD = """
import sys, install
before, wanted = install.installed(), [install.Requirement(text) for text in sys.argv[1:]]
install.report(install.add(wanted), before, install.installed())
"""
# As in AMD's image: a vendor's torch whose declared Triton was replaced, and a transformers that verl rules out.
IMAGE = {
    "torch 2.12.0+rocm10": ["triton==3.6", "nvidia-cublas"],
    "triton 3.8": [],
    "transformers 5.12": [],
    "verl 0.9": ["transformers<5.11"],
    "ray 2.59": ["tensorboardx; extra == 'train'", "triton<3; extra == 'train'", "gymnasium; extra == 'rllib'"],
}
INDEX = {
    "torch 2.13.0": [],
    "triton 3.6": [],
    "nvidia_cublas 13": [],
    "transformers 5.10": [],
    "ray 2.58": [],
    "tensorboardx 2": [],
    "gymnasium 1": [],
    "tensordict 0.10": ["torch", "pyvers<0.2", "gymnasium; extra == 'train'"],
    "pyvers 0.1": ["triton<3", "tensorboardx"],
    "pyvers 0.2": [],
    "peft 1": ["torch", "verl"],
    "peft 2": ["torch>=2.13"],
}


def records(package, requires):
    name, version = package.split()
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: train"]
    metadata = "\n".join([*lines, *(f"Requires-Dist: {text}" for text in requires)])
    files = {"METADATA": metadata, "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true", "RECORD": ""}
    return {f"{name}-{version}.dist-info/{file}": text for file, text in files.items()}


@pytest.fixture
def add(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (site,) = tmp_path.glob("lib/python*/site-packages")
    (site / "pip").symlink_to(Path(pip.__file__).parent)
    for package, requires in IMAGE.items():
        for name, text in records(package, requires).items():
            (site / name).parent.mkdir(exist_ok=True)
            (site / name).write_text(text)
    for package, requires in INDEX.items():
        with zipfile.ZipFile(tmp_path / f"{package.replace(' ', '-')}-py3-none-any.whl", "w") as wheel:
            for name, text in records(package, requires).items():
                wheel.writestr(name, text)
    env = {"PYTHONPATH": DOCKER, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path, "PIP_CONFIG_FILE": "/dev/null"}

    def run(*wanted):
        command = [tmp_path / "bin/python", "-c", ADD, *wanted]
        result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        return result, {path.stem.replace("-", " ") for path in site.glob("*.dist-info")}

    return run


def test_what_is_missing_is_added_at_a_version_that_fits_and_nothing_else_moves(add):
    result, packages = add("peft", "ray[train]==2.58", "transformers<5.11", "torch>=2.11")
    assert result.returncode == 0, result.stderr
    assert packages == {*IMAGE, "peft 1", "tensorboardx 2"}
    assert [line for line in result.stdout.splitlines() if line.startswith("note")] == [
        "note: ray stays at 2.59, outside the declared ==2.58.",
        "note: transformers stays at 5.12, outside the declared <5.11.",
    ]


def test_a_package_known_to_be_too_strict_is_added_with_what_it_lacks(add):
    result, packages = add("tensordict==0.10")
    assert packages == {*IMAGE, "tensordict 0.10", "pyvers 0.1", "tensorboardx 2"}, result.stderr
    assert "note: triton stays at 3.8" in result.stdout


def test_a_package_that_would_replace_torch_is_refused(add):
    result, packages = add("peft>=2", "tensorboardx")
    assert result.returncode == 1 and "peft" in result.stderr and "Traceback" not in result.stderr
    assert packages == set(IMAGE)


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(DOCKER / "install.py")


def test_a_change_that_slips_through_fails_the_build(script):
    with pytest.raises(SystemExit, match=r"torch 2\.12 to 2\.13"):
        script["report"]([], {"torch": "2.12"}, {"torch": "2.13"})


def test_verl_is_added_only_where_it_can_train(script, monkeypatch):
    assert script["obstacle_to_training"]({"torch": "2.12"}) is None
    assert "torch" in script["obstacle_to_training"]({})
    monkeypatch.setattr(sys, "version_info", (3, 14, 0))
    assert "Python 3.12" in script["obstacle_to_training"]({"torch": "2.12"})
