"""Pack a run into one file for a colleague, and repeat the run from that file."""
