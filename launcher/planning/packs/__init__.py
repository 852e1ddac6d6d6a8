"""Packs: several runs of a sweep side by side, in one SLURM job or on this machine."""
