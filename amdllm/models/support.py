"""The architectures that the tuned path is used for."""

# Tokens of these architectures meet only in plain causal attention, and their logits are one linear map.
# A test compares each with transformers' own forward and backward.
ARCHITECTURES = (
    "granite", "granitemoe", "llama", "mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe",
)  # fmt: skip
