"""Stock TRL trainers, from the same settings and into the same run folder."""
