import json
import signal

import pandas
import pyarrow.parquet
import pytest
from omegaconf import OmegaConf
from verl.utils.dataset.rl_dataset import RLHFDataset

from amdllm.prepare import main
from tests.data.reading import RECORDS, TABLE, VERL_ROW, rows, saved
from tests.support.commands import run


@pytest.fixture
def prepare(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    pandas.DataFrame(RECORDS).to_csv("a.csv")
    return lambda *words: (main(words), *capsys.readouterr())


def lines(*records):
    return "\n".join(map(json.dumps, records))


def test_rows_are_printed_in_utf_8_whatever_the_terminal(tmp_path):
    path = saved(tmp_path / "a.jsonl", lines(*RECORDS))
    result = run("prepare", path, env={"PYTHONIOENCODING": "ascii"})
    assert [json.loads(line) for line in result.stdout.splitlines()] == rows(path)
    assert "prompts from 'question', answers from 'answer'\n2 rows" in result.stderr


def test_json_output_is_one_document(prepare):
    assert json.loads(prepare("a.csv", "a.csv", "--json")[1]) == rows("a.csv") * 2
    assert json.loads(prepare("a.csv", "--json", "--out", "b.parquet")[1]) == {"rows": 2, "out": "b.parquet"}


def test_preparing_what_was_prepared_changes_nothing(prepare):
    prepare("a.csv", "--out", "b.parquet")
    assert prepare("b.parquet")[1] == prepare("a.csv")[1] != ""


def test_a_bad_last_row_leaves_no_output(prepare, tmp_path):
    saved(tmp_path / "b.jsonl", lines(*RECORDS, {"question": "q"}))
    status, printed, told = prepare("b.jsonl")
    assert (status, printed) == (2, "") and "b.jsonl, line 3, field 'answer'" in told
    assert prepare("b.jsonl", "--out", "c.parquet")[0] == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "b.jsonl"]


@pytest.mark.parametrize(
    ("target", "message"),
    [("b.csv", "would not take"), ("b.parquet", "would be overwritten"), ("a.csv/c.parquet", "cannot be written")],
)
def test_a_bad_target_is_refused(target, message, prepare):
    pandas.DataFrame(RECORDS).to_parquet("b.parquet")
    status, _, told = prepare("b.parquet", "--out", target)
    assert status == 2 and message in told


def test_a_field_that_first_appears_in_a_late_batch_is_kept(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr("amdllm.data.parquet.BATCH_ROWS", 2)
    saved(tmp_path / "b.jsonl", lines(*RECORDS * 2, RECORDS[0] | {"level": 3}))
    prepare("b.jsonl", "--out", "c.parquet")
    written = pyarrow.parquet.read_table("c.parquet")["extra_info"].to_pylist()
    assert [(info["index"], info["level"]) for info in written] == [(0, None), (1, None), (2, None), (3, None), (4, 3)]


def test_a_field_with_two_types_is_refused_at_the_row_where_it_changes(prepare, tmp_path):
    saved(tmp_path / "b.jsonl", lines(*(RECORDS[0] | {"id": value} for value in (1, 2, 3, "x", 5))))
    status, _, told = prepare("b.jsonl", "--out", "c.parquet")
    assert status == 2 and "b.jsonl, line 4 does not fit one table" in told and "Field id" in told


def test_verls_own_dataset_loads_what_is_written(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    saved(tmp_path / "b.jsonl", lines(VERL_ROW, RECORDS[0] | {"tags": [], "more": {}}))
    assert prepare("a.csv", "b.jsonl", "--out", "c.parquet")[0] == 0
    dataset = RLHFDataset("c.parquet", tokenizer=None, config=OmegaConf.create({"filter_overlong_prompts": False}))
    read = [(row["raw_prompt"][-1]["content"], row["reward_model"]["ground_truth"]) for row in dataset]
    assert read == [*TABLE, ("What's {1} {2}?", "007"), TABLE[0]]
    assert (dataset[2]["raw_prompt"], dataset[2]["index"]) == (VERL_ROW["prompt"], 4)
