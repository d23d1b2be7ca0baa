"""What `plan` says of the tuned path, and what it makes of images and of quantised weights."""

import base64
import io
import json
import shutil

import pytest
from PIL import Image
from transformers import AutoConfig

from amdllm.models.images import ImageGrid
from amdllm.rl.fast.decoding.settings import PARTS as DECODE_PARTS
from benchmarks.random_model import ARCHITECTURES
from tests.support.commands import run
from tests.support.inputs import described_model
from tests.support.models import small_config
from tests.support.plans import DATA, OFFLINE, errors, node, qwen_plan, spelt_out

PROCESSOR = {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}


def off(planned):
    return {part: verdict["reason"] for part, verdict in planned.as_json()["tuned_path"].items() if not verdict["on"]}


def with_config(folder, config):
    shutil.copytree(described_model(), folder)
    config.save_pretrained(folder)
    return f"model={folder}"


def test_the_summary_and_the_json_say_which_parts_are_off_and_why():
    done = run("plan", "+recipe=grpo_qwen", "platform=mi300x", *OFFLINE, "output=json")
    parts = json.loads(done.stdout)["tuned_path"]
    assert parts["fused_head"] == {"on": True, "reason": "its family is tested"}
    assert [part for part in parts if not parts[part]["on"]] == ["fused_experts", "skip_zero_gradients", *DECODE_PARTS]
    summary = run("plan", "+recipe=grpo_qwen", "platform=mi300x", *OFFLINE).stdout
    assert "9 of 15 parts. Off: fused_experts (the model is dense)" in " ".join(summary.split())


@pytest.mark.parametrize(
    ("argv", "parts", "reason"),
    [
        ("tuned_path.fused_head=false", {"fused_head", "shared_prompts"}, "tuned_path.fused_head is false"),
        ("model.use_liger=true", {"fused_layers"}, "use_liger is set"),
        ("model.use_remove_padding=false", {"packed_attention", "fused_layers", "shared_prompts"}, "padding is off"),
        ("actor.ppo_epochs=2", {"reuse_log_probs"}, "other uses"),
        ("actor.use_kl_loss=false", {"resident_reference"}, "no reference model"),
    ],
)
@pytest.mark.integration
def test_a_setting_that_rules_a_part_out_is_named(argv, parts, reason):
    found = {part: why for part, why in off(qwen_plan(*spelt_out(argv))).items() if part not in off(qwen_plan())}
    assert found.keys() == parts and reason in " ".join(found.values())


def test_an_untested_version_is_named():
    assert "not tested" in off(qwen_plan(nodes=[node(versions={"transformers": "6.0.0"})]))["packed_attention"]


@pytest.mark.integration
@pytest.mark.parametrize(("family", "is_packed"), [("exaone4", True), ("bloom", False)])
def test_an_unlisted_family_is_tried_by_the_plan(family, is_packed, tmp_path):
    parts = qwen_plan(with_config(tmp_path / "model", small_config(family, head_dim=32))).as_json()["tuned_path"]
    assert parts["packed_attention"]["on"] == is_packed and parts["fused_head"]["on"]
    assert "narrow copy" in parts["packed_attention"]["reason"]


@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_quantised_weights_are_refused(method, tmp_path):
    config = small_config("gpt_oss", quantization_config={"quant_method": method})
    (problem,) = errors(qwen_plan(with_config(tmp_path / "model", config)))
    assert f"has {method} weights" in problem.message and problem.fix == "model= the same model in bfloat16"


def test_a_hybrid_without_its_kernels_gets_a_warning_and_checkpointing():
    planned = qwen_plan(f"model={described_model('Qwen3.5-35B-A3B')}", nodes=[node("mi355x", versions={"fla": None})])
    assert [problem.fix for problem in planned.problems] == ["pip install fla-core, on every node"]
    assert planned.config.actor_rollout_ref.model.enable_gradient_checkpointing


def encoded(width, height):
    Image.new("RGB", (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def with_images(tmp_path):
    """Plans one batch, whose last row has the given image."""

    def planned(image, *argv, model="Qwen3-VL-8B-Instruct", **options):
        folder = shutil.copytree(described_model(model), tmp_path / "model", dirs_exist_ok=True)
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
        (tmp_path / "small.png").write_bytes(encoded(8, 8))
        rows = [{"problem": f"{n} + 1", "answer": "1", "image": "small.png" if n < 7 else image} for n in range(8)]
        (data := tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        sizes = spelt_out("data.train_batch_size=8 actor.ppo_mini_batch_size=8 scoring.rehearse=false")
        return qwen_plan(f"model={folder}", f"data.train_files={data}", DATA[1], *sizes, *argv, **options)

    return planned


def test_an_images_tokens_count_towards_its_prompt(with_images):
    large = "data:image/png;base64," + base64.b64encode(encoded(1024, 640)).decode()
    assert not with_images("small.png").problems
    (problem,) = errors(with_images(large))
    assert "1 of the 8 prompts" in problem.message and "line 8" in problem.message
    assert 640 < int(problem.fix.partition("=")[2]) < 700 and not errors(with_images(large, problem.fix))
    assert not errors(with_images(large, "+data.mm_processor_kwargs.max_pixels=200000"))


def test_an_image_that_cannot_be_opened_is_refused_with_its_row(with_images, tmp_path):
    (tmp_path / "text.png").write_text("no image")
    (problem,) = errors(with_images("text.png"))
    assert "Image 1 of" in problem.message and "line 8" in problem.message and "no known format" in problem.message


def test_images_need_the_library_that_verl_opens_them_with(with_images):
    (problem,) = errors(with_images("small.png", nodes=[node(versions={"qwen_vl_utils": None})]))
    assert "qwen_vl_utils is not installed" in problem.message


def test_images_are_refused_on_a_cpu(with_images):
    planned = with_images("small.png", *spelt_out("platform=cpu rollout.name=transformers"))
    assert any("cannot see images" in problem.message for problem in errors(planned))


def test_gemmas_text_is_packed_and_its_images_are_refused(with_images, tmp_path):
    gemma = with_config(tmp_path / "gemma", small_config("gemma4"))
    assert "packed_attention" not in off(qwen_plan(gemma))
    assert "only on text" in errors(with_images("small.png", gemma))[0].message


@pytest.mark.parametrize(
    ("model", "transformers", "reason"),
    [("qwen3_5", "5.12.1", ""), ("qwen3_5", "5.16.1", "recurrent layers"), ("gemma4", "5.12.1", "too wide")],
)
def test_sequence_parallelism_is_refused_where_verl_cannot_pack(model, transformers, reason, tmp_path):
    wide = {"global_head_dim": 512} if model == "gemma4" else {}
    folder = with_config(tmp_path / model, small_config(model, max_position_embeddings=8192, **wide))
    machine = node(versions={"transformers": transformers, "flash_attn": "2.8.3"})
    found = errors(qwen_plan(folder, *spelt_out("actor.ulysses_sequence_parallel_size=2"), nodes=[machine]))
    assert all(reason in problem.message for problem in found) and bool(found) == bool(reason)


@pytest.mark.parametrize(
    ("argv", "is_cached"),
    [
        ("", False),
        ("data.max_prompt_length=513", True),
        ("rollout.enable_prefix_caching=true", True),
        ("+rollout.engine_kwargs.vllm.mamba_block_size=256", True),
        ("data.val_files=TOOL_ROWS", True),
    ],
)
def test_a_hybrid_caches_prefixes_only_if_a_prompt_can_fill_a_block(argv, is_cached, tmp_path):
    config = AutoConfig.for_model(**ARCHITECTURES["qwen3.5-2b"] | {"model_type": "qwen3_5_text"})
    (rows := tmp_path / "rows.jsonl").write_text('{"problem": "1 + 1", "answer": "2", "agent_name": "tool_agent"}')
    planned = qwen_plan(with_config(tmp_path / "hybrid", config), *spelt_out(argv.replace("TOOL_ROWS", str(rows))))
    assert planned.config.actor_rollout_ref.rollout.enable_prefix_caching == is_cached


def test_the_images_of_an_unlisted_family_are_not_packed(with_images, tmp_path):
    planned = with_images(
        "small.png", with_config(tmp_path / "unlisted", AutoConfig.for_model("qwen2_vl")), "tuned_path.fused_head=false"
    )
    assert "need a mask" in off(planned)["packed_attention"]
    assert "packed_attention" not in planned.env["AMDLLM_TUNED_PATH"].value


@pytest.mark.parametrize(("height", "width"), [(8, 8), (100, 3000), (480, 640), (333, 777), (5000, 7000), (48, 80)])
def test_an_image_is_resized_as_transformers_does_it(height, width):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    sides = smart_resize(*smart_resize(height, width, 32, 4 * 32**2, 16384 * 32**2), 32, 65536, 2**22)
    grid = ImageGrid.of(PROCESSOR, {"max_pixels": 2**22})
    assert grid.tokens(height, width, {}) == sides[0] * sides[1] // 32**2
