"""Runs as folders: who they are, what they were frozen with, and how they stand."""
