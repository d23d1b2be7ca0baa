"""`sft` and `reward_model`: transformers' Trainer, on the workers of Ray Train."""
