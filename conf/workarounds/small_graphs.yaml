platforms: [rocm]
rollout: vllm
min_nodes: 2
settings:
  actor_rollout_ref.rollout.cudagraph_capture_sizes: [1, 2, 4, 8, 16, 32, 64]
reason: Capturing graphs of large batches crashes in multi-node runs.
source: verl 0.9.0, docs/amd_tutorial/amd_vllm_page.rst
