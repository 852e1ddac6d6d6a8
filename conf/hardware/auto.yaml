executor: auto
