"""Starting runs, here or on SLURM, and what each rank does around the trainer."""
