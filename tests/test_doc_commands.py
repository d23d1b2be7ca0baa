"""The commands in the docs are accepted, and so are those in the docs of the last release."""

import importlib
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

import pytest

from amdllm.core.commands import COMMANDS
from amdllm.core.config.multirun import is_sweep, points_of
from amdllm.core.problems import Refusal
from amdllm.launching.config import read_options
from tests.support.commands import REPOSITORY, SHELL, Run
from tests.support.inputs import described_model
from tests.support.plans import DATA, cluster, composed, node, plan
from tests.support.serving import starting

pytestmark = pytest.mark.integration
RELEASE = "76cf108"
PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted(REPOSITORY.glob("docs/*.md"))]
OTHER_PROGRAMS = {"cd", "curl", "docker", "export", "mkdir", "pip", "source"}
# Overrides that name the reader's own files, runs or cluster. They are parsed, but left out of the plan.
PLACEHOLDER = re.compile(
    r"(model|tuning_run|run\.dir|cluster\.address|data\.\w+_files|trainer\.resume_\w+|[\w.]+[._]path)=(?!null)"
    r"|\+reward\.custom_reward_function\.|scoring\.scorer=(reward_model|code|judge)|judge\.|\+?environment\.|\+mode=distill"
)


def code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands_in(text):
    """The argv of each line in a shell block, and of each inline amdllm command that has arguments."""
    lines = [line for block in code_blocks(text, "(?:ba)?sh") for line in block.replace("\\\n", " ").splitlines()]
    lines += re.findall(r"`(amdllm [a-z_]+ [^`]+)`", text)
    lines += [f"amdllm train {overrides}" for overrides in re.findall(r"`(\+recipe=[a-z][^`]*)`", text)]
    for line in lines:
        argv = shlex.split(re.sub(r"\$\(.*?\)", "VALUE", line), comments=True)
        argv = list(takewhile(lambda arg: arg not in ("|", ">"), argv))
        while argv and re.match(r"[A-Z_]+=", argv[0]):
            del argv[0]
        if argv:
            yield argv


def amdllm_command(argv):
    """The command's name and arguments, also after a prefix such as `ray job submit --`. None for other programs."""
    for index, arg in enumerate(argv):
        if arg.startswith("benchmarks."):  # One of its arms may be called amdllm.
            return None
        if arg == "amdllm":
            return argv[index + 1], argv[index + 2 :]
        if arg.startswith("amdllm.") and argv[index - 1] == "-m":
            return arg.removeprefix("amdllm."), argv[index + 1 :]
    return None


def current_commands():
    for page in PAGES:
        for argv in commands_in(page.read_text()):
            yield pytest.param(argv, id=f"{page.stem}: {' '.join(argv)[:60]}")


def released_commands():
    def git(*argv):
        return subprocess.run(["git", *argv], cwd=REPOSITORY, capture_output=True, text=True, check=True).stdout

    try:
        pages = git("ls-tree", "--name-only", RELEASE, "README.md", "docs/").split()
    except (FileNotFoundError, subprocess.CalledProcessError):
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"the git history does not have {RELEASE}"))]
    text = git("show", *(f"{RELEASE}:{page}" for page in pages if page.endswith(".md")))
    found = {shlex.join(argv): argv for argv in commands_in(text) if amdllm_command(argv)}
    assert len(found) > 50
    return [pytest.param(argv, id=line[:80]) for line, argv in found.items()]


def check_plan(argv, config):
    """Plan an RL job for described machines, with test data and a weightless model in place of the reader's."""
    argv = [arg for arg in argv if not PLACEHOLDER.match(arg)]
    if config.platform == "cpu":
        nodes = [node("cpu")]
    else:
        model = described_model("Qwen3-30B-A3B" if "+recipe=grpo_qwen3_moe" in argv else "Qwen2.5-7B-Instruct")
        argv += [f"model={model}", f"actor_rollout_ref.model.path={model}"]
        argv += ["data.train_files=seeds:512"] if "+recipe=grpo_qwen_environment" in argv else DATA
        nodes = cluster(2) if "trainer.nnodes=2" in argv else [node(versions={"sglang": "0.5.15"})]
    plan(*argv, nodes=nodes, dry=True).refuse_if_broken()


def check_command(name, argv):
    assert name in COMMANDS
    module = importlib.import_module(f"amdllm.{name}")
    if name == "launch":
        options, forwarded = read_options(argv)
        check_command(options.command, forwarded)
    elif COMMANDS[name].takes_flags:
        module.read_flags(argv)
    else:
        argv = points_of(argv)[-1].argv if is_sweep(argv) else argv
        job = composed(*argv)
        assert job.unknown_keys == []
        if name in ("train", "plan"):
            check_plan(argv, job.config)


@pytest.fixture(scope="module")
def tutorial_folder(tmp_path_factory):
    """A folder with the files that the tutorial tells the reader to save, and the data that its script writes."""
    folder, text = tmp_path_factory.mktemp("tutorial"), (REPOSITORY / "docs/tutorial.md").read_text()
    for name, content in re.findall(r"Save \w+ as `([\w.]+)`:\n\n```\w+\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        (folder / name).write_text(content)
    subprocess.run([sys.executable, "make_data.py"], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("argv", list(current_commands()))
def test_a_documented_command_is_accepted(argv, tutorial_folder, monkeypatch):
    monkeypatch.chdir(tutorial_folder)
    if command := amdllm_command(argv):
        check_command(*command)
    elif argv[0] == "make":
        assert subprocess.run(["make", "--dry-run", *argv[1:]], cwd=REPOSITORY, capture_output=True).returncode == 0
    elif argv[0] in ("python", "python3") and argv[1] == "-m":
        assert find_spec(argv[2])
    elif argv[0] in ("python", "python3"):
        assert (REPOSITORY / argv[1]).is_file() or (tutorial_folder / argv[1]).is_file()
    elif argv[0] == "sky":
        assert (REPOSITORY / argv[-1]).is_file()
    else:
        assert argv[0] in OTHER_PROGRAMS


@pytest.mark.parametrize("argv", released_commands())
def test_a_command_of_the_last_release_is_accepted_or_has_an_upgrade_step(argv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        check_command(*amdllm_command(argv))
    except Refusal as refusal:
        changelog = (REPOSITORY / "CHANGELOG.md").read_text()
        given = [arg.lstrip("+~").partition("=")[0] for arg in argv]
        for problem in (problem for problem in refusal.problems if problem.severity == "error"):
            assert any(key in given and f"`{key}" in changelog for key in problem.keys), str(refusal)


def test_the_tutorial_runs_as_it_is_written(tutorial_folder, tmp_path):
    """Its numbered sections, in a shell. The server gets a free port in place of 8000."""
    text = (REPOSITORY / "docs/tutorial.md").read_text().partition("## 1.")[2].partition("## Moving to")[0]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = SHELL | {"PATH": f"{Path(sys.executable).parent}:{SHELL['PATH']}"}
    folder, printed = shutil.copytree(tutorial_folder, tmp_path / "colours"), {}
    with ExitStack() as servers:
        for block in code_blocks(text, "bash"):
            if block.startswith("amdllm serve"):
                program = [*shlex.split(block), f"serve.port={port}", f"run.dir={tmp_path}/serve"]
                servers.enter_context(starting(tmp_path / "serve", program=program, env=env, cwd=folder)).connect()
                continue
            script = block.replace(":8000/", f":{port}/")
            done = subprocess.run(["bash", "-ec", script], env=env, cwd=folder, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            printed[block.split()[block.startswith("amdllm")]] = done.stdout
    assert json.loads(printed["curl"])["choices"][0]["message"]["content"].strip() == "blue"
    assert Run(folder / "runs/colours").first_and_last_reward()[1] > 0.8 and "reward.py" in printed["plan"]
    assert "advantage" in printed["rollouts"] and (folder / "runs/colours/export/model/config.json").exists()


def test_the_tutorials_mistake_gets_the_fix_that_it_quotes(tutorial_folder, monkeypatch):
    monkeypatch.chdir(tutorial_folder)
    planned = plan("+recipe=colours.yaml", "data.train_batch_size=64", nodes=[node("cpu")], dry=True)
    assert [problem.fix for problem in planned.problems] == ["data.train_batch_size=16"]
