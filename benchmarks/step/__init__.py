"""Stock verl beside amdllm: whole steps (`__main__.py`) and the training engine alone (`engine.py`)."""
