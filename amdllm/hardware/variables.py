"""Which environment variables shape a run, and which must never travel or be written down."""

import re
from collections.abc import Mapping
from typing import Any

_TUNING = re.compile(
    r"(NCCL|RCCL|TORCH_NCCL|HSA|PYTORCH|VLLM|SGLANG|AITER|HIPBLASLT|VERL|WANDB)_.+"
    r"|GPU_MAX_HW_QUEUES|HIP_FORCE_DEV_KERNARG|CUDA_DEVICE_MAX_CONNECTIONS"
    r"|CUBLAS_WORKSPACE_CONFIG|FLASH_ATTENTION_DETERMINISTIC|PYTHONHASHSEED"
)
_OF_ONE_NODE = re.compile(r".+_(SOCKET_IFNAME|HOST_IP|IB_HCA)")
_SECRET = re.compile(r"(^|_)(secret|password|passwd|credentials?|api_?key|access_key)(_|$)|(^|_)token$", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")
REDACTED = "<redacted>"


def shared_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Those that every worker should have alike. Ray shows them in logs and process lists, so no secret is one."""
    return {
        name: value
        for name, value in env.items()
        if _TUNING.fullmatch(name) and not _OF_ONE_NODE.fullmatch(name) and not _SECRET.search(name)
    }


def redact(data: Any) -> Any:
    """A copy of JSON-like data without the values of secret names, or logins in URLs."""
    if isinstance(data, Mapping):
        return {
            name: REDACTED if _SECRET.search(str(name)) and isinstance(value, str) else redact(value)
            for name, value in data.items()
        }
    if isinstance(data, list | tuple):
        return [redact(item) for item in data]
    return _URL_LOGIN.sub(REDACTED, data) if isinstance(data, str) else data
