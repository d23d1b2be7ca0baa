"""Load a supervised run's model and tokenizer, and fit the tuned path to the model."""

from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, TrainingArguments

from amdllm.core.problems import first_line, refusal
from amdllm.core.runs.checkpoints import TrainerCheckpoint
from amdllm.models.loading import classifier_class, generator_class
from amdllm.models.turns import PROBE
from amdllm.patches.transformers import ATTENTION_CHOICE, requiring_every_layer
from amdllm.supervised.arguments import TrainArgs
from amdllm.tuned_path.head import fuse_head
from amdllm.tuned_path.model import TunedModel
from amdllm.tuned_path.packing import packed_implementations

PARTS = ("packed_attention", "fused_head", "fused_layers", "fused_experts", "shared_prompts")
MIN_HALVED_WEIGHTS = 2**21  # Norms, routers and convolutions are smaller, and some compute in float32.


def load_model(train_args: TrainArgs) -> tuple[Any, Any]:
    """Load the model and its tokenizer. Weights are float32, since bfloat16 would round small updates away."""
    options = (
        {"dtype": torch.float32} | ({"num_labels": 1} if train_args.scores else {}) | train_args.settings("model_args")
    )
    try:
        model, tokenizer = from_pretrained(train_args, train_args.source, options)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as cause:  # The hub, safetensors, torch and transformers each raise their own types.
        message = f"{train_args.config.model} cannot be loaded: {first_line(cause)}"
        raise refusal(message, "model", "fit.model_args", fix="check the model's files, and those arguments") from None
    _freeze_towers(model)
    tokenizer.chat_template = train_args.template
    if train_args.scores:
        _choose_pad_token(model, tokenizer)
    else:
        _choose_eos_token(train_args.stop, model, tokenizer)
    return model, tokenizer


def from_pretrained(train_args: TrainArgs, source: str, options: dict[str, Any]) -> tuple[Any, Any]:
    trust = {"trust_remote_code": bool(train_args.settings("model_args").get("trust_remote_code"))}
    # A checkpoint may hold only the text model of what the run started from.
    start = TrainerCheckpoint.of_step(train_args.folder / "checkpoints", train_args.start).path
    resumes = train_args.start and source == train_args.source
    where = {name: options[name] for name in ("revision", "subfolder") if name in options and not resumes}
    config = AutoConfig.from_pretrained(start if resumes else source, **where | trust)
    kind = classifier_class(config) if train_args.scores else generator_class(config)
    with requiring_every_layer():
        return kind.from_pretrained(source, **options | trust), AutoTokenizer.from_pretrained(source, **trust)


def fit_tuned_path(train_args: TrainArgs, model: Any, arguments: TrainingArguments) -> TunedModel:
    keys, given = train_args.config.tuned_path, train_args.settings("model_args")
    has_own_loss = arguments.label_smoothing_factor or getattr(
        model.config.get_text_config(), "output_router_logits", 0
    )
    is_plain = not (has_own_loss or arguments.use_liger_kernel or arguments.torch_compile)
    allowed = {
        "packed_attention": is_plain and "attn_implementation" not in given,
        "fused_head": is_plain and not train_args.scores,
        "fused_layers": is_plain and not train_args.on_cpu,
        "fused_experts": not (train_args.on_cpu or arguments.use_liger_kernel or "experts_implementation" in given),
        "shared_prompts": train_args.config.fit.command != "sft",
    }
    wanted = [part for part in PARTS if keys.enabled and allowed[part] and keys[part]]
    if train_args.scores and "packed_attention" in wanted and not fuse_head(model):
        wanted.remove("packed_attention")
    dtype = torch.bfloat16 if arguments.bf16 else torch.float16 if arguments.fp16 else model.dtype
    tuned = TunedModel(model.config, wanted, dtype, arguments.device, bool(given.get("trust_remote_code")))
    if tuned.choose_mixer():
        ATTENTION_CHOICE.set(packed_implementations(model.config), model.config)
        tuned.pack(model)
        tuned.fuse_layers(model)
    tuned.fuse_head(model)
    tuned.fuse_experts(model)
    tuned.choose_shared_prompts()
    return tuned


def load_reference(train_args: TrainArgs, arguments: TrainingArguments) -> tuple[Any, TunedModel]:
    """DPO's frozen starting model. Its large matrices are stored as autocast would cast them."""
    model, _ = load_model(train_args)
    tuned = fit_tuned_path(train_args, model.requires_grad_(False).eval(), arguments)
    for weight in model.parameters() if arguments.bf16 or arguments.fp16 else ():
        if weight.numel() >= MIN_HALVED_WEIGHTS and weight is not model.get_input_embeddings().weight:
            weight.data = weight.data.to(torch.bfloat16 if arguments.bf16 else torch.float16)
    return model.to(arguments.device), tuned


def tokenize_as_served(tokenizer: Any, text: str) -> list[int]:
    """Tokenize as in RL: verl's reward loop strips a leading BOS, and vLLM's /classify adds the special tokens."""
    return tokenizer(text.removeprefix(tokenizer.bos_token or ""))["input_ids"]


def _freeze_towers(model: Any) -> None:
    """The rows are text, so a vision or audio tower gets no gradient, for which DDP would wait."""
    if model.config.get_text_config() is not model.config:
        head = model.get_output_embeddings() or model.score
        model.requires_grad_(False)
        model.get_decoder().requires_grad_(True)
        head.requires_grad_(True)


def _choose_eos_token(stop: str, model: Any, tokenizer: Any) -> None:
    """Make generation stop at the end of a turn. A base model stops only at the end of a document."""
    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [stops]
    if tokenizer.convert_tokens_to_ids(stop) not in (*stops, tokenizer.eos_token_id):
        tokenizer.eos_token = stop  # The trainer adds it to the model's own settings.


def _choose_pad_token(model: Any, tokenizer: Any) -> None:
    """Pad with a token that ends no text: vLLM scores the last token, and transformers the last that is not padding."""
    last = tokenize_as_served(tokenizer, tokenizer.apply_chat_template(list(PROBE), tokenize=False))[-1]
    others = [token for token in (tokenizer.pad_token_id, *tokenizer.added_tokens_decoder) if token not in (None, last)]
    if not others:  # Making an ordinary token special would change how texts are tokenized.
        tokenizer.add_special_tokens({"pad_token": "<|pad|>"})
        if len(tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.pad_token_id = others[0] if others else tokenizer.pad_token_id
    model.config.pad_token_id = model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
