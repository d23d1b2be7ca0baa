# REINFORCE++: each token's return, with a KL term, whitened over the whole batch. It needs no groups.
algorithm:
  adv_estimator: reinforce_plus_plus
  use_kl_in_reward: true
actor_rollout_ref:
  actor: {use_kl_loss: false}
