defaults:
  - slurm
gpus_per_node: 8
gpu_type: a100
gpu_memory_gb: 39  # set 79 for the larger card
cpus_per_task: 8
