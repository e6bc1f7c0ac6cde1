"""Measures the time until a call returns, with and without autograd's share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tercet.cli.bench import meters
from tercet.cli.bench.problem import Passes


def seconds(
    forward: Callable[[], Tensor], call: meters.Call, passes: Passes, device: torch.device
) -> tuple[float, float]:
    """Tercet's own time for a pass, and its time when autograd records or starts it."""

    def median(call: meters.Call) -> float:
        return meters.median_seconds(call, device, host=True)

    if passes == "forward":
        with torch.enable_grad():
            recorded = median(forward)
        return median(call), recorded
    out = forward()  # which keeps its nodes' saved tensors alive
    nodes = _backward_calls(out)
    with torch.no_grad():
        own = median(lambda: [node.apply(*gradients) for node, gradients in nodes])
    return own, median(call)


def _backward_calls(out: Tensor) -> list[tuple[Any, tuple[Tensor | None, ...]]]:
    """Tercet's nodes in a result's graph, each with the gradients that the engine gives it."""
    calls: list[tuple[Any, tuple[Tensor | None, ...]]] = []
    leaves, seen, pending = [], set(), [out.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        elif node.name().startswith("tercet_"):
            node.register_prehook(lambda gradients, node=node: calls.append((node, gradients)))
    torch.autograd.grad(out, leaves, torch.ones_like(out), retain_graph=True)
    return calls
