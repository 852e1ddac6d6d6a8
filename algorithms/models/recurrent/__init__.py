"""Share prompts in hybrid models, whose recurrent layers carry a state along a sequence in place of keys."""
