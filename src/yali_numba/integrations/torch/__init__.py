"""PyTorch: the torch.distributed backend, and ops for torch.compile."""

from ...util import torch_private

torch_private.check()
