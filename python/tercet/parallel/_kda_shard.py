"""KDA on one rank's shard, forward and backward.

The output is affine in the state that enters a stretch. Its *response* ``[T, HV, K]`` is the output
without values, starting from the identity, and that run ends in the transition matrix::

    out = out from zero + response @ S_in           S_out = S_out from zero + transition @ S_in
    dS_in = response.mT @ d_out + transition.mT @ dS_out

One call finds the output from zero and the response, without waiting for any message. One product
corrects the output, another gives the backward pass its summary, and the ordinary backward pass
does the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tercet._backends import launch
from tercet.ops._common import aligned
from tercet.ops._kda_inputs import NUM_TENSORS, fields
from tercet.ops.key_ranges import as_offsets
from tercet.parallel._kda_exchange import Route, Summary
from tercet.parallel._kda_stretches import Stretch

_NUM_PER_TOKEN = 5  # q, k, v, g and beta; a_log and dt_bias follow
_NUM_DIFFERENTIABLE = NUM_TENSORS - 1


def run_shard(
    inputs: Sequence[Any], stretches: Sequence[Stretch], route: Route, backend: str | None
) -> Tensor:
    """The output of a shard, from the batched result of ``op_inputs`` without offsets."""
    job = _Job(tuple(inputs[NUM_TENSORS:]), tuple(stretches), route, backend)
    apply = _Shard.apply
    if torch.compiler.is_compiling():  # as a decorator, this would import the compiler for everyone
        apply = torch.compiler.disable(apply)
    out: Tensor = apply(job, *inputs[:_NUM_DIFFERENTIABLE])
    return out


@dataclass(frozen=True)
class _Job:
    """All that a call has beside its tensors."""

    settings: tuple[Any, ...]
    stretches: tuple[Stretch, ...]
    route: Route
    backend: str | None


class _Response(NamedTuple):
    outputs: Tensor
    transition: Tensor | None  # only if the state leaves again


class _Kernels:
    """Runs the operators on stretches, straight into their rows of the shard's results."""

    def __init__(self, job: _Job, tensors: Sequence[Any]) -> None:
        self._fields, self._backend = fields([*tensors, None, *job.settings]), job.backend
        _, k, v, *_ = tensors
        self._device = k.device
        shape = k.shape[0], v.shape[2], k.shape[3], v.shape[3]
        self.like_state: Tensor = k.new_empty((), dtype=torch.float32).expand(shape)

    def check(self, out: Tensor) -> None:
        launch("kda", self._backend, self._device, *self._fields, None, out, None, run=False)

    def forward(self, stretch: Stretch, out: Tensor, state: Tensor | None) -> _Response | None:
        """Writes the output and last state from zero. Returns the response if a state enters."""
        inputs, results = self._inputs(stretch), (None, _rows(out, stretch), state)
        if stretch.before is None:
            self._launch("kda", inputs, *results)
            return None
        g = inputs[3]
        batch, _, heads, width = g.shape
        transition = None if state is None else state.new_empty((batch, heads, width, width))
        response = _Response(out.new_empty(g.shape), transition)
        self._launch("kda_response", inputs, *results, *response)
        return response

    def backward(
        self,
        stretch: Stretch,
        states: tuple[Tensor | None, Tensor | None],
        d_out: Tensor,
        d_tokens: Sequence[Tensor],
    ) -> list[Tensor | None]:
        """Writes the tokens' gradients, and returns this stretch's terms of the parameters'."""
        entering, d_leaving = states
        parameters = self._fields[_NUM_PER_TOKEN:_NUM_DIFFERENTIABLE]
        terms = [None if x is None else x.new_empty(x.shape) for x in parameters]
        given = entering, _rows(d_out, stretch), d_leaving, None
        results = *(_rows(x, stretch) for x in d_tokens), *terms, None
        self._launch("kda_backward", self._inputs(stretch), *given, *results)
        return terms

    def _inputs(self, stretch: Stretch) -> list[Any]:
        inputs = [_rows(x, stretch) for x in self._fields[:_NUM_PER_TOKEN]]
        inputs += self._fields[_NUM_PER_TOKEN:]
        if stretch.offsets is not None:
            inputs[NUM_TENSORS - 1] = as_offsets("kda", "offsets", stretch.offsets, self._device)
        return inputs

    def _launch(self, operator: str, inputs: Sequence[Any], *others: Tensor | None) -> None:
        launch(operator, self._backend, self._device, *inputs, *others)


class _Shard(torch.autograd.Function):
    """In both passes, what other ranks wait for comes first, and what waits for them last."""

    @staticmethod
    def forward(ctx: Any, job: _Job, *tensors: Any) -> Tensor:
        kernels, v = _Kernels(job, tensors), tensors[2]
        out: Tensor = v.new_empty(v.shape)
        kernels.check(out)
        exchange = job.route(job.stretches, kernels.like_state, False)
        responses, summaries = {}, {}
        for stretch in job.stretches:
            if stretch.after is not None:
                state = kernels.like_state.new_empty(kernels.like_state.shape)
                response = responses[stretch] = kernels.forward(stretch, out, state)
                summaries[stretch] = Summary(state, response.transition if response else None)
        exchange.share(summaries)
        for stretch in job.stretches:
            if stretch.after is None:
                responses[stretch] = kernels.forward(stretch, out, None)
        kept: list[Tensor | None] = []
        for stretch in job.stretches:
            if response := responses[stretch]:
                entering = exchange.arrived(stretch)
                _add_response(_rows(out, stretch), response.outputs, entering)
                kept += [*response, entering]
        exchange.close()
        ctx.job = job
        ctx.save_for_backward(*tensors, *kept)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Any) -> tuple[Tensor | None, ...]:
        job: _Job = ctx.job
        saved = ctx.saved_tensors  # before any message: checkpointing repeats the forward pass here
        tensors, kept = saved[:_NUM_DIFFERENTIABLE], saved[_NUM_DIFFERENTIABLE:]
        kernels, d_out = _Kernels(job, tensors), aligned(d_out)
        entered = [stretch for stretch in job.stretches if stretch.before is not None]
        entering = dict(zip(entered, kept[2::3], strict=True))

        exchange = job.route(job.stretches, kernels.like_state, True)
        exchange.share(
            {
                stretch: Summary(_state_gradient(response, _rows(d_out, stretch)), matrix)
                for stretch, response, matrix in zip(entered, kept[::3], kept[1::3], strict=True)
            }
        )
        d_tokens = [x.new_empty(x.shape) for x in tensors[:_NUM_PER_TOKEN]]
        terms = []
        for stretch in sorted(job.stretches, key=lambda s: s.after is not None):
            d_leaving = None if stretch.after is None else exchange.arrived(stretch)
            states = entering.get(stretch), d_leaving
            terms.append(kernels.backward(stretch, states, d_out, d_tokens))
        exchange.close()
        sums = (None if x is None else sum(rest, x) for x, *rest in zip(*terms, strict=True))
        return None, *d_tokens, *sums


def _rows(x: Tensor, stretch: Stretch) -> Tensor:
    length = stretch.stop - stretch.start
    return x if length == x.shape[1] else x.narrow(1, stretch.start, length)


def _add_response(out: Tensor, response: Tensor, state: Tensor) -> None:
    """``out += response @ state`` for each head. A GPU rounds the state, as its sweeps do."""
    with torch.autocast(out.device.type, enabled=False):
        for row, x, y in zip(out.transpose(1, 2), response.transpose(1, 2), state, strict=True):
            if row.is_cuda:
                row.baddbmm_(x, y.to(x.dtype))
            else:
                row += x.float() @ y


def _state_gradient(response: Tensor, d_out: Tensor) -> Tensor:
    """``response.mT @ d_out`` for each head, in fp32."""
    left, right = response.permute(0, 2, 3, 1), d_out.transpose(1, 2)
    with torch.autocast(d_out.device.type, enabled=False):
        if not d_out.is_cuda or d_out.dtype == torch.float32:
            return left.float() @ right.float()
        rows = [torch.bmm(x, y, out_dtype=torch.float32) for x, y in zip(left, right, strict=True)]
    return rows[0][None] if len(rows) == 1 else torch.stack(rows)
