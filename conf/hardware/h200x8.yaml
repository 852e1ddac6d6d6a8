defaults:
  - slurm
gpus_per_node: 8
gpu_type: h200
gpu_memory_gb: 139
cpus_per_task: 8
