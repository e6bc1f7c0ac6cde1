"""Fits a MindSpore network whose residual streams are joined by hyper-parallel's mHC operators.

python examples/mindspore/streams.py
"""

import mindspore
from mindspore import nn, ops

from tercet.compat.mindspore import npu_mhc_post, npu_mhc_pre_sinkhorn

STREAMS, WIDTH = 4, 16


class Block(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        rows = STREAMS * STREAMS + 2 * STREAMS
        self.phi = mindspore.Parameter(0.02 * ops.randn(rows, STREAMS * WIDTH))
        self.alpha = mindspore.Parameter(0.1 * ops.ones(3))
        self.bias = mindspore.Parameter(ops.zeros(rows))
        self.layer = nn.SequentialCell(nn.Dense(WIDTH, 64), nn.GELU(), nn.Dense(64, WIDTH))

    def construct(self, x: mindspore.Tensor) -> mindspore.Tensor:
        h_in, h_post, h_res, *_ = npu_mhc_pre_sinkhorn(x, self.phi, self.alpha, self.bias)
        return npu_mhc_post(x, h_res, self.layer(h_in), h_post)


def main(steps: int = 60) -> None:
    mindspore.set_device("CPU")
    mindspore.set_seed(0)
    model = nn.SequentialCell(Block(), Block())
    optimizer = nn.Adam(model.trainable_params(), learning_rate=0.01)

    def loss_of(x: mindspore.Tensor) -> mindspore.Tensor:
        streams = x.unsqueeze(1).tile((1, STREAMS, 1))
        return (model(streams).mean(axis=1) - x.abs()).square().mean()

    forward_and_backward = mindspore.value_and_grad(loss_of, None, optimizer.parameters)
    for step in range(steps + 1):
        loss, gradients = forward_and_backward(ops.randn(128, WIDTH))
        optimizer(gradients)
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
