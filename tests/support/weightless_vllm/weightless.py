"""With this folder on the path, the real `vllm serve` runs with no GPU and no model: see weightless_platform.py."""


def name_platform():
    return "weightless_platform.Weightless"
