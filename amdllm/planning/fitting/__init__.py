"""From a job and the hardware to what `sft` and `reward_model` need. Neither needs verl."""
