"""Runs as folders on disk: their identities, their frozen code and inputs, and their status."""

SHARED = ".shared"  # the folder in runs_dir for files that several runs use, such as code snapshots and examples
LEFT_OUT_OF_A_BUNDLE = "left-out"  # the folder that a bundle's run names for each file that the bundle lacks
