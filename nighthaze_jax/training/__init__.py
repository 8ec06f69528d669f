"""The training loop, the stage contract, sharding, checkpoints and logging."""
