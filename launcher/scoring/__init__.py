"""Apply a reward to completions that exist already, in a dataset or in a run's log."""
