"""A platform on which vLLM's V2 model runner runs on a CPU, with its Triton kernels interpreted. It is no GPU."""

from vllm.platforms.interface import Platform, PlatformEnum


class Interpreted(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key, dist_backend = "CPU", "gloo"

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "interpreted_worker.Worker"
        config.compilation_config.mode, config.compilation_config.custom_ops = 0, ["none"]

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, *_, **__):
        return selected_backend.get_path()

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 1 << 30

    @classmethod
    def manual_seed_all(cls, seed):
        pass

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return 0

    @classmethod
    def is_pin_memory_available(cls):
        return False
