"""Multi-turn environments: the episodes that training, the plan and `evaluate` play, and adapters."""
