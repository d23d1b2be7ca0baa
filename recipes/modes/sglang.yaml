# Generate with SGLang. Composed and planned only: this mode has not been run.
actor_rollout_ref:
  rollout: {name: sglang}
