"""Kimi Delta Attention as a layer."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tercet import parallel
from tercet.nn._layer import Layer
from tercet.ops.causal_conv import causal_conv
from tercet.ops.gated_rms_norm import gated_rms_norm
from tercet.ops.kda import kda
from tercet.ops.kda_step import kda_step
from tercet.ops.key_ranges import KeyRanges, as_offsets
from tercet.parallel._sequence import ShardedSequence, check_sequence, check_shard

# A channel starts out forgetting at the product of its head's rate and its own step.
_HEAD_RATES = 1.0, 16.0
_CHANNEL_STEPS = 1e-3, 1e-1

_Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class KdaCache(NamedTuple):
    """All that a layer remembers of ``N`` sequences, however long they are.

    Attributes:
        q, k, v: The convolutions' latest inputs, ``[N, conv_width - 1, channels]``.
        state: fp32 ``[N, value_heads, head_dim, value_dim]``.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    state: Tensor


class KdaOutput(NamedTuple):
    """The layer's output, and the cache after the last token if it was asked for."""

    output: Tensor
    cache: KdaCache | None


class KimiDeltaAttention(Layer):
    """Kimi Linear's attention block::

        q, k, v = silu(conv(W_q x)), silu(conv(W_k x)), silu(conv(W_v x))
        o = kda(l2_norm(q), l2_norm(k), v, gate(W_du W_dd x), beta_limit * sigmoid(W_b x))
        output = W_o (rms_norm(o) * sigmoid(W_gu W_gd x))

    Args:
        dim: The width of the input and output.
        num_heads, head_dim: The heads of queries and keys, and their width.
        value_heads, value_dim: The same for values, by default those of the keys. ``num_heads``
            must divide ``value_heads``.
        gate, lower_bound, beta_limit: As for :func:`tercet.kda`. Kimi Linear's gate is
            ``"softplus"``.
        gate_rank: The width between the two projections of each gate, by default ``value_dim``.
        conv_width, conv_bias: The tokens that a convolution reads, and whether it adds a bias.
        recompute: As for :func:`tercet.kda`. A sharded sequence always recomputes.
        backend: Forces ``"sm90"``, ``"cuda"`` or ``"cpu"``, or ``"reference"`` for plain PyTorch.
        dtype: Of the parameters, except that ``a_log`` and ``dt_bias`` are at least fp32.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        head_dim: int = 128,
        value_heads: int | None = None,
        value_dim: int | None = None,
        gate: str = "bounded",
        lower_bound: float = -5.0,
        beta_limit: float = 1.0,
        gate_rank: int | None = None,
        conv_width: int = 4,
        conv_bias: bool = False,
        norm_eps: float = 1e-5,
        recompute: bool = True,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(backend)
        self._check_sizes(dim=dim, num_heads=num_heads, head_dim=head_dim, conv_width=conv_width)
        self._check_optional_sizes(
            value_heads=value_heads, value_dim=value_dim, gate_rank=gate_rank
        )
        self._check_eps(norm_eps=norm_eps)
        value_heads, value_dim = value_heads or num_heads, value_dim or head_dim
        grouped = value_heads % num_heads == 0
        self._require(grouped, "value_heads", f"a multiple of num_heads, {num_heads}", value_heads)
        known = gate in ("bounded", "softplus")
        self._require(known, "gate", "'bounded' or 'softplus'", repr(gate))
        self._require(lower_bound < 0, "lower_bound", "negative", lower_bound)
        self._require(beta_limit > 0, "beta_limit", "positive", beta_limit)
        self.dim, self.num_heads, self.head_dim = dim, num_heads, head_dim
        self.value_heads, self.value_dim, self.norm_eps = value_heads, value_dim, norm_eps
        self.gate, self.lower_bound, self.beta_limit = gate, lower_bound, beta_limit
        self.recompute = recompute

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        keys, values = num_heads * head_dim, value_heads * value_dim
        decays, rank = value_heads * head_dim, gate_rank or value_dim

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False, **factory)

        def convolution(size: int) -> nn.Conv1d:
            """Holds and draws the parameters, in the shapes that checkpoints have. Never called."""
            return nn.Conv1d(size, size, conv_width, groups=size, bias=conv_bias, **factory)

        self.q_proj, self.q_conv = linear(dim, keys), convolution(keys)
        self.k_proj, self.k_conv = linear(dim, keys), convolution(keys)
        self.v_proj, self.v_conv = linear(dim, values), convolution(values)
        self.decay_down, self.decay_up = linear(dim, rank), linear(rank, decays)
        self.beta_proj = linear(dim, value_heads)
        self.gate_down, self.gate_up = linear(dim, rank), linear(rank, values)
        self.out_proj = linear(values, dim)
        self.norm_weight = nn.Parameter(torch.empty(value_dim, **factory))
        wide = torch.promote_types(self.norm_weight.dtype, torch.float32)
        self.a_log = nn.Parameter(torch.empty(value_heads, device=device, dtype=wide))
        self.dt_bias = nn.Parameter(torch.empty(decays, device=device, dtype=wide))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Spreads memories from one token to a thousand. Submodules reset their own weights."""
        nn.init.ones_(self.norm_weight)
        rates = torch.empty_like(self.a_log).uniform_(*_HEAD_RATES)
        steps = torch.empty_like(self.dt_bias).uniform_(*map(math.log, _CHANNEL_STEPS)).exp()
        if self.gate == "softplus":
            self.a_log.copy_(rates.log())
            self.dt_bias.copy_(steps.expm1().log())
        else:
            decay = steps * rates.repeat_interleave(self.head_dim)
            self.a_log.zero_()
            self.dt_bias.copy_((decay / -self.lower_bound).clamp(max=0.5).logit())

    def forward(
        self,
        x: Tensor,
        offsets: Tensor | Sequence[int] | None = None,
        *,
        cache: KdaCache | None = None,
        output_cache: bool = False,
        sequence: ShardedSequence | None = None,
    ) -> KdaOutput:
        """Attends within ``x``, which is ``[T, dim]`` or ``[B, T, dim]``.

        Args:
            offsets: Cumulative lengths with a leading zero, which cut one row into documents. Later
                tokens are padding: what they hold is ignored, and their output is zero.
            cache: What came before each document or batch row. Gradients flow through it.
            output_cache: Whether to return the cache from which a later call or step continues.
            sequence: Makes ``x`` this rank's shard of a sequence, and replaces the three arguments
                above. The parameters' gradients are then this rank's terms of a sum over the group.
        """
        self._check_tokens(x, self.dim)
        if sequence is not None:
            alone = offsets is None and cache is None and not output_cache
            self._require(alone, "offsets, cache and output_cache", "left out", "a sequence too")
            return KdaOutput(self._shard(x, sequence), None)
        if isinstance(offsets, (KeyRanges, ShardedSequence)):  # what SparseMLA takes here
            need = "cumulative lengths (a ShardedSequence goes in sequence=)"
            self._expect(offsets, Tensor, "offsets", need)
        if offsets is not None:
            offsets = as_offsets(type(self).__name__, "offsets", offsets, x.device)
            x = x.where(torch.arange(x.shape[-2], device=x.device)[:, None] < offsets[-1], 0)
        if cache is not None:
            self._check_cache(cache, x.shape[:-2].numel() if offsets is None else len(offsets) - 1)
        state = None if cache is None else cache.state
        documents = {"offsets": offsets, "output_final_state": output_cache}
        inputs, latest = self._project(x, cache, **documents)
        options = self._options()
        if self.backend != "reference":
            options["recompute"] = self.recompute
        out, state = self._call(kda, *inputs, initial_state=state, **documents, **options)
        return KdaOutput(self._gated(x, out), KdaCache(*latest, state) if output_cache else None)

    def step(self, x: Tensor, cache: KdaCache) -> tuple[Tensor, KdaCache]:
        """Advances ``N`` sequences by one token each, ``[N, dim]``. ``cache`` is left as it is."""
        self._expect(x, Tensor, "x", "a tensor")
        if x.dim() != 2 or x.shape[1] != self.dim:
            self._require(False, "x", f"[N, {self.dim}] in a step", list(x.shape))
        self._check_cache(cache, len(x))
        inputs, latest = self._project(x[:, None], cache, output_final_state=True)
        tokens = (tensor[:, 0] for tensor in inputs)
        out, state = self._call(kda_step, *tokens, cache.state, **self._options())
        return self._gated(x, out), KdaCache(*latest, state)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, gate={self.gate!r}, backend={self.backend!r}"

    def _check_cache(self, cache: KdaCache, sequences: int) -> None:
        self._expect(cache, KdaCache, "cache", "a KdaCache")
        shape = sequences, self.value_heads, self.head_dim, self.value_dim
        if cache.state.shape != shape:
            need = f"{list(shape)}, a state for each sequence"
            self._require(False, "cache.state", need, list(cache.state.shape))

    def _shard(self, x: Tensor, sequence: ShardedSequence) -> Tensor:
        name = type(self).__name__
        check_sequence(name, sequence)
        check_shard(name, "x", x, -2, sequence)
        if self.backend == "reference":
            offsets = sequence.offsets if sequence.packed else None
            return sequence.shard(self.forward(sequence.unshard(x, -2), offsets).output, -2)
        if (tokens := sequence.local_offsets()[-1]) < sequence.local_length:
            x = x.where(torch.arange(x.shape[-2], device=x.device)[:, None] < tokens, 0)
        shared: dict[str, Any] = {"sequence": sequence, "backend": self.backend}

        def convolve(proj: nn.Linear, conv: nn.Conv1d) -> Tensor:
            weight = conv.weight.squeeze(1)
            return parallel.causal_conv(proj(x), weight, conv.bias, activation="silu", **shared)

        q = convolve(self.q_proj, self.q_conv)
        k = convolve(self.k_proj, self.k_conv)
        v = convolve(self.v_proj, self.v_conv)
        q, k, v, g, beta = self._heads(x, q, k, v)
        return self._gated(x, parallel.kda(q, k, v, g, beta, **shared, **self._options()))

    def _project(
        self, x: Tensor, cache: KdaCache | None, **documents: Any
    ) -> tuple[_Inputs, tuple[Tensor, Tensor, Tensor]]:
        """The result of :meth:`_heads`, and the convolutions' final states."""

        def convolve(proj: nn.Linear, conv: nn.Conv1d, index: int) -> Any:
            options = {"activation": "silu", "initial_state": cache[index] if cache else None}
            weight = conv.weight.squeeze(1)
            return self._call(causal_conv, proj(x), weight, conv.bias, **options, **documents)

        q, latest_q = convolve(self.q_proj, self.q_conv, 0)
        k, latest_k = convolve(self.k_proj, self.k_conv, 1)
        v, latest_v = convolve(self.v_proj, self.v_conv, 2)
        return self._heads(x, q, k, v), (latest_q, latest_k, latest_v)

    def _heads(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor) -> _Inputs:
        """The five inputs of :func:`tercet.kda`, given the convolutions' results."""
        q, k = (torch.unflatten(heads, -1, (self.num_heads, self.head_dim)) for heads in (q, k))
        v = torch.unflatten(v, -1, (self.value_heads, self.value_dim))
        g = self.decay_up(self.decay_down(x)).unflatten(-1, (self.value_heads, self.head_dim))
        return q, k, v, g, self.beta_proj(x)

    def _options(self) -> dict[str, Any]:
        """The activations that the operator fuses."""
        gate = {"gate": self.gate, "lower_bound": self.lower_bound}
        parameters = {"a_log": self.a_log, "dt_bias": self.dt_bias}
        return {"normalize": True, "beta_limit": self.beta_limit, **gate, **parameters}

    def _gated(self, x: Tensor, out: Tensor) -> Tensor:
        gate = self.gate_up(self.gate_down(x)).view(out.shape)
        gated = self._call(gated_rms_norm, out, gate, self.norm_weight, eps=self.norm_eps)
        output: Tensor = self.out_proj(gated.flatten(-2))
        return output
