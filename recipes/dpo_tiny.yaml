# DPO on the demo's task, from pairs in which the chosen response has more of the right colour.
defaults: [reward_model_tiny]
fit:
  command: dpo
  args:
    max_steps: 40
    save_steps: 20
