import json
import math

import pytest

from tests.support.commands import run
from tests.support.supervised import planned, train_here, write_chat_model, write_rows


@pytest.mark.integration
def test_dpo_raises_held_out_accuracy_and_a_resume_keeps_its_reference(tmp_path):
    argv = "fit.args.max_steps=12", "fit.args.save_steps=6", "fit.args.warmup_steps=2"
    whole, result = train_here("dpo", tmp_path / "whole", *argv)
    before, after = result["validation_before"], result["validation"]
    assert before["loss"] == pytest.approx(math.log(2)) and before["accuracy"] == 0.5 and after["accuracy"] > 0.75

    with pytest.raises(KeyboardInterrupt):
        train_here("dpo", tmp_path / "resumed", *argv, stop_at=6)
    resumed, _ = train_here("dpo", tmp_path / "resumed", *argv)
    assert resumed.series("train/loss") == pytest.approx(whole.series("train/loss"))

    exported = json.loads(run("export", whole.folder, "--json").stdout)
    assert "12 steps of DPO" in (whole.folder / "export/model/README.md").read_text() and exported["step"] == 12


def test_only_each_sides_response_and_its_end_are_scored(tmp_path):
    pair = {"prompt": "Why?", "chosen": "Because.", "rejected": "No."}
    argv = (
        f"model={write_chat_model(tmp_path / 'model')}",
        f"data.train_files={write_rows(tmp_path / 'p.jsonl', [pair])}",
    )
    (row,) = planned("dpo", *argv, "fit.held_out=0").rows.train.to_pylist()
    scored = [row[side][first:last] for side in ("chosen", "rejected") for first, last in row[f"{side}_spans"]]
    assert scored == ["Because.<|im_end|>", "No.<|im_end|>"]
