"""The parts of the tuned path that change a transformers model, for RL and for supervised training alike."""
