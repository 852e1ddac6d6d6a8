"""Text-to-SQL rewards: run the model's query and compare its rows with the gold query's."""
