executor: local
