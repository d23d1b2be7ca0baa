import pytest

from amdllm.rl.config import TunedPath
from amdllm.rl.fast.decoding.settings import PARTS as DECODE_PARTS
from amdllm.rl.memory.estimate import CACHE
from amdllm.rl.planning.speed import EXECUTOR, FINAL_ONLY, KEEP_COMPILED, NO_BARRIER, SCHEDULER
from tests.support.plans import BASE, cluster, node, plan, qwen_plan, spelt_out

TP = "actor_rollout_ref.rollout.tensor_model_parallel_size"
PARTS = vars(TunedPath()).keys() - {"enabled"}


def executors(planned):
    return [derived.value for derived in planned.derived if derived.key == EXECUTOR]


def test_a_server_of_one_gpu_gets_no_worker_process_and_the_plan_says_so():
    planned = qwen_plan(f"{TP}=1")
    assert executors(planned) == ["uni"]
    assert planned.env[KEEP_COMPILED].owner == "tuned_path.quick_start"


@pytest.mark.parametrize("argv", [[f"{TP}=2"], [f"{TP}=1", f"+{EXECUTOR}=mp"]])
def test_other_servers_keep_their_executor(argv):
    assert not executors(qwen_plan(*argv))


@pytest.mark.parametrize("name", ["VLLM_CACHE_ROOT", "VLLM_DISABLE_COMPILE_CACHE"])
def test_the_users_own_cache_setting_is_kept(name):
    assert KEEP_COMPILED not in qwen_plan(shell={name: "1"}).env


@pytest.mark.parametrize("key", ["quick_start", "enabled"])
def test_nothing_is_derived_with_the_key_off(key):
    planned = qwen_plan(f"{TP}=1", f"tuned_path.{key}=false")
    assert not executors(planned) and KEEP_COMPILED not in planned.env


def test_one_key_turns_off_every_part_in_the_workers():
    on, off = (qwen_plan(f"tuned_path.enabled={value}") for value in ("true", "false"))
    assert set(on.env["AMDLLM_TUNED_PATH"].value.split(",")) == set(on.config.tuned_path) - {"enabled"}
    assert off.env["AMDLLM_TUNED_PATH"].value == ""


@pytest.mark.parametrize("argv", ["", "+mode=async", "tuned_path.quick_steps=false"])
def test_only_a_response_that_is_never_paused_keeps_its_outputs_to_the_end(argv):
    planned = qwen_plan(*argv.split())
    assert (FINAL_ONLY in planned.env) == (SCHEDULER in [derived.key for derived in planned.derived]) == (not argv)


def parts_in_workers(planned):
    return set(planned.env["AMDLLM_TUNED_PATH"].value.split(","))


def speed_warnings(planned):
    return [problem for problem in planned.problems if "speed patches" in problem.message]


@pytest.mark.parametrize(
    ("package", "version", "off"),
    [
        ("verl", "0.10.0", PARTS - {"fused_optimizer", *DECODE_PARTS}),
        ("verl", "unknown", PARTS - {"fused_optimizer", *DECODE_PARTS}),
        ("vllm", "0.28.0", {"quick_start", "quick_steps", *DECODE_PARTS}),
        ("ray", "2.70.0", {"quick_start"}),
        ("transfer_queue", "0.2.0", {"quick_steps"}),
        (
            "transformers",
            "6.0.0",
            {"packed_attention", "fused_head", "fused_layers", "fused_experts", "shared_prompts", "quick_steps"},
        ),
    ],
)
def test_an_untested_version_turns_off_its_speed_patches_with_one_warning(package, version, off):
    planned = qwen_plan(nodes=[node(versions={package: version})])
    in_config = {part for part in PARTS if planned.config.tuned_path[part]}
    assert in_config == parts_in_workers(planned) == PARTS - off
    (warning,) = speed_warnings(planned)
    assert f"{package} {version}" in warning.message and set(warning.keys) == {f"tuned_path.{part}" for part in off}
    assert warning.severity == "warning" and not planned.is_broken


def test_nothing_that_needs_the_patched_server_is_planned_if_any_node_is_untested():
    planned = plan(*BASE, f"{TP}=1", nodes=[*cluster(1), node(ray_id="other", ray_gpus=8, versions={"vllm": "0.28.0"})])
    assert {EXECUTOR, SCHEDULER, CACHE}.isdisjoint(derived.key for derived in planned.derived)
    assert {KEEP_COMPILED, FINAL_ONLY, NO_BARRIER}.isdisjoint(planned.env)


@pytest.mark.parametrize(
    ("argv", "versions"),
    [
        ([], {"verl": "0.9.1", "vllm": "0.27.1.dev0+rocm10", "transformers": "5.12.1", "transfer_queue": "0.1.11"}),
        ([], {"verl": "0.9.1", "vllm": "0.32.0+rocm10", "transformers": "5.16.1", "ray": "2.60.1", "torch": "2.16.0"}),
        (["+mode=sglang"], {"vllm": "0.28.0", "sglang": "0.5.19"}),
    ],
    ids=["26.09", "26.11", "unused"],
)
def test_a_version_that_is_tested_or_not_used_leaves_every_part_on(argv, versions):
    planned = qwen_plan(*argv, nodes=[node(versions=versions)])
    assert parts_in_workers(planned) == PARTS and not speed_warnings(planned)


def test_a_part_that_the_user_sets_stays_on_but_an_untested_vllm_keeps_its_own_scheduler():
    planned = qwen_plan("tuned_path.quick_steps=true", nodes=[node(versions={"vllm": "0.28.0"})])
    assert parts_in_workers(planned) == PARTS - {"quick_start", *DECODE_PARTS}
    assert SCHEDULER not in [derived.key for derived in planned.derived]


@pytest.mark.parametrize(
    ("argv", "sequences", "largest_graph"),
    [
        ("data.train_batch_size=1024", 1024, 1024),
        ("data.train_batch_size=512", 640, 640),
        ("data.train_batch_size=256 rollout.n=4", 256, None),
        ("rollout.max_num_seqs=300", 300, None),
        ("rollout.max_num_batched_tokens=500", 448, 448),
        ("tuned_path.quick_steps=false", 256, None),
        ("workarounds.small_graphs=true", 1024, 64),
    ],
)
def test_a_server_has_sequences_and_graphs_for_its_share_of_a_step(argv, sequences, largest_graph):
    rollout = qwen_plan(*spelt_out(argv)).config.actor_rollout_ref.rollout
    assert (rollout.max_num_seqs, max(rollout.cudagraph_capture_sizes or [None])) == (sequences, largest_graph)


@pytest.mark.parametrize(("argv", "agents"), [([], 8), (["tuned_path.quick_steps=false"], 4)])
def test_a_gpu_gets_an_agent_worker_for_every_two_cores(argv, agents):
    planned = qwen_plan(*argv, nodes=[node(gpus=1, cores=16)])
    assert planned.config.actor_rollout_ref.rollout.agent.num_workers == agents


@pytest.mark.parametrize(
    "argv",
    [
        "",
        "+rollout.engine_kwargs.vllm.moe_backend=triton",
        "+rollout.engine_kwargs.vllm.attention_backend=TRITON_ATTN",
    ],
)
def test_vllm_is_told_the_cache_of_the_estimate_and_does_not_wait(argv):
    planned = plan(*BASE, *spelt_out(argv))
    (cache,) = (derived.value for derived in planned.derived if derived.key == CACHE)
    assert cache == planned.memory.phases["generate"]["kv_cache"] and NO_BARRIER in planned.env


@pytest.mark.parametrize(
    "argv",
    [
        "rollout.gpu_memory_utilization=0.5",
        f"+{CACHE}=1000000000",
        "+rollout.engine_kwargs.vllm.cpu_offload_gb=1",
        "memory.gpu_gib=80",  # A rank holds the whole model while it loads.
        "memory.gpu_gib=288",
        "rollout.max_num_batched_tokens=65536",
        "memory.check=false",
        "tuned_path.quick_start=false",
    ],
)
def test_otherwise_vllm_waits_for_the_ranks_and_measures_free_memory(argv):
    planned = plan(*BASE, *spelt_out(argv))
    assert not planned.is_broken
    assert CACHE not in [derived.key for derived in planned.derived] and NO_BARRIER not in planned.env
