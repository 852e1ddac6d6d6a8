"""Faults at seeded random moments, against runs that were left alone. See __main__.py."""
