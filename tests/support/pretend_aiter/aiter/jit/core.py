import os
from functools import cache

AITER_META_DIR = os.environ["AITER_META_DIR"]


class _Configs:
    @property
    def AITER_CONFIG_GEMM_BF16_FILE(self):
        return self.get_config_file("AITER_CONFIG_GEMM_BF16")

    @staticmethod
    @cache
    def get_config_file(variable):
        return os.environ.get(variable, f"{AITER_META_DIR}/shipped.csv")


AITER_CONFIGS = _Configs()
