from functools import cache

import pandas

from aiter.jit.core import AITER_CONFIGS
from tests.support.gemm_lines import AITER_HEADER, aiter, linear


@cache
def get_GEMM_A16W16_config_():
    """With pandas, which like aiter's raises at a key that is there twice."""
    table = pandas.read_csv(AITER_CONFIGS.AITER_CONFIG_GEMM_BF16_FILE)
    return table.set_index(AITER_HEADER.split(",")[:10]).to_dict("index")


@cache
def get_GEMM_A16W16_config(tokens, n, k, bias, dtype, otype):
    row = get_GEMM_A16W16_config_().get(("gfx950", 1, tokens, n, k, bias, dtype, otype, False, False))
    row = None if row and row["libtype"] == "flydsl" else row  # As where FlyDSL is not installed.
    print(aiter(linear(tokens, n, k, bias=bias), AITER_CONFIGS.AITER_CONFIG_GEMM_BF16_FILE, row and tokens))
    return row or {"libtype": "torch", "solidx": 0, "kernelName": "Default"}
