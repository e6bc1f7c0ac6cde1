"""Trains a layer written for FLA to recall the value that followed a key, on Tercet's kernels.

python examples/fla/recall.py
"""

import torch
from fla.ops.kda import chunk_kda
from torch import nn
from torch.nn import functional

import tercet.integrations.fla

SYMBOLS, PAIRS, WIDTH = 16, 6, 128


class Memory(nn.Module):
    """One head, which writes each token under the token before it. It knows nothing of Tercet."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, 4 * WIDTH + 1)
        self.head = nn.Linear(WIDTH, SYMBOLS)
        self.A_log = nn.Parameter(torch.zeros(1))
        self.dt_bias = nn.Parameter(torch.full((WIDTH,), -5.0))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embed(ids)[:, :, None].bfloat16()
        q, k, v, g, beta = x.split(WIDTH, dim=-1)
        out, _ = chunk_kda(
            *(q, k.roll(1, dims=1), v, g, beta.squeeze(-1)),
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            scale=1.0,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
        )
        return self.head(out[:, -1, 0].float())


def questions(batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of key, value, key, value and so on, which end with one key again; and its value."""
    pairs = torch.rand(batch, SYMBOLS).argsort()[:, : 2 * PAIRS].view(batch, PAIRS, 2)
    key, value = pairs[torch.arange(batch), torch.randint(PAIRS, (batch,))].unbind(-1)
    return torch.cat([pairs.flatten(1), key[:, None]], dim=1), value


def main(steps: int = 40) -> float:
    tercet.integrations.fla.enable()  # the only change

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Memory().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for step in range(1, steps + 1):
        ids, answers = (x.to(device) for x in questions(32))
        loss = functional.cross_entropy(model(ids), answers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    return loss.item()


if __name__ == "__main__":
    main()
