platforms: [rocm]
env:
  RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO: "0"
reason: Ray can hide every GPU from an actor that asks for none, as verl's SGLang server does.
source: verl, trainer/constants_ppo.py
