"""Tuning runs for the arms that measure what tiles do to a whole step of the mixture of experts."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from amdllm.kernels.experts_tiles import SMALL_TILES
from amdllm.tuned_files.moe.files import CONFIGS, LADDER, table_text
from amdllm.tuned_files.training import TILES_FILE
from benchmarks.step.setting import Setting

# Valid on every GPU, and chosen for none.
PLAIN_ROLLOUT_TILE = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 8, "SPLIT_K": 1}


def tuned_folder(setting: Setting, overrides: list[str]) -> Path:
    """Tune for the workload of the latest `moe_amdllm` run, unless that has been done."""
    if not ((folder := setting.folder / "tuned") / TILES_FILE).exists():
        recorded = sorted(setting.folder.glob("runs/moe_amdllm-*/run/workload.json"))
        if not recorded:
            raise SystemExit("Tuning needs the workload of a run: put moe_amdllm before this arm.")
        argv = [f"model={setting.model('qwen3-30b')}", f"tune.workload={recorded[-1].parent}", *overrides]
        subprocess.run([sys.executable, "-m", "amdllm.tune", *argv, f"run.dir={folder}"], check=True)
    return folder


def untuned_folder(setting: Setting, overrides: list[str]) -> Path:
    """The tuning run's files, with small fixed tiles in place of its results."""
    tuned, folder = tuned_folder(setting, overrides), setting.folder / "untuned"
    shutil.copytree(tuned / CONFIGS, folder / CONFIGS, dirs_exist_ok=True)
    for file in (folder / CONFIGS).iterdir():
        file.write_text(table_text(dict.fromkeys(LADDER, PLAIN_ROLLOUT_TILE)))
    tiles = json.loads((tuned / TILES_FILE).read_text())
    gemms = {gemm: {"config": tile.as_config()} for gemm, tile in SMALL_TILES._asdict().items()}
    tiles["architectures"] = {name: {"tokens": {"8192": gemms}} for name in tiles["architectures"]}
    (folder / TILES_FILE).write_text(json.dumps(tiles))
    return folder
