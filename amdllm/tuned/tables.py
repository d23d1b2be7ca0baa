"""The content of a tuned file: a kernel config for each batch size."""

import json
from collections.abc import Mapping
from pathlib import Path

from amdllm.problems import first_line, refusal

Config = dict[str, int]
Table = dict[int, Config]

# vLLM takes the nearest entry however far away it is, so a file must cover the whole range.
LADDER = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)


def entry_for(table: Table, tokens: int) -> Config:
    return table[min(table, key=lambda size: abs(size - tokens))]


def read_table(path: Path) -> Table:
    """Refuses what would crash vLLM."""
    fix = "tune again, or take that file away"
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as cause:
        raise refusal(f"{path} cannot be read as JSON: {first_line(cause)}", fix=fix) from None
    if not isinstance(content, dict) or not content.keys() - {"triton_version"}:
        raise refusal(f"{path} holds no batch sizes.", fix=fix)
    content.pop("triton_version", None)
    for key, entry in content.items():
        if not key.strip().isdecimal():
            raise refusal(f"{path} has the key '{key}', and vLLM takes every key for a batch size.", fix=fix)
        if not isinstance(entry, dict) or "BLOCK_SIZE_M" not in entry:
            raise refusal(f"{path}, batch size {key}, is not a kernel config: it has no BLOCK_SIZE_M.", fix=fix)
        if wrong := [name for name, value in entry.items() if not isinstance(value, int)]:
            raise refusal(f"{path}, batch size {key}: {wrong[0]} is not a whole number.", fix=fix)
    return {int(key): entry for key, entry in content.items()}


def table_text(table: Mapping[int, Config]) -> str:
    return json.dumps({str(tokens): table[tokens] for tokens in sorted(table)}, indent=4) + "\n"


def for_sglang(table: Table) -> Table:
    """Its kernel takes no SPLIT_K, and needs the two tile sides that vLLM's int4 default leaves until the launch."""

    def entry(tokens: int, config: Config) -> Config:
        sides = {"BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64} if tokens == 1 else {"BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32}
        return {name: value for name, value in (sides | {"GROUP_SIZE_M": 1} | config).items() if name != "SPLIT_K"}

    return {tokens: entry(tokens, config) for tokens, config in table.items()}
