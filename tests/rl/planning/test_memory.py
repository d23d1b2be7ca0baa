"""What the estimate derives and refuses. tests/rl/test_memory_use.py compares it with real tensors."""

from importlib.metadata import version

import pytest

from amdllm.rl.memory.estimate import CACHE, OPTIONS
from amdllm.rl.planning.lengths import DERIVED_BUDGETS
from tests.support.inputs import described_model
from tests.support.plans import OFFLINE, fixes, node, plan, spelt_out

GIB, PARAMETERS = 2**30, 7_615_616_512  # Qwen2-7B's.
JOB = "algorithm.adv_estimator=grpo rollout.n=8 data.max_response_length=3584"
DEFERS = "actor.fsdp_config.use_no_sync_for_gradient_accumulation"
HAS_THE_KEY = version("verl") != "0.9.0"  # That one always defers.
CHECKPOINTING, LORA = "model.enable_gradient_checkpointing", "model.lora_rank=32"


def planned(argv="", *more, platform="mi300x", gpus=8, gib=None):
    machine = node(platform, gpus, gpu_bytes=gib and gib * GIB)
    as_before = f"{DEFERS}=true" if HAS_THE_KEY and "megatron" not in argv else ""
    return plan(*OFFLINE, *spelt_out(f"{JOB} {as_before} {argv}"), *more, nodes=[machine])


def choices(found):
    roles = found.config.actor_rollout_ref
    offloads = roles.actor.fsdp_config.optimizer_offload, roles.actor.fsdp_config.param_offload
    return roles.actor.ppo_max_token_len_per_gpu, roles.model.enable_gradient_checkpointing, *offloads


def test_each_phase_holds_its_own_parts():
    phases = planned(
        "algorithm.adv_estimator=gae actor.use_kl_loss=true rollout.gpu_memory_utilization=0.5"
    ).memory.phases
    assert list(phases) == ["generate", "log_prob", "reference", "values", "update_critic", "update", "weight_sync"]
    generate = phases["generate"]
    assert generate["weights"] == pytest.approx(4 * PARAMETERS / 8, rel=1e-3)
    assert generate["optimizer"] == 2 * generate["weights"]
    assert generate["critic"] == pytest.approx(12 * (PARAMETERS - 152064 * 3584) / 8, rel=1e-3)
    assert generate["rollout"] + generate["kv_cache"] == 96 * GIB
    assert [name for name, parts in phases.items() if "kv_cache" in parts] == ["generate"]


@pytest.mark.skipif(not HAS_THE_KEY, reason="new in verl 0.9.1")
def test_gradients_that_are_reduced_after_each_micro_batch_stay_sharded():
    assert planned(f"{DEFERS}=false").memory.phases["update"]["gradients"] < 2 * PARAMETERS


def test_the_reference_stays_on_the_gpu_where_there_is_room():
    def phases_with_it(argv, **machine):
        found = planned(f"actor.use_kl_loss=true {argv}", **machine)
        is_offloaded = found.config.actor_rollout_ref.ref.fsdp_config.param_offload
        return is_offloaded, sum("reference" in parts for parts in found.memory.phases.values())

    assert phases_with_it("") == (False, 5)
    assert phases_with_it("ref.fsdp_config.param_offload=true") == phases_with_it("memory.check=false") == (True, 1)
    assert phases_with_it("", platform="cuda", gpus=4, gib=62) == (True, 1)
    assert phases_with_it("tuned_path.enabled=false") == (False, 1)


@pytest.mark.parametrize(
    ("argv", "sleeps"),
    [
        ("", False),
        ("rollout.gpu_memory_utilization=0.2", True),
        ("tuned_path.quick_steps=false", True),
        ("data.max_response_length=8192", True),
        ("memory.gpu_gib=96", True),
    ],
)
def test_vllm_stays_resident_only_where_training_does_not_need_its_memory(argv, sleeps):
    found = planned(f"data.train_batch_size=256 data.max_response_length=512 {argv}")
    assert found.problems == [] and found.config.actor_rollout_ref.rollout.free_cache_engine == sleeps
    assert ("kv_cache" in found.memory.phases["update"]) != sleeps


def test_a_rollout_that_never_sleeps_counts_in_every_phase():
    assert all("kv_cache" in parts for parts in planned("rollout.free_cache_engine=false").memory.phases.values())


@pytest.mark.parametrize(("written", "size"), [("30000000000", 30 * 10**9), ("30G", 30 * GIB), ("29.5g", 295 * 10**8)])
def test_a_fixed_cache_is_counted_in_place_of_the_share(written, size):
    found = planned(f"+{CACHE}={written} rollout.gpu_memory_utilization=0.9")
    assert found.problems == [] and found.memory.phases["generate"]["kv_cache"] == size


def test_a_fixed_cache_is_counted_when_spelt_with_dashes():
    found = planned("+rollout.engine_kwargs.vllm.kv-cache-memory-bytes=30G")
    assert found.memory.phases["generate"]["kv_cache"] == 30 * GIB


def test_vllm_does_not_stay_resident_with_a_fixed_cache_that_the_update_needs():
    def sleeps(size):
        found = planned(f"data.train_batch_size=256 data.max_response_length=512 +{CACHE}={size}")
        return found.config.actor_rollout_ref.rollout.free_cache_engine

    assert (sleeps("10G"), sleeps("120G")) == (False, True)


def test_sglang_is_not_held_to_vllms_fixed_cache():
    assert planned(f"rollout.name=sglang +{CACHE}=1G").memory == planned("rollout.name=sglang").memory


def test_lora_trains_few_weights_and_needs_no_reference_of_its_own():
    phases = planned("model.lora_rank=32 actor.use_kl_loss=true").memory.phases
    assert phases["update"]["optimizer"] < 0.05 * phases["update"]["weights"] and "reference" not in phases


@pytest.mark.parametrize(("strategy", "value_bytes"), [("fsdp", 2), ("fsdp2", 4)])
def test_between_micro_batches_each_gpu_holds_whole_gradients(strategy, value_bytes):
    def gradients(argv):
        return planned(f"actor.strategy={strategy} {argv}").memory.phases["update"]["gradients"]

    one_micro_batch = gradients("actor.ppo_mini_batch_size=1 actor.ppo_max_token_len_per_gpu=4096")
    assert gradients("") > PARAMETERS * value_bytes > 1.5 * one_micro_batch


def test_a_micro_batch_may_exceed_its_budget_by_part_of_a_sequence():
    first, second = (planned(f"actor.ppo_max_token_len_per_gpu={size}").memory for size in (5000, 8192))
    assert first.phases["update"] == second.phases["update"]


@pytest.mark.parametrize(
    ("argv", "phase", "strategy"), [("actor.strategy=fsdp2", "update", "fsdp"), (LORA, "weight_sync", "fsdp2")]
)
def test_the_other_fsdp_is_the_fix_where_only_it_fits(argv, phase, strategy):
    broken = planned(f"model={described_model('Qwen3-30B-A3B')} {argv}", gib=141)
    assert f"'{phase}' needs" in broken.problems[0].message and fixes(broken) == spelt_out(f"actor.strategy={strategy}")


@pytest.mark.parametrize("given", ["", "actor.ppo_max_token_len_per_gpu=8192", "memory.check=false"])
def test_a_rank_may_lower_only_token_budgets_that_the_plan_chose(given):
    assert (DERIVED_BUDGETS in planned(given).env) == (not given)


@pytest.mark.long
def test_a_model_with_layers_that_the_estimate_does_not_know_keeps_checkpointing():
    assert choices(planned(f"model={described_model(model_type='stablelm')}", platform="mi355x"))[1] is True


def test_a_larger_card_gets_faster_settings_and_is_used():
    large, usual, small = planned(platform="mi355x"), planned(), planned(platform="cuda", gpus=4, gib=62)
    assert choices(large) == (49152, False, False, False)
    assert choices(usual) == (24576, False, False, False)
    assert choices(small) == (16384, True, True, False)
    for found in (large, usual, small):
        assert found.problems == [] and 0.6 < found.memory.peak[0] / found.memory.gpu_bytes <= 0.85
    assert choices(planned("tuned_path.fused_layers=false")) == (16384, False, False, False)
    assert any("memory estimate, for a GPU of 192 GiB" in derived.reason for derived in usual.derived)


def test_a_large_share_for_the_rollout_does_not_take_the_margin_from_the_update():
    found = planned("rollout.gpu_memory_utilization=0.9")
    totals = {phase: sum(parts.values()) / found.memory.gpu_bytes for phase, parts in found.memory.phases.items()}
    assert found.problems == [] and totals.pop("generate") > 0.9 and max(totals.values()) <= 0.85


def test_what_the_user_sets_stays_and_the_rest_follows():
    assert choices(planned(f"{CHECKPOINTING}=true")) == (131072, True, False, False)
    assert choices(planned("actor.ppo_max_token_len_per_gpu=65536")) == (65536, True, False, False)
    assert choices(planned("memory.check=false")) == (16384, True, False, False)


@pytest.mark.parametrize(
    ("argv", "message", "fix"),
    [
        (
            f"actor.ppo_micro_batch_size_per_gpu=64 {CHECKPOINTING}=false",
            "'update' needs",
            "actor.ppo_micro_batch_size_per_gpu=4",
        ),
        ("rollout.gpu_memory_utilization=0.03", "too small for its weights", "rollout.gpu_memory_utilization=0.1"),
        ("rollout.gpu_memory_utilization=1.0", "'generate' needs", "rollout.gpu_memory_utilization=0.75"),
        (f"+{CACHE}=190G", "'generate' needs", f"++{CACHE}=null"),
        (f"+{CACHE}=1M", "KV cache is 0.9 GiB too small", f"++{CACHE}=null"),
        *((f"+{CACHE}={size}", "cannot read", f"++{CACHE}=null") for size in ("20GB", "1.5G", "2e10", "-1")),
    ],
)
def test_what_does_not_fit_gets_the_cheapest_change_that_does(argv, message, fix):
    broken = planned(argv)
    assert message in broken.problems[0].message and fixes(broken) == spelt_out(fix)
    fixed = planned(argv, *fixes(broken))
    assert fixed.problems == [] and fixed.memory.peak[0] <= fixed.memory.gpu_bytes


def test_what_fits_only_while_responses_are_short_gets_a_warning():
    (problem,) = planned(f"actor.ppo_micro_batch_size_per_gpu=16 {CHECKPOINTING}=false").problems
    assert problem.severity == "warning" and "average half of their limit" in problem.message


def test_what_cannot_fit_is_refused_unless_the_check_is_off():
    large = f"model={described_model('Qwen3-30B-A3B')}"
    (problem,) = planned(large, gpus=2).problems
    assert problem.severity == "error" and "LoRA" in problem.fix
    assert not planned(f"{large} {LORA} actor.strategy=fsdp2", gpus=2).is_broken
    assert not planned(f"{large} memory.check=false", gpus=2).is_broken


def test_an_estimate_that_cannot_be_made_is_reported_as_skipped():
    unknown, megatron = planned(platform="cuda"), planned("model_engine=megatron")
    assert unknown.memory is megatron.memory is None
    assert "size of the GPU" in unknown.problems[0].message and "FSDP only" in megatron.problems[0].message
    assert planned("memory.gpu_gib=141", platform="cuda").as_json()["memory"]["gpu_gib"] == 141


@pytest.mark.parametrize(
    ("argv", "reason"), [("", "not known to fit"), ("ref.fsdp_config.param_offload=true", "is set")]
)
def test_the_plan_says_whether_it_or_the_user_offloaded_the_reference(argv, reason):
    assert reason in planned(f"actor.use_kl_loss=true {argv}", gib=48).tuned_path["resident_reference"].reason


def test_long_responses_get_a_larger_cache_unless_the_share_is_set():
    long = "data.max_response_length=16384 data.train_batch_size=1024"
    shares = [
        planned(argv).config.actor_rollout_ref.rollout.gpu_memory_utilization
        for argv in (long, f"{long} rollout.gpu_memory_utilization=0.5")
    ]
    assert shares == [0.7, 0.5]


def test_a_hybrids_cache_has_a_block_for_each_sequence():
    argv = f"model={described_model('Qwen3.5-27B')}", *spelt_out("rollout.tensor_model_parallel_size=1")
    found = planned("data.max_response_length=512", *argv)
    state_of_16_layers = 16 * 4 * 48 * 128 * 128
    assert found.config.actor_rollout_ref.rollout.max_num_seqs == 1024
    assert found.memory.phases["generate"]["kv_cache"] > 1024 * state_of_16_layers
    assert (
        "recurrent states"
        in planned("data.max_response_length=512 rollout.gpu_memory_utilization=0.5", *argv).problems[0].message
    )


def text_only_hybrid(*options):
    argv = "data.max_prompt_length=256 data.max_response_length=256 data.train_batch_size=640"
    argv += f" actor.ppo_mini_batch_size=64 rollout.tensor_model_parallel_size=1 model={described_model('Qwen3.5-27B')}"
    return planned(argv, *(f"++{OPTIONS}.{each}" for each in ("language_model_only=true", *options)), platform="mi355x")


def test_a_text_only_hybrids_share_rises_until_the_states_of_a_steps_responses_fit():
    found, states, keys_and_values = text_only_hybrid(), 48 * 2 * 48 * 128 * 128, 512 * 16 * 2 * 2 * 4 * 256
    assert found.config.actor_rollout_ref.rollout.gpu_memory_utilization > 0.5
    assert found.memory.phases["generate"]["kv_cache"] > 1.2 * 640 * (4 / 3 * states + keys_and_values)


@pytest.mark.parametrize(
    "option",
    [
        "language_model_only=false",
        "speculative_config={method:mtp,num_speculative_tokens:3}",
        "mamba_ssm_cache_dtype=float32",
    ],
)
def test_a_hybrid_keeps_verls_share_if_vllm_needs_more_than_the_plan_counts(option):
    assert text_only_hybrid(option).config.actor_rollout_ref.rollout.gpu_memory_utilization == 0.5


def test_a_cache_that_would_stay_empty_is_given_up_before_the_reference_is_offloaded():
    def outcome(prompts, more=""):
        job = f"data.train_batch_size={prompts} actor.ppo_mini_batch_size=64 data.max_response_length=512"
        roles = planned(f"{job} actor.use_kl_loss=true {more}", gpus=2, gib=139).config.actor_rollout_ref
        return roles.ref.fsdp_config.param_offload, roles.rollout.gpu_memory_utilization < 0.5

    assert outcome(64) == (False, True) and outcome(1024) == (True, False)
    assert outcome(64, "+mode=dapo algorithm.filter_groups.max_inflight_gen_batches=16") == (True, False)
