"""A vLLM plugin, found when this folder is on PYTHONPATH."""


def name_platform():
    return "interpreted_platform.Interpreted"
