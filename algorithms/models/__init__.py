"""The policy: loading it, and running each prompt once for all its completions."""

import logging

# On import, which PEFT does whenever it is installed, bitsandbytes complains of an optional CPU kernel.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
