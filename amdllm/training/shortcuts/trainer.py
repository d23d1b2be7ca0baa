"""The trainer's side of the shortcuts."""


def with_shortcuts(trainer: type) -> type:
    return trainer
