- name: scripted
  _target_: benchmarks.step.agent.ScriptedAgent
