"""The kernels under the fused layers, the attention and the loss. `choice.py` lists those of each device."""
