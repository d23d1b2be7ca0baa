# Answers of several turns, between which the model may use calculator.py. Its chat template must show it tools.
actor_rollout_ref:
  rollout:
    agent: {default_agent_loop: tool_agent}
    multi_turn:
      function_tool_path: builtin:calculator
      format: hermes
      max_assistant_turns: 5
