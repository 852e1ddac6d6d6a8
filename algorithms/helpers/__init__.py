"""The models that rewards ask for, as the callables that they are handed."""
