"""The maths reward: find the final answer, and ask math-verify whether it equals the gold."""
