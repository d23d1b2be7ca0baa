"""Read the tests of a programming problem, in the layouts of the usual datasets."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from amdllm.data.cells import unpacked_structure
from amdllm.data.records import DataError

# A row's tests are in the first of these groups that it has, or else in its ground truth.
TEST_COLUMNS = (
    ("tests",), ("test_cases",), ("unit_tests",), ("input_output",), ("test_list",), ("verification_info",),
    ("public_tests", "private_tests", "generated_tests"), ("test",),
)  # fmt: skip
SETUP_COLUMNS = ("test_imports", "test_setup_code")


class Case(NamedTuple):
    input: str  # Or assert statements.
    output: str | None = None  # None for asserts.


def require_tests(ground_truth: Any, columns: Mapping[str, Any], place: str) -> None:
    try:
        cases_of(ground_truth, columns)
    except (ValueError, TypeError) as cause:
        raise DataError(place, f"cannot be scored by `code`: {cause}") from None


def cases_of(ground_truth: Any, columns: Mapping[str, Any], prompt: str = "") -> list[Case]:
    filled = ([columns[name] for name in group if columns.get(name)] for group in TEST_COLUMNS)
    cases = [case for value in next(filter(None, filled), [ground_truth]) for case in _cases(value)]
    with_input = [case for case in cases if case.output is not None]
    if asserts := [case.input for case in cases if case.output is None]:
        setup = [case.input for name in SETUP_COLUMNS for case in _cases(columns.get(name))]
        source = "\n".join([*setup, *asserts])
        if (entry := columns.get("entry_point")) and "def check(" in source:  # HumanEval leaves the call to us.
            source = f"{_helpers(prompt, entry)}\n{source}\ncheck({entry})"
        if _has_a_check(source):
            return [Case(source), *with_input]
    if asserts or not with_input:
        wanted = 'a list of {"input": ..., "output": ...}, or Python statements that run an assert'
        raise ValueError(f"the row has no usable `tests`: {wanted}")
    return with_input


def _helpers(prompt: str, entry: str) -> str:
    """The prompt's code without the function to be written. The tests may call it, and must not get the program's."""
    for source in prompt, f"{prompt} ...":
        with suppress(SyntaxError, ValueError):
            tree = ast.parse(source)
            kept = ast.FunctionDef | ast.Import | ast.ImportFrom
            tree.body = [top for top in tree.body if isinstance(top, kept) and getattr(top, "name", "") != entry]
            return ast.unparse(tree)
    return ""


def _cases(value: Any, function: str | None = None) -> Iterator[Case]:
    value = unpacked_structure(value.strip()) if isinstance(value, str) else value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        yield from (case for item in value for case in _cases(item, function))
    elif isinstance(value, Mapping):
        yield from _from_mapping(value, value.get("fn_name") or function)
    elif isinstance(value, str) and value:
        yield Case(value)


def _from_mapping(tests: Mapping[str, Any], function: str | None) -> Iterator[Case]:
    if tests.get("test_cases"):
        yield from _cases(tests["test_cases"], function)
        return
    if tests.get("testtype") == "functional" and not function:
        raise ValueError("the row's tests call a function, and have no `fn_name`")
    if "inputs" in tests and "outputs" in tests:
        pairs = list(zip(tests["inputs"], tests["outputs"], strict=True))
    elif "input" in tests and "output" in tests:
        are_columns = isinstance(tests["input"], list) and not function
        pairs = list(zip(tests["input"], tests["output"], strict=True)) if are_columns else [
            (tests["input"], tests["output"])
        ]  # fmt: skip
    else:
        raise ValueError(f"a test has {', '.join(map(str, tests)):.100}, in place of `input` and `output`")
    may_be_wrapped = "outputs" in tests and all(isinstance(output, list) and len(output) == 1 for _, output in pairs)
    for given, expected in pairs:
        yield (
            _call(function, given, expected, may_be_wrapped)
            if function
            else Case(_as_lines(given), _as_lines(expected))
        )


def _call(function: str, arguments: Any, expected: Any, may_be_wrapped: bool) -> Case:
    """A test of a function or of a LeetCode class. In some of APPS's rows, every expected result is in a list."""
    if isinstance(arguments, str):  # One JSON value a line.
        arguments, expected = [json.loads(line) for line in arguments.splitlines()], json.loads(expected)
    accepted = [expected, *expected] if may_be_wrapped else [expected]
    target = f"(getattr(Solution(), {function!r}) if 'Solution' in globals() else globals()[{function!r}])"
    return Case(f"import json; assert json.loads(json.dumps({target}(*{arguments!r}))) in {_as_json(accepted)!r}")


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _as_lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _has_a_check(source: str) -> bool:
    """Whether an assert can be reached. The sandbox also fails a program if none was."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return False
    defined = {top.name: top for top in tree.body if isinstance(top, ast.FunctionDef | ast.ClassDef)}
    run = [node for top in tree.body if top not in defined.values() for node in ast.walk(top)]
    used = {node.id for node in run if isinstance(node, ast.Name)}
    is_entered = any(name in used or _is_collected(definition) for name, definition in defined.items())
    return "assert" in source and (is_entered or any(isinstance(node, ast.Assert) for node in run))


def _is_collected(definition: ast.FunctionDef | ast.ClassDef) -> bool:
    if isinstance(definition, ast.ClassDef):
        return any("TestCase" in ast.unparse(base) for base in definition.bases)
    return definition.name.startswith("test") and not definition.args.args
