"""RL post-training. Start with `loop.py`, then `grpo.py` and `losses.py`."""
