"""The `transformers` rollout: a server beside each rank, the adapter that sends it weights, and a teacher."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import ray
import torch
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

from amdllm.core.cluster.nodes import pinned_to
from amdllm.generation.engine import Batcher, GenerationRequest, stop_token_ids
from amdllm.models.loading import load_generator
from amdllm.patches.verl_workers import publish_server
from amdllm.rl.fast.start.placement import placement_of_this_process


def server_name(rank: int) -> str:
    return f"transformers_server_{rank}"


class Server:
    def __init__(self, config: Any, model_config: Any, rank: int) -> None:
        self.config, self.rank = config, rank
        self.model_config = model_config = omega_conf_to_dataclass(model_config)
        model = load_generator(
            model_config.local_path,
            config=model_config.hf_config,
            dtype=PrecisionType.to_dtype(config.dtype),
            attn_implementation=None,  # SDPA, where the model has it. verl has asked for flash-attn.
            trust_remote_code=model_config.trust_remote_code,
        )
        self.stop_ids = frozenset() if config.ignore_eos else stop_token_ids(model, model_config.tokenizer)
        self.batcher = Batcher(model, config.max_num_seqs)
        self.weights_step = 0
        self.times_sampled: Counter[tuple[int, ...]] = Counter()

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any) -> TokenOutput:
        prompt = tuple(prompt_ids)
        self.times_sampled[prompt] += sampling_params["temperature"] > 0  # So that a validation shifts no seed.
        tokens_left = self.config.prompt_length + self.config.response_length - len(prompt)
        request = GenerationRequest(
            prompt,
            max_tokens=max(1, sampling_params.get("max_tokens", min(self.config.response_length, tokens_left))),
            temperature=sampling_params["temperature"],
            top_k=sampling_params["top_k"],
            top_p=sampling_params["top_p"],
            stop_ids=self.stop_ids,
            # Seeded by content, so that the order in which requests happen to arrive changes no sample.
            seed=hash((self.config.seed, self.weights_step, prompt, self.times_sampled[prompt], self.rank)),
            wants_routes=self.config.enable_rollout_routing_replay,
        )
        completion = await self.batcher.complete(request)
        return TokenOutput(
            token_ids=completion.token_ids,
            log_probs=completion.log_probs if sampling_params.get("logprobs") else None,
            routed_experts=torch.cat(completion.routes).numpy() if completion.routes else None,
            stop_reason="aborted" if completion.aborted else "completed",
            extra_fields={"global_steps": self.weights_step},
        )

    async def load_weights(self, weights: dict[str, torch.Tensor], step: int) -> None:
        old = self.batcher.model
        # verl names weights as a checkpoint does, and only transformers' loader knows how to map those to modules.
        self.batcher.model = type(old).from_pretrained(None, config=old.config, state_dict=weights, dtype=old.dtype)
        self.weights_step = step
        self.times_sampled.clear()

    async def abort_all_requests(self, **_: Any) -> None:
        await self.batcher.pause()

    async def resume_generation(self) -> None:
        self.batcher.resume()

    async def _hold_no_device_memory(self) -> None:
        pass

    sleep = wake_up = clear_kv_cache = release_kv_cache = resume_kv_cache = _hold_no_device_memory

    async def start_profile(self, **_: Any) -> None:
        """From 0.9.1 on, verl asks the rollout too whenever it profiles a step."""

    stop_profile = start_profile


class Teacher:
    """Gives the log-probabilities of a student's tokens, laid out as verl's vLLM server gives them."""

    def __init__(self, path: str, dtype: str) -> None:
        self.model = load_generator(path, dtype=PrecisionType.to_dtype(dtype))

    @torch.inference_mode()
    def generate(self, prompt_ids: list[int], **_: Any) -> TokenOutput:
        following = torch.tensor([*prompt_ids[1:], 0])[:, None]  # verl ignores the last position.
        logits = self.model(input_ids=torch.tensor([prompt_ids]), use_cache=False).logits[0]
        log_probs = logits.float().log_softmax(-1).gather(1, following)
        return TokenOutput(
            token_ids=[], extra_fields={"prompt_ids": following.tolist(), "prompt_logprobs": log_probs.tolist()}
        )


class CpuReplica(RolloutReplica):
    async def init_colocated(self, resource_pool: Any) -> None:
        """verl starts only a teacher in this way."""
        server = ray.remote(Teacher).options(num_cpus=0).remote(self.model_config.path, self.config.dtype)
        await server.__ray_ready__.remote()
        publish_server(self, server, f"teacher_{self.replica_rank}{self.name_suffix}")

    async def launch_servers(self) -> None:
        name = server_name(self.replica_rank)
        placement = await self.workers[0].__ray_call__.remote(placement_of_this_process)
        same_node = pinned_to(placement.node_id)
        actor = ray.remote(Server).options(name=name, scheduling_strategy=same_node, max_concurrency=100_000)
        server = actor.remote(self.config, self.model_config, self.replica_rank)
        await server.__ray_ready__.remote()
        publish_server(self, server, name)


class WeightSender(BaseRollout):
    async def update_weights(
        self, weights: Iterator[tuple[str, torch.Tensor]], global_steps: int | None = None, **_: Any
    ) -> None:
        server = ray.get_actor(server_name(torch.distributed.get_rank()))
        await server.load_weights.remote(dict(weights), global_steps or 0)

    async def resume(self, tags: list[str]) -> None:
        """The server never gives its memory up."""

    async def release(self) -> None:
        """The server never gives its memory up."""
