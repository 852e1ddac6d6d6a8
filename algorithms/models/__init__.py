"""The policy: loading it, and running each prompt once for all its completions."""
