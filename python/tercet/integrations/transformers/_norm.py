"""RMSNorm as PyTorch's one kernel, where the stock models make seven passes, most in fp32."""

import torch
from torch import Tensor

from tercet.integrations.transformers._swap import Replacement


class Norm(Replacement):
    summary = "PyTorch's fused RMSNorm"
    optional = True

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight, eps = hidden_states, self.weight, self.variance_epsilon
        if weight.dtype == x.dtype:
            return torch.rms_norm(x, weight.shape, weight, eps).to(x.dtype)
        scaled: Tensor = weight * torch.rms_norm(x, weight.shape, eps=eps)  # it fuses only one type
        return scaled


class V4Norm(Norm):
    """V4 keeps its norms' weights in fp32, which would widen a 16-bit model's activations."""

    optional = False

    def forward(self, hidden_states: Tensor) -> Tensor:
        return super().forward(hidden_states).to(hidden_states.dtype)
