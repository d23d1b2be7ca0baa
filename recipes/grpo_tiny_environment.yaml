# The demo's model learns a two-turn environment: it must ask which thing is meant before it can name the colour.
defaults: [grpo_tiny]
environment:
  path: pkg://amdllm.environments.examples
  name: HiddenThing
  max_turn_tokens: 1
data:
  max_response_length: 8
actor_rollout_ref:
  actor:
    entropy_coeff: 0.15  # Without it, some runs learn to say "which" so surely that they never try a colour.
trainer:
  total_training_steps: 40
  test_freq: 20
