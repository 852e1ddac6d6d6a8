# Your own function: reward=custom reward.function=file.py:name
components: {}
