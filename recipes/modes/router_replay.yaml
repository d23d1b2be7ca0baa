# For a mixture of experts: the trainer sends each token to the experts that the rollout chose for it.
actor_rollout_ref:
  actor:
    router_replay: {mode: R3}
