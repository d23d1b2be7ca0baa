"""Patches of verl's workers: training engines, rollout servers, agents and reward workers."""

import importlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from amdllm.patches.registry import Mixin, declare, overrides, replaced, when_imported
from amdllm.patches.transformers import ATTENTION_CHOICE

ENGINE_MODULE = "verl.workers.engine.fsdp.transformer_impl"
ENGINE = f"{ENGINE_MODULE}:FSDPEngineWithLMHead"
REPLICA = "verl.workers.rollout.replica:RolloutReplica"
VLLM_SERVER_MODULE = "verl.workers.rollout.vllm_rollout.vllm_async_server"
AGENT_MODULE = "verl.experimental.agent_loop.agent_loop"

# Training engines

CRITIC_LOADER = declare("verl.utils.model:load_valuehead_model", "verl's loader of critics insists on flash-attn.")
REPLACE_LAYERS = declare(
    f"{ENGINE_MODULE}:apply_monkey_patch",
    "verl's copies of some layers call flash-attn whatever attention was chosen, or fail on transformers 5.16.",
)
HAS_TRL = declare(
    "verl.models.transformers.monkey_patch:is_trl_available",
    "Wherever TRL is installed, verl imports its value head, which current versions of TRL no longer have.",
)
QWEN3_5, QWEN2_VL = ("qwen3_5", "qwen3_5_moe"), ("qwen2_vl", "qwen2_5_vl")
WITH_REPLACED_LAYERS = (QWEN3_5, QWEN2_VL, ("glm4v",))
LAYER_CLASS = r"[A-Z]\w+(DecoderLayer|GatedDeltaNet|Attention)"
EMBED_INPUTS = declare(
    "verl.models.transformers.qwen2_vl:_get_input_embeds",
    "For a batch without images, verl runs the tower on a blank one, and takes its output object for a tensor.",
)
FIX_POSITIONS = [
    declare(
        f"verl.workers.{module}:maybe_fix_3d_position_ids",
        "verl misreads a vision-language model's positions if all sequences of a batch are equally long.",
    )
    for module in ("engine_workers", "engine.base")
]
BUILD_FSDP = declare(
    f"{ENGINE}._build_fsdp_module",
    "verl offloads every forward-only model to pinned memory, whatever its keys say. On a CPU it always applies.",
    speeds_up=["resident_reference"],
)
MICRO_BATCHES = declare(
    f"{ENGINE_MODULE}:prepare_micro_batches",
    "The engine has no hook for choosing its micro-batches.",
    speeds_up=["shared_prompts", "skip_zero_gradients", "reuse_log_probs"],
)
FETCH_BATCH = declare(
    "verl.utils.transferqueue_utils:_async_meta_to_realdata",
    "A rank fetches every column of its batch, and copies each for every micro-batch.",
    speeds_up=["quick_steps"],
)
SYNCED_WEIGHTS = declare(
    f"{ENGINE}.get_per_tensor_param", "verl sends some families' weights under transformers' names, which vLLM lacks."
)
SPLIT_EXPERTS = declare(
    f"{ENGINE_MODULE}:unfuse_moe_params",
    "verl splits every family's experts into three tensors each. A sync is then slow, and some families do not load.",
)
LOADS_PACKED = ("qwen2_moe", "qwen3_moe")  # The families that verl splits, and whose packed experts vLLM can load.
GEMMA3_TOWER = re.compile(r"(?<=vision_tower\.)(?!vision_model\.)")
MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
# The engines of amdllm/rl/fast/ override these, and rely on what verl passes between them.
ENGINE_OVERRIDES = (
    declare(
        f"{ENGINE}.forward_backward_batch",
        "The tuned path chooses the micro-batches and the rotary kernel around it.",
        speeds_up=["fused_layers", "fused_experts", "shared_prompts", "skip_zero_gradients", "reuse_log_probs"],
    ),
    declare(
        f"{ENGINE}.prepare_model_inputs",
        "The tuned path adds how the batch is packed, and which tokens to score.",
        speeds_up=["packed_attention", "fused_head", "shared_prompts"],
    ),
    declare(
        f"{ENGINE}.prepare_model_outputs",
        "The fused head returns log-probabilities where verl expects logits.",
        speeds_up=["fused_head", "reuse_log_probs"],
    ),
)


@contextmanager
def attention_implementation(hf_config: Any, name: str | Mapping[str, str], keeps_layers: bool) -> Iterator[None]:
    """Have verl load a policy or a critic with this attention, and with `keeps_layers`, transformers' own layers."""
    from transformers import AutoModelForTokenClassification

    def load_critic(local_path: str, torch_dtype: Any, model_config: Any, trust_remote_code: bool) -> Any:
        return AutoModelForTokenClassification.from_pretrained(
            local_path, dtype=torch_dtype, config=model_config, trust_remote_code=trust_remote_code
        )

    if hf_config.model_type in QWEN2_VL:
        _allow_batches_without_images()
    ATTENTION_CHOICE.set(name, hf_config)
    with CRITIC_LOADER.replaced(CRITIC_LOADER.get() if name == "flash_attention_2" else load_critic):
        forwards = {layer: layer.forward for layer in _replaced_layers(hf_config.model_type) if keeps_layers}
        yield
    for layer, forward in forwards.items():
        layer.forward = forward


def allow_global_layer_attributes() -> AbstractContextManager[None]:
    """Let verl read `num_key_value_heads`, which transformers 5.16 refuses if it differs by layer, as in Gemma 4.

    verl only checks that it suits the Ulysses size.
    """
    from transformers import PreTrainedConfig

    return replaced(PreTrainedConfig, "allow_global_per_layer_attribute_access", True)


def _replaced_layers(model_type: str) -> Iterator[Any]:
    REPLACE_LAYERS.require()
    for family in next((group for group in WITH_REPLACED_LAYERS if model_type in group), ()):
        modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        yield from (each for name, each in vars(modeling).items() if re.fullmatch(LAYER_CLASS, name))


@cache
def _allow_batches_without_images() -> None:
    embed = EMBED_INPUTS.get()

    def embed_inputs(model: Any, tokens: Any, mask: Any, images: Any, videos: Any, *grids: Any) -> Any:
        if images is not None or videos is not None:
            return embed(model, tokens, mask, images, videos, *grids)
        with model.visual.register_forward_hook(lambda _tower, _inputs, output: output.pooler_output):
            return embed(model, tokens, mask, images, videos, *grids)

    EMBED_INPUTS.set(embed_inputs)


def allow_batches_of_equal_lengths() -> None:
    """Keep a vision model's position ids jagged along the tokens when all sequences of a batch are equally long.

    A sequence's position ids are [axes, tokens]. If no length differs, PyTorch takes the axes as the jagged dimension.
    """
    import torch

    def nest_along_tokens(fix: Callable[[Any], None], data: Any) -> None:
        if (positions := data.get("position_ids", None)) is not None and positions.is_nested and positions.dim() == 3:
            values, offsets = positions.values(), data["input_ids"].offsets()
            if values.shape[1] != offsets[-1] or positions.offsets()[-1] != offsets[-1]:
                by_axis = values.unflatten(0, (len(data), -1)).transpose(0, 1).flatten(1)
                data["position_ids"] = torch.nested.nested_tensor_from_jagged(by_axis, offsets, jagged_dim=2)
        fix(data)

    for patch in FIX_POSITIONS:
        patch.set(partial(nest_along_tokens, patch.get()))


def with_checkpoint_names(weights: Iterable[tuple[str, Any]], model_type: str) -> Iterable[tuple[str, Any]]:
    """The tensors of a weight sync, named as in the model's checkpoints wherever vLLM needs that and verl does not."""
    from verl.workers.engine.fsdp.utils import unfuse_moe_params

    def renamed(name: str) -> str:
        if model_type == "mixtral":
            return re.sub(r"\w+", lambda part: MIXTRAL_NAMES.get(part[0], part[0]), name)
        return GEMMA3_TOWER.sub("vision_model.", name) if model_type == "gemma3" else name

    if model_type not in LOADS_PACKED:  # verl leaves the experts packed when it merges an adapter.
        weights = unfuse_moe_params(weights, model_type)
    return ((renamed(name), tensor) for name, tensor in weights)


def experts_never_split() -> AbstractContextManager[None]:
    return SPLIT_EXPERTS.replaced(lambda weights, _model_type: weights)


def experts_kept_packed(hf_config: Any, max_bytes: int) -> AbstractContextManager[None]:
    """Have a weight sync that begins inside this block split only the tensors that are larger than `max_bytes`."""
    if not max_bytes or hf_config.model_type not in LOADS_PACKED or getattr(hf_config, "quantization_config", None):
        return nullcontext()
    split = SPLIT_EXPERTS.get()

    def split_the_large(weights: Iterable[tuple[str, Any]], model_type: str) -> Iterator[tuple[str, Any]]:
        for name, tensor in weights:
            yield from split([(name, tensor)], model_type) if tensor.nbytes > max_bytes else [(name, tensor)]

    return SPLIT_EXPERTS.replaced(split_the_large)


def ignore_trl_without_value_head_on_import() -> None:
    def has_value_head() -> bool:
        folders = spec.submodule_search_locations if (spec := find_spec("trl")) else None
        return any(any(Path(folder).rglob("modeling_value_head.py")) for folder in folders or ())

    when_imported(HAS_TRL.module, lambda _module: HAS_TRL.set(has_value_head))


class OptionalOffload:
    """Keeps an engine's forward-only model on its device if `stays_on_device`.

    This is no `Mixin`, because every engine has it, and its target needs to exist only for those that use it.
    """

    engine_config: Any
    stays_on_device = True

    def initialize(self) -> None:
        if self.stays_on_device:
            BUILD_FSDP.require()
        super().initialize()  # type: ignore[misc]

    def _build_fsdp_module(self, module: Any) -> Any:
        config = replace(self.engine_config, forward_only=False) if self.stays_on_device else self.engine_config
        with replaced(self, "engine_config", config):
            return super()._build_fsdp_module(module)  # type: ignore[misc]


def micro_batches_from(split: Callable[[Any], tuple[list, list[list[int]]]]) -> AbstractContextManager[None]:
    """Have the engine take its micro-batches from `split`. It counts the tokens that normalise the loss beforehand."""
    return MICRO_BATCHES.replaced(lambda data, **_: split(data))


def around_fetching(around: Callable[[Callable, Any], Any]) -> None:
    """Wrap the coroutine with which a rank fetches each batch. `around` takes it and the batch's metadata."""
    FETCH_BATCH.set(partial(around, FETCH_BATCH.get()))


# Rollout servers

ROLLOUT_ADAPTERS = declare(
    "verl.workers.rollout.base:_ROLLOUT_REGISTRY",
    "verl has a public registry for rollout replicas, but none for their worker-side adapters.",
)
SERVER_HANDLE = declare(f"{REPLICA}._server_handle", "A replica has no public way to register its server.")
SERVER_ADDRESS = declare(f"{REPLICA}._server_address", "A replica has no public way to register its address.")
SERVER_CLASS = declare(
    f"{VLLM_SERVER_MODULE}:vLLMReplica.server_class",
    "verl has no setting for its vLLM server's class.",
    speeds_up=["quick_start", "quick_steps"],
)


def register_rollout_adapter(name: str, qualified_class_name: str) -> None:
    ROLLOUT_ADAPTERS.get()[name, "async"] = qualified_class_name


def publish_server(replica: Any, server: Any, address: str) -> None:
    """Store a replica's one server where verl's server manager looks for it."""
    replica.servers = [server]
    SERVER_HANDLE.set(server, replica)
    SERVER_ADDRESS.set(address, replica)


class ChoosingWorkerExtension(Mixin):
    """Has verl's vLLM server give vLLM's workers the subclass's `worker_extension`."""

    worker_extension: type

    @overrides(
        f"{VLLM_SERVER_MODULE}:vLLMHttpServer",
        "A worker that starts early must wait before it allocates memory.",
        speeds_up=["quick_start", "quick_steps"],
    )
    def _get_worker_extension_cls(self) -> str:
        return f"{self.worker_extension.__module__}.{self.worker_extension.__name__}"


def has_custom_worker_extension(rollout_config: Any) -> bool:
    """Whether the user names a worker extension, which then replaces the server's choice."""
    return bool(((rollout_config.engine_kwargs or {}).get("vllm") or {}).get("worker_extension_cls"))


# Agents and reward workers

AGENT_REGISTRY = declare(f"{AGENT_MODULE}:_agent_loop_registry", "The plan checks the names of agents against it.")
CAP_PROMPT = declare(
    f"{AGENT_MODULE}:AgentLoopBase._cap_text_prompt_length",
    "verl's agents cut the start off a prompt that is too long, whatever data.truncation says.",
)
AGENT_FACTORY = declare(
    f"{AGENT_MODULE}:hydra",
    "verl creates an agent loop for each sample with Hydra, which takes milliseconds.",
    speeds_up=["quick_steps"],
)
GENERATE = declare(
    "verl.workers.rollout.llm_server:LLMServerClient.generate",
    "verl spreads a prompt's responses over the replicas, each of which then prefills and stores that prompt.",
    speeds_up=["quick_steps"],
)
SCORE_ONE = declare(
    "verl.experimental.reward_loop.reward_manager.base:RewardManagerBase.run_single",
    "verl's reward managers do not give the prompt to the reward function.",
)


def before_scoring(reward_worker: Any, edit: Callable[[Any], None]) -> None:
    """Have a reward worker call `edit` on the data of each response, before its manager scores that."""
    score = SCORE_ONE.get(reward_worker.reward_manager)

    async def edit_and_score(data: Any) -> Any:
        edit(data)
        return await score(data)

    SCORE_ONE.set(edit_and_score, reward_worker.reward_manager)


def registered_agents() -> list[str]:
    return list(AGENT_REGISTRY.get())


def refuse_to_truncate_prompts() -> None:
    def require_fit(agent: Any, prompt_ids: list[int]) -> list[int]:
        if len(prompt_ids) > (limit := agent.rollout_config.prompt_length):
            raise ValueError(f"a prompt has {len(prompt_ids):,} tokens, and data.max_prompt_length allows {limit:,}")
        return prompt_ids

    CAP_PROMPT.set(require_fit)


def keep_tool_results_whole() -> None:
    """verl 0.9.0 holds a tool's result to the prompt's limit, although the result is part of the response."""
    agents = importlib.import_module(AGENT_MODULE).AgentLoopBase
    if not (render := getattr(agents, "apply_chat_template", None)):
        return

    async def apply_chat_template(agent: Any, *args: Any, **options: Any) -> list[int]:
        with CAP_PROMPT.replaced(list, agent) if options.get("remove_system_prompt") else nullcontext():
            return await render(agent, *args, **options)

    agents.apply_chat_template = apply_chat_template


def create_agent_loops_with(instantiate: Callable[..., Any]) -> None:
    AGENT_FACTORY.set(SimpleNamespace(utils=SimpleNamespace(instantiate=instantiate)))


class RewardInputHook(Mixin):
    """Passes the text that verl builds for a reward model to the subclass's `check_text`."""

    check_text: Callable[[str], None]

    @overrides(
        "verl.experimental.reward_loop.reward_loop:RewardLoopWorker",
        "verl's router retries for six minutes a text that is too long for the reward model.",
    )
    async def _preprocess_reward_inputs(self, data: Any) -> str:
        text = await super()._preprocess_reward_inputs(data)  # type: ignore[misc]
        self.check_text(text)
        return text

    async def reward_model_input(self, data: Any) -> str:
        return await self._preprocess_reward_inputs(data)
