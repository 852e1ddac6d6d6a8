defaults:
  - slurm
gpus_per_node: 8
gpu_type: h100
gpu_memory_gb: 79
cpus_per_task: 8
