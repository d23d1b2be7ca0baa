"""Shards as FSDP2's ranks save them in verl: python -m THIS MODEL FOLDER. On a mesh of 2 x 2, with and without LoRA."""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

RANKS = 4


def save(rank, source, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    for kind, shape in [("plain", (RANKS,)), ("lora", (2, 2))]:
        model, actor = AutoModelForCausalLM.from_pretrained(source), folder / kind
        actor.mkdir(exist_ok=True)
        if kind == "lora":
            torch.manual_seed(0)
            settings = LoraConfig(r=3, lora_alpha=6, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
            model = get_peft_model(model, settings)
            if not rank:
                (actor / "lora_train_meta.json").write_text(json.dumps({"r": 3, "lora_alpha": 6}))
                torch.save(model(torch.tensor([[5, 6, 7]])).logits.detach(), folder / "lora_logits.pt")
        fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("ddp", "fsdp")[-len(shape) :]))
        torch.save(model.state_dict(), actor / f"model_world_size_{RANKS}_rank_{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(save, tuple(map(Path, sys.argv[1:])), RANKS, start_method="fork")
