"""A stand-in for what vLLM's ROCm platform does to the masks when it is imported."""


def sync_masks(env):
    masks = {env.get("HIP_VISIBLE_DEVICES"), env.get("CUDA_VISIBLE_DEVICES")} - {None, ""}
    if len(masks) > 1:
        raise ValueError("Inconsistent GPU visibility env vars")
    for mask in masks:
        env.update(HIP_VISIBLE_DEVICES=mask, CUDA_VISIBLE_DEVICES=mask)
