"""From a config of another tool to an experiment. What each format's keys mean is in formats/."""
