"""vLLM as the rollout engine. TRL's bridge starts it and sends it the weights; the requests are ours."""
