"""Judge a run by its metrics. The trainer does so live and the launcher afterwards, so nothing here imports torch."""
