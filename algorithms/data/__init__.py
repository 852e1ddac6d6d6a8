"""From dataset files to tokenised prompts, on the login node."""
