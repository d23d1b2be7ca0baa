"""Write the Hugging Face folder."""

import shutil
from pathlib import Path
from typing import Any

from amdllm.exporting.source import Source, TrainedRun
from amdllm.models.overlay import WEIGHT_SUFFIXES
from amdllm.planning.draft import MODEL
from amdllm.problems import first_line, refusal
from amdllm.runs.checkpoints import SEAL


def write_model(run: TrainedRun, source: Source, dtype: str, target: Path) -> None:
    if source.folder == run.path / "model" and dtype == run.dtype:
        shutil.copytree(source.folder, target)
        return
    described = source.folder / "huggingface" if source.is_sharded else source.folder
    trusts_code = any(run.config.get(f"{section}.trust_remote_code") for section in (MODEL, "fit.model_args"))
    try:
        model = _load(source, described, dtype, trusts_code)
    except ImportError as cause:
        raise refusal(f"Merging needs torch and transformers: {cause}.", fix="export where the run trained") from None
    except Exception as cause:  # Of pickle, torch, safetensors or transformers.
        message = f"The weights in {source.folder} cannot be merged: {first_line(cause)}"
        raise refusal(message, fix="give another --step, or let the run finish, which writes its model") from None
    model.save_pretrained(target)
    for path in target.glob("*.safetensors"):  # The library lets only their owner read them.
        shutil.copymode(target / "config.json", path)
    for path in described.iterdir():  # The tokenizer, the generation settings and any code of the model's own.
        is_weights = path.suffix in (*WEIGHT_SUFFIXES, ".pth") or path.name.endswith(".index.json")
        if path.name not in ("config.json", "trainer_state.json", SEAL) and not is_weights:
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, target / path.name)


def _load(source: Source, described: Path, dtype: str, trusts_code: bool) -> Any:
    """Through transformers, which alone knows the names that a checkpoint gives to a module's tensors."""
    import torch
    import transformers

    from amdllm.exporting.shards import merged_weights

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(described, trust_remote_code=trusts_code)
    vars(config).pop("attn_implementation", None)  # An override for the trainer, which verl stores as a setting.
    options = {"config": config, "dtype": getattr(torch, dtype), "output_loading_info": True}
    if not (kind := getattr(transformers, config.architectures[0], None)):
        with torch.device("meta"):
            kind = type(transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trusts_code))
    if source.is_sharded:
        model, found = kind.from_pretrained(None, state_dict=merged_weights(source.folder, options["dtype"]), **options)
        # It would save the names that it was given. Without this note of them it saves the hub's, which vLLM reads.
        vars(model).pop("_weight_conversions", None)
    else:
        model, found = kind.from_pretrained(source.folder, **options)
    for fault in ("missing", "unexpected"):
        if names := sorted(found[f"{fault}_keys"]):
            raise ValueError(f"{len(names)} tensors are {fault}, such as {names[0]}.")
    return model
