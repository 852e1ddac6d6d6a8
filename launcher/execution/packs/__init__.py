"""Carry out a pack: one process for each allocation, which starts and watches the ranks of several runs."""
