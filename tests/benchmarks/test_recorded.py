import json

import pytest
import torch
from transformers import PreTrainedTokenizerFast

from amdllm.models.tiny_config import CHAT_TEMPLATE, END, word_tokenizer
from benchmarks.drafts import tokens_per_step
from benchmarks.step.recorded import Group, Replayed, read_groups

WORDS = [f"w{number}" for number in range(50)]
ROW = {"prompt": "w1 w2", "responses": [f"w1 w2 w3 w1 {END}", "w3 w4"]}


@pytest.fixture(scope="module")
def tokenizer():
    return PreTrainedTokenizerFast(tokenizer_object=word_tokenizer(WORDS), eos_token=END, chat_template=CHAT_TEMPLATE)


def groups_of(rows, folder, tokenizer):
    (file := folder / "responses.jsonl").write_text("".join(f"{json.dumps(row)}\r\n\r\n" for row in rows), "utf-8-sig")
    return read_groups(file, tokenizer)


def test_copies_of_a_group_repeat_in_the_same_places_with_other_tokens(tmp_path, tokenizer):
    workload = Replayed.of("replayed", groups_of([ROW], tmp_path, tokenizer))
    scripts = [workload.row(index, [], tokenizer)["extra_info"] for index in range(2)]
    one, other = (torch.tensor(sum(script["response_ids"], script["prompt_ids"])) for script in scripts)
    assert (workload.prompts * workload.samples, scripts[0]["lengths"]) == (64, [5, 2])
    assert torch.equal(one[:, None] == one, other[:, None] == other)
    assert set(one[one == other].tolist()) == {tokenizer.eos_token_id}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([ROW, {"prompt": "w1", "responses": ["w2"]}], "line 3: a row needs"),
        ([ROW | {"responses": ["w1", ""]}], "line 1: a row needs"),
        ([ROW, ROW | {"responses": ["w1"] * 3}], "the same number"),
        ([], "no rows|empty"),
    ],
)
def test_a_file_of_another_form_is_refused(rows, cause, tmp_path, tokenizer):
    with pytest.raises(SystemExit, match=cause):
        groups_of(rows, tmp_path, tokenizer)


def test_acceptance_counts_only_text_that_a_sibling_has_reached():
    def measured(*responses):
        return tokens_per_step([Group("", [0], list(responses))], 3, True, torch.device("cpu"))

    fresh = list(range(1, 401))
    assert measured(fresh, fresh) == 1
    assert measured([1, 2] * 200, [3, 4] * 200) == pytest.approx(4, rel=0.05)
    # The follower makes up its lag of 100 tokens, and then has nothing ahead of it.
    assert measured(fresh, [*range(500, 600), *fresh[:300]]) == pytest.approx(800 / 700, rel=0.01)
