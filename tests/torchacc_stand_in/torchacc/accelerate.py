from functools import partial
from types import SimpleNamespace

import torch_xla
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy


class Config:
    def __init__(self):
        self.compute, self.dist = SimpleNamespace(), SimpleNamespace(fsdp=SimpleNamespace())


def accelerate(model, config):
    """Asked to shard, it makes one shard: the parameters are renamed, flattened and padded all the same."""
    settings = config.dist.fsdp
    if settings.size == 1:
        return model.to(torch_xla.device())
    layers = {type(module) for module in model.modules() if type(module).__name__ in settings.wrap_layer_cls}
    policy = partial(transformer_auto_wrap_policy, transformer_layer_cls=layers)
    return XlaFullyShardedDataParallel(model, flatten_parameters=settings.flatten_parameters, auto_wrap_policy=policy)
