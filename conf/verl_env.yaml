# What verl's own command gives its workers. Planning may not import verl, so a test compares this copy with it.
TOKENIZERS_PARALLELISM: "true"
NCCL_DEBUG: WARN
VLLM_LOGGING_LEVEL: WARN
VLLM_ALLOW_RUNTIME_LORA_UPDATING: "true"
VLLM_DISABLE_COMPILE_CACHE: "1"
HSA_NO_SCRATCH_RECLAIM: "1"
