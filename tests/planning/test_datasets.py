import json

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
from verl.utils.reward_score import default_compute_score

from amdllm.data.gsm8k import INSTRUCTION
from tests.support.plans import node, plan, refused

RECORDS = [
    {"question": "Zoë buys 2 bags of 600 nails. How many?", "answer": "2 * 600 = 1,200\n#### 1,200"},
    {"question": "It was 3 degrees and fell by 5.", "answer": "#### -2"},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SMALL = ["+recipe=grpo_tiny", "data.train_batch_size=2"]


def train_rows(source):
    planned = plan(*SMALL, f"data.train_files={source}")
    planned.refuse_if_broken()
    return [row for path, rows in planned.datasets.items() if path.name.startswith("train") for row in rows]


def assert_are_the_records(rows):
    assert [row["reward_model"]["ground_truth"] for row in rows] == ["1200", "-2"]
    assert rows[0]["prompt"] == [{"role": "user", "content": f"{RECORDS[0]['question']} {INSTRUCTION}"}]


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        LINES.replace('"question"', '" Question"').strip().encode(),
    ],
    ids=["plain", "byte-order mark", "UTF-16 with empty lines", "other spelling"],
)
def test_raw_json_lines_become_verls_rows(content, tmp_path):
    (tmp_path / "raw.jsonl").write_bytes(content)
    assert_are_the_records(train_rows(tmp_path / "raw.jsonl"))


def test_gsm8k_is_fetched_by_name_and_converted(tmp_path, monkeypatch):
    def download(repository, name, repo_type):
        assert (repository, name, repo_type) == ("openai/gsm8k", "main/train-00000-of-00001.parquet", "dataset")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "train.parquet")
        return tmp_path / "train.parquet"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_are_the_records(train_rows("builtin:gsm8k-train"))


def test_without_the_hub_the_refusal_offers_a_file_and_unused_validation_is_not_fetched(monkeypatch):
    def download(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    words = [*SMALL, "data.val_files=builtin:gsm8k-test"]
    assert "fix: data.val_files=FILE" in refused(*words)
    unvalidated = plan(*words, "trainer.val_before_train=false", "trainer.test_freq=-1")
    assert not unvalidated.problems and unvalidated.config.data.val_files == unvalidated.config.data.train_files


def test_files_in_verls_schema_are_left_as_they_are(tmp_path):
    (tmp_path / "raw.jsonl").write_text(LINES)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(train_rows(tmp_path / "raw.jsonl")), tmp_path / "v.parquet")
    assert plan(*SMALL, f"data.train_files={tmp_path}/v.parquet").config.data.train_files == f"{tmp_path}/v.parquet"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES.encode() + b'{"question": "q"}', "a.jsonl, line 3, field 'answer' is missing"),
        ("a.jsonl", LINES.encode() + b'{"question": "q", "answer": "7"}', "line 3, field 'answer' does not end in"),
        ("a.jsonl", LINES.encode()[:-9], "line 2 is not JSON"),
        ("a.jsonl", LINES.encode("cp1252"), "line 1 is not UTF-8"),
        ("a.jsonl", b"[1]", "not a JSON object"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.jsonl", LINES.encode().splitlines()[0], "fix: data.train_batch_size=1"),
        ("a.parquet", b"PAR1", "not whole Parquet"),
        ("a.csv", b"question,answer", "not a .jsonl or .parquet"),
    ],
)
def test_a_bad_file_is_refused_with_its_row_and_field(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert message in refused(*SMALL, f"data.train_files={tmp_path / name}", nodes=[node("cpu")])


def test_verls_scorer_accepts_every_reference_answer_of_gsm8k(samples):
    rows = train_rows(f"[{samples}/gsm8k/train.jsonl,{samples}/gsm8k/test.jsonl]")
    assert len(rows) == 7473 + 1319
    for row in rows:
        assert default_compute_score(
            row["data_source"], row["extra_info"]["answer"], row["reward_model"]["ground_truth"]
        )
