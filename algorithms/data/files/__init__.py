"""Readers of text files. Each goes through its file once, holding a row at a time, and yields (place, columns)."""
