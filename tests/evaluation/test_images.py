"""What the plan of an evaluation makes of rows with images."""

import json
import shutil

import pytest
from PIL import Image
from transformers import AutoTokenizer

from amdllm.core.problems import Refusal
from tests.support.evaluating import CPU, planned, taught_model, write_rows
from tests.support.models import write_random_model
from tests.support.plans import node

GPU = node("mi300x", versions={"transformers": "5.10"})
PROCESSOR = {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 4096, "longest_edge": 2**24}}
TEMPLATE = (
    "{% set content = messages[0].content %}{% if content is string %}{{ content }}{% else %}"
    "{% for part in content %}{{ part.text or '<|image_pad|>' }} {% endfor %}{% endif %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_random_model(folder := tmp_path_factory.mktemp("model"), "qwen3_vl", max_position_embeddings=4096)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens("<|image_pad|>", special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 4096
    (folder / "config.json").write_text(json.dumps(config | {"image_token_id": tokenizer.vocab["<|image_pad|>"]}))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


@pytest.fixture
def data(tmp_path):
    """Flags for rows that differ only in their image."""
    for name, size in {"small": (64, 64), "wide": (640, 64)}.items():
        Image.new("RGB", size).save(tmp_path / f"{name}.png")
    (tmp_path / "text.png").write_text("no image")

    def flags(*images):
        rows = [{"image": image, "question": "say the colour", "answer": "red"} for image in images]
        return f"--data={write_rows(tmp_path / 'rows.jsonl', rows)}", "--scorer=exact"

    return flags


def test_images_tell_examples_apart_and_count_towards_the_prompt(model, data):
    plan = planned(model, *data("small.png", "wide.png", "small.png"), on=GPU)
    assert (len(plan.examples), plan.max_prompt_tokens) == (2, 3 + 2 * 20)
    assert len(planned(model, *data("small.png", "wide.png"), "--max-prompt-tokens=20", on=GPU).examples) == 1


def test_an_image_at_a_url_gets_the_whole_limit(model, data):
    assert planned(model, *data("http://127.0.0.1/a.png"), "--max-prompt-tokens=300", on=GPU).max_prompt_tokens == 300


@pytest.mark.parametrize(
    ("image", "on", "message"),
    [
        ("text.png", GPU, "in no known format"),
        ("small.png", CPU, "only vLLM can see"),
        ("small.png", node("mi300x", versions={"transformers": "5.10", "qwen_vl_utils": None}), "qwen_vl_utils is not"),
    ],
)
def test_images_that_would_not_be_seen_are_refused(image, on, message, model, data):
    with pytest.raises(Refusal, match=message):
        planned(model, *data(image), on=on)


def test_a_model_that_reads_only_text_is_refused(data):
    with pytest.raises(Refusal, match="has no image processor"):
        planned(taught_model(), *data("small.png"), on=GPU)


def test_a_template_that_drops_the_image_is_refused(model, data, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("<|image_pad|>", ""))
    with pytest.raises(Refusal, match="leaves a place for 0"):
        planned(folder, *data("small.png"), on=GPU)
