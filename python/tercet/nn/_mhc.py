"""Hyper-connections around any branches, with the fused operator between one and the next."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tercet import reference
from tercet.nn._layer import Layer
from tercet.ops._common import check_tensor
from tercet.ops.mhc import checked_settings, mhc_head, mhc_post, mhc_post_pre, mhc_pre

_Result = TypeVar("_Result")


class Streams(NamedTuple):
    """The residual between two branches. The last branch's output waits here unmerged, so that the
    next :class:`HyperConnection` can merge it while it reads the streams.

    Attributes:
        x: ``[T, n, C]`` or ``[B, T, n, C]``, before the last branch.
        h_out, h_post, h_res: That branch's, as :func:`tercet.mhc_post` takes them.
        pre_mix: After a single-pass connection, its ``h_pre``.
    """

    x: Tensor
    h_out: Tensor | None = None
    h_post: Tensor | None = None
    h_res: Tensor | None = None
    pre_mix: Tensor | None = None

    @classmethod
    def expand(cls, embedding: Tensor, num_streams: int = 4) -> "Streams":
        """Starts every stream as ``embedding``, ``[T, C]`` or ``[B, T, C]``, without a copy."""
        check_tensor("Streams.expand", "embedding", embedding, (2, 3))
        if num_streams < 1:
            raise ValueError(f"Streams.expand: num_streams must be at least 1, got {num_streams}")
        return cls(embedding.unsqueeze(-2).expand(*embedding.shape[:-1], num_streams, -1))

    def merged(self, backend: str | None = None) -> Tensor:
        """The streams as one tensor, with the last branch's output in them."""
        if self.h_out is None or self.h_post is None:
            return self.x
        if backend == "reference":
            return reference.mhc_post(self.x, self.h_out, self.h_post, self.h_res)
        return mhc_post(self.x, self.h_out, self.h_post, self.h_res, backend=backend)

    def collapsed(self, backend: str | None = None) -> Tensor:
        """Ends a model without a head: the streams weighted by ``pre_mix``, or else their mean."""
        x = self.merged(backend)
        if self.pre_mix is None:
            return x.mean(dim=-2)
        return (self.pre_mix[..., None] * x).sum(dim=-2).to(x.dtype)


class _Gated(Layer):
    """A layer with a ``phi``, an ``alpha`` and a ``bias``, which are at least fp32."""

    def __init__(
        self,
        dim: int,
        num_streams: int,
        head: bool,
        backend: str | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(backend)
        self._check_sizes(dim=dim, num_streams=num_streams)
        self.dim, self.num_streams = dim, num_streams
        rows = num_streams if head else num_streams * (num_streams + 2)
        wide = torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)
        factory: dict[str, Any] = {"device": device, "dtype": wide}
        self.phi = nn.Parameter(torch.empty(rows, num_streams * dim, **factory))
        self.alpha = nn.Parameter(torch.empty(1 if head else 3, **factory))
        self.bias = nn.Parameter(torch.empty(rows, **factory))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Starts near a plain residual: read the streams' mean, and add to each with weight 1."""
        n = self.num_streams
        nn.init.normal_(self.phi, std=(n * self.dim) ** -0.5)
        self.alpha.fill_(0.01)
        self.bias.zero_()
        self.bias[:n] = -math.log(max(n - 1, 0.01))
        self.bias[2 * n :: n + 1] = 3.0  # h_res leans to the identity, so the streams can part

    def extra_repr(self) -> str:
        return f"dim={self.dim}, num_streams={self.num_streams}, backend={self.backend!r}"

    def _checked(self, streams: Streams | Tensor) -> Streams:
        if isinstance(streams, Tensor):
            streams = Streams(streams)
        self._expect(streams, Streams, "streams", "Streams or a tensor")
        x, n = streams.x, self.num_streams
        if x.dim() not in (3, 4) or x.shape[-2:] != (n, self.dim):
            need = f"[T, {n}, {self.dim}] or [B, T, {n}, {self.dim}]"
            self._require(False, "streams", need, list(x.shape))
        return streams


class HyperConnection(_Gated):
    """Takes the place of ``x + branch(x)``. Give each branch its own::

        streams = Streams.expand(embedding, 4)
        streams, attended = around_attention(streams, lambda h: attention(norm(h), ranges))
        streams, _ = around_mlp(streams, mlp)
        hidden = head(streams)

    Args:
        single_pass: Collapse with the previous connection's ``h_pre``, as DeepSeek-V4.1 does. The
            first reads stream 0, and the model ends with :meth:`Streams.collapsed`.
        iterations, eps, norm_eps, clamp, variant: As for :func:`tercet.mhc_pre`.
        backend: Forces ``"sm90"``, ``"cuda"``, ``"cpu"`` or ``"reference"``.
        dtype: Of the parameters, which are at least fp32.
    """

    def __init__(
        self,
        dim: int,
        num_streams: int = 4,
        *,
        single_pass: bool = False,
        iterations: int = 20,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        clamp: tuple[float, float] | None = None,
        variant: str = "deepseek",
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, num_streams, False, backend, device, dtype)
        self._check_sizes(iterations=iterations)
        self._check_eps(eps=eps, norm_eps=norm_eps)
        self.single_pass = single_pass
        self.options: dict[str, Any] = {
            "iterations": iterations,
            "eps": eps,
            "norm_eps": norm_eps,
            "clamp": clamp,
            "variant": variant,
        }
        checked_settings(type(self).__name__, **self.options)

    def forward(
        self,
        streams: Streams | Tensor,
        branch: Callable[..., _Result],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Streams, _Result]:
        """Runs ``branch(h_in, *args, **kwargs)`` on the collapsed streams.

        The branch returns its output, shaped as ``h_in``, alone or first in a tuple.

        Returns:
            The new streams, and whatever the branch returned.
        """
        x, h_out, h_post, h_res, pre_mix = self._checked(streams)
        if not callable(branch):
            raise TypeError(
                f"HyperConnection: branch must be callable, got {type(branch).__name__}"
            )
        if self.single_pass and pre_mix is None:
            first_stream = torch.eye(self.num_streams, device=x.device)[0]
            pre_mix = first_stream.expand(x.shape[:-1])
        parameters = self.phi, self.alpha, self.bias
        options = {**self.options, "pre_mix": pre_mix if self.single_pass else None}
        if h_out is None:
            pre = self._call(mhc_pre, x, *parameters, **options)
        else:
            pre = self._call(mhc_post_pre, x, h_out, h_post, h_res, *parameters, **options)
        result = branch(pre.h_in, *args, **kwargs)
        h_out = self._output_of(result, pre.h_in)
        pre_mix = pre.h_pre if self.single_pass else None
        return Streams(pre.streams, h_out, pre.h_post, pre.h_res, pre_mix), result

    def _output_of(self, result: object, h_in: Tensor) -> Tensor:
        output = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(output, Tensor):
            raise TypeError(
                "HyperConnection: branch must return a tensor, alone or first in a tuple, "
                f"got {type(output).__name__}"
            )
        if output.shape != h_in.shape:
            self._require(False, "the branch's output", f"{list(h_in.shape)}", list(output.shape))
        return output.to(h_in.dtype)


class HyperHead(_Gated):
    """Ends the streams with DeepSeek-V4's learned collapse. The model's last norm comes after.

    The arguments are as for :class:`HyperConnection`.
    """

    def __init__(
        self,
        dim: int,
        num_streams: int = 4,
        *,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, num_streams, True, backend, device, dtype)
        self._check_eps(eps=eps, norm_eps=norm_eps)
        self.eps, self.norm_eps = eps, norm_eps

    def forward(self, streams: Streams | Tensor) -> Tensor:
        """Returns ``[T, dim]`` or ``[B, T, dim]``."""
        x = self._checked(streams).merged(self.backend)
        hidden: Tensor = self._call(
            mhc_head, x, self.phi, self.alpha, self.bias, eps=self.eps, norm_eps=self.norm_eps
        )
        return hidden
