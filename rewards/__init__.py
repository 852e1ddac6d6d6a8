"""Scoring: completions and dataset columns in, numbers out."""
