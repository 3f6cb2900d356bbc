"""From flags to a training engine (DDP, FSDP2, DeepSpeed, XLA), and launching its ranks."""
