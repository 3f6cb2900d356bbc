"""What computes beneath the fused layers, the attention and the loss. `choice.py` lists each device's."""
