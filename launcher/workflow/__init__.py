"""From overrides to started runs. The commands and the Python API share this."""
