"""What the loop stands on: ranks, micro-batches, optimisers, checkpoints and logs."""
