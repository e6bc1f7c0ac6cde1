"""Kimi Delta Attention: linear attention with the delta rule and a decay for each key channel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tercet._backends import launch
from tercet.ops._common import (
    aligned,
    check_optional,
    check_tensor,
    empty_like,
    needs_gradient,
    register,
    register_gradient,
    register_last_derivative,
    widened,
)
from tercet.ops._distribute import distributable
from tercet.ops._kda_inputs import (
    NUM_FIELDS,
    NUM_TENSORS,
    SCHEMA,
    Gate,
    fields,
    new_states,
    op_inputs,
    product_flops,
)


@distributable
def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    offsets: Tensor | Sequence[int] | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    scale: float | None = None,
    normalize: bool = False,
    gate: Gate = None,
    lower_bound: float = -5.0,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_limit: float | None = None,
    recompute: bool = True,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Runs the gated delta rule. Each document and value head has an fp32 state ``S`` ``[K, V]``::

        S      = exp(g[t])[:, None] * S
        S      = S + beta[t] * outer(k[t], v[t] - k[t] @ S)
        out[t] = scale * q[t] @ S

    Every floating-point tensor gets a gradient, and gradients always repeat bit for bit.

    Args:
        q, k: ``[T, H, K]``, bf16, fp16 or fp32, with ``K <= 256``. Batched input puts ``B`` before
            ``T`` everywhere, and each batch row is a document.
        v: ``[T, HV, V]``, in the type of ``q``. Value head ``h`` uses key head ``h // (HV / H)``.
        g: ``[T, HV, K]``: the log decay, at most 0, or the input of ``gate``.
        beta: ``[T, HV]``: the strength of each write. It and ``g`` may be fp32 beside 16-bit ``q``.
        offsets: Cumulative lengths with a leading zero, which cut one row into ``N`` documents.
            These may be empty. Later tokens are ignored, and their results and gradients are zero.
        initial_state: ``[N, HV, K, V]``, with any strides. Zero by default.
        output_final_state: Whether to return each document's last state.
        scale: Defaults to ``K ** -0.5``.
        normalize: Whether to divide ``q`` and ``k`` by ``sqrt(sum of squares + 1e-6)`` first.
        gate: Turns ``z = g + dt_bias`` into the log decay, with ``a = exp(a_log)``. ``"bounded"``
            is ``lower_bound * sigmoid(a * z)``, and ``"softplus"`` is ``-a * softplus(z)``.
        lower_bound: Any negative number; only the bounded gate uses it.
        a_log, dt_bias: ``[HV]`` and ``[HV * K]``, zero by default. They need a ``gate``.
        beta_limit: If given, the strength is ``beta_limit * sigmoid(beta)``. Models use 1, or 2 to
            allow negative eigenvalues.
        recompute: Whether autograd saves only the inputs. If false, ``sm90`` also keeps three to
            four times the size of ``v``, and its backward pass does less. Other backends ignore it.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``.

    Returns:
        ``out``, shaped as ``v``, and the fp32 final state ``[N, HV, K, V]`` or None.
    """
    check_tensor("kda", "q", q)
    check_tensor("kda", "v", v)
    check_optional("kda", "initial_state", initial_state)
    activations = normalize, gate, lower_bound, a_log, dt_bias, beta_limit
    inputs = op_inputs("kda", (q, k, v, g, beta), offsets, scale, *activations)
    initial_state = None if initial_state is None else widened(initial_state)
    save = not recompute and needs_gradient(*inputs[:NUM_TENSORS], initial_state)
    out, final_state, _ = _forward(*inputs, initial_state, output_final_state, save, backend)
    return out, final_state


_DIFFERENTIABLE = (*range(NUM_TENSORS - 1), NUM_FIELDS)  # all tensors but the offsets
_SM90_WIDTH = 128
_MAX_EXTRA_SAVED = 2**24  # 32 MiB of 16-bit elements


def _takes_sm90(k: Tensor, v: Tensor, backend: str | None) -> bool:
    if v.element_size() != 2 or k.shape[-1] != _SM90_WIDTH or v.shape[-1] != _SM90_WIDTH:
        return False
    if backend is None and v.is_cuda and torch.cuda.is_available():
        return torch.cuda.get_device_capability(v.device) == (9, 0)
    return backend == "sm90"


def _allocate(*args: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The last is ``Kda::saved``, as integers so that nothing in PyTorch casts or rounds it."""
    k, v = args[1:3]
    output_final_state, save, backend = args[-3:]
    saved = None
    if save and _takes_sm90(k, v, backend):
        size = 3 * v.numel() + torch.sym_min(v.numel(), _MAX_EXTRA_SAVED)
        saved = v.new_empty(size, dtype=torch.int16)
    return empty_like(v), new_states(args, v if output_final_state else None), saved


def _saved_field(saved: Tensor | None, v: Tensor) -> Tensor | None:
    return None if saved is None or saved.numel() == 0 else saved.view(v.dtype)


@register(
    "kda",
    f"({SCHEMA}, Tensor? initial_state, bool output_final_state, bool save, str? backend)"
    " -> (Tensor, Tensor?, Tensor?)",
    fake=_allocate,
)
def _forward(*args: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    initial_state, _, _, backend = args[NUM_FIELDS:]
    out, final_state, saved = _allocate(*args)
    outputs = out, final_state, _saved_field(saved, out)
    launch("kda", backend, out.device, *fields(args), initial_state, *outputs)
    return out, final_state, saved


def _allocate_gradients(*args: Any) -> tuple[Tensor | None, ...]:
    return tuple([empty_like(args[i]) for i in _DIFFERENTIABLE])


@register(
    "kda_backward",
    f"({SCHEMA}, Tensor? initial_state, Tensor d_out, Tensor? d_final_state, Tensor? saved,"
    f" str? backend) -> ({', '.join(['Tensor?'] * len(_DIFFERENTIABLE))})",
    fake=_allocate_gradients,
)
def _backward(*args: Any) -> tuple[Tensor | None, ...]:
    initial_state, d_out, d_final_state, saved, backend = args[NUM_FIELDS:]
    gradients = _allocate_gradients(*args)
    given = *fields(args), initial_state, aligned(d_out), d_final_state
    launch("kda_backward", backend, d_out.device, *given, _saved_field(saved, args[2]), *gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor | None, ...]) -> None:
    initial_state, _, _, ctx.backend = inputs[NUM_FIELDS:]
    ctx.settings = inputs[NUM_TENSORS:NUM_FIELDS]
    ctx.save_for_backward(*inputs[:NUM_TENSORS], initial_state, output[2])
    ctx.set_materialize_grads(False)


def _gradient(
    ctx: Any, d_out: Tensor | None, d_final: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    *tensors, initial_state, saved = ctx.saved_tensors
    if d_out is None:
        d_out = torch.zeros_like(tensors[2])
    inputs = *tensors, *ctx.settings, initial_state
    *leading, d_initial = _backward(*inputs, d_out, d_final, saved, ctx.backend)
    return *leading, *(None,) * (NUM_FIELDS - len(leading)), d_initial, None, None, None


register_gradient("kda", _gradient, _save)
register_last_derivative("kda")


# The recurrence's three products with the state, whatever else a backend does to run in chunks.
@register_flop_formula(torch.ops.tercet.kda)
def _forward_flops(*shapes: Any, **_: object) -> int:
    return 3 * product_flops(shapes[3], shapes[2][-1])


@register_flop_formula(torch.ops.tercet.kda_backward)
def _backward_flops(*shapes: Any, **_: object) -> int:
    return 6 * product_flops(shapes[3], shapes[2][-1])
