"""Reading results, from files alone: histories, what they say of a run's health, rankings and the report."""
