"""From a line of overrides to checked, typed settings."""
