"""Read a row's tests, in the layouts of the usual datasets."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from amdllm.data.cells import unpacked_structure

# A row's tests are in the first of these groups that it has, or else in its ground truth.
TEST_COLUMNS = (
    ("tests",), ("test_cases",), ("unit_tests",), ("input_output",), ("test_list",), ("verification_info",),
    ("public_tests", "private_tests", "generated_tests"), ("test",),
)  # fmt: skip
SETUP_COLUMNS = ("test_imports", "test_setup_code")


class Case(NamedTuple):
    input: str  # Or assert statements.
    output: str | None = None  # None for asserts.


def cases_of(ground_truth: Any, columns: Mapping[str, Any]) -> list[Case]:
    filled = ([columns[name] for name in group if columns.get(name)] for group in TEST_COLUMNS)
    cases = [case for value in next(filter(None, filled), [ground_truth]) for case in _cases(value)]
    with_input = [case for case in cases if case.output is not None]
    if asserts := [case.input for case in cases if case.output is None]:
        setup = [case.input for name in SETUP_COLUMNS for case in _cases(columns.get(name))]
        source = "\n".join([*setup, *asserts])
        if (entry := columns.get("entry_point")) and "def check(" in source:  # HumanEval leaves the call to us.
            source += f"\ncheck({entry})"
        if _has_a_check(source):
            return [Case(source), *with_input]
    if asserts or not with_input:
        wanted = 'a list of {"input": ..., "output": ...}, or Python statements that run an assert'
        raise ValueError(f"the row has no usable `tests`: {wanted}")
    return with_input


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
    for given, expected in pairs:
        yield _call(function, given, expected) if function else Case(_as_lines(given), _as_lines(expected))


def _call(function: str, arguments: Any, expected: Any) -> Case:
    """A test of a function or of a LeetCode class. APPS wraps some expected results in a list."""
    if isinstance(arguments, str):  # One JSON value a line.
        arguments, expected = [json.loads(line) for line in arguments.splitlines()], json.loads(expected)
    accepted = [expected, *expected] if isinstance(expected, list) and len(expected) == 1 else [expected]
    target = f"(getattr(Solution(), {function!r}) if 'Solution' in globals() else globals()[{function!r}])"
    return Case(f"import json; assert json.loads(json.dumps({target}(*{arguments!r}))) in {_as_json(accepted)!r}")


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _as_lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _has_a_check(source: str) -> bool:
    """Whether the source has an assert statement that runs. Without one, any program would pass."""
    with suppress(SyntaxError, ValueError):
        tree = ast.parse(source)
        runs = any(
            isinstance(each, ast.Assert | ast.Call) for top in tree.body if not _defines(top) for each in ast.walk(top)
        )
        return runs and "assert" in source
    return False


def _defines(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.FunctionDef | ast.ClassDef)
