"""verl's trainer and engines, extended through their registries."""
