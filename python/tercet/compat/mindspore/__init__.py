"""hyper-parallel's ``npu_*`` operators on MindSpore's CPU tensors, with gradients.

Each takes the arguments of its namesake in :mod:`tercet.compat.hyper_parallel`.
"""

from tercet.compat import hyper_parallel as _hp
from tercet.compat.hyper_parallel._function import DFunction as _DFunction
from tercet.compat.mindspore._bridge import bridged as _bridged

__all__ = [
    "NpuDenseLightningIndexerGradKlLossDFunction",
    "NpuDenseLightningIndexerSoftmaxLseDFunction",
    "NpuLightningIndexerDFunction",
    "NpuMhcPostDFunction",
    "NpuMhcPreClampSinkhornDFunction",
    "NpuMhcPreSinkhornDFunction",
    "NpuSparseFlashMlaDFunction",
    "NpuSparseLightningIndexerGradKlLossDFunction",
    "NpuSparseLightningIndexerKlLossGradDFunction",
    "npu_dense_lightning_indexer_grad_kl_loss",
    "npu_dense_lightning_indexer_softmax_lse",
    "npu_lightning_indexer",
    "npu_mhc_post",
    "npu_mhc_post_backward",
    "npu_mhc_pre_clamp_sinkhorn",
    "npu_mhc_pre_clamp_sinkhorn_backward",
    "npu_mhc_pre_sinkhorn",
    "npu_mhc_pre_sinkhorn_backward",
    "npu_sparse_flash_mla",
    "npu_sparse_flash_mla_grad",
    "npu_sparse_lightning_indexer_grad_kl_loss",
    "npu_sparse_lightning_indexer_kl_loss_grad",
]

npu_dense_lightning_indexer_grad_kl_loss = _bridged(_hp.npu_dense_lightning_indexer_grad_kl_loss)
"""The indexer's dense KL loss, with its gradients."""

npu_dense_lightning_indexer_softmax_lse = _bridged(_hp.npu_dense_lightning_indexer_softmax_lse)
"""The statistics of the indexer's softmax over all visible keys."""

npu_lightning_indexer = _bridged(_hp.npu_lightning_indexer)
"""Each query's best visible keys, best first."""

npu_mhc_post = _bridged(_hp.npu_mhc_post)
"""Mixes the streams, and adds a layer's output to them."""

npu_mhc_post_backward = _bridged(_hp.npu_mhc_post_backward)
"""The gradients of :func:`npu_mhc_post`, with no graph."""

npu_mhc_pre_clamp_sinkhorn = _bridged(_hp.npu_mhc_pre_clamp_sinkhorn)
""":func:`npu_mhc_pre_sinkhorn` with bounds on Sinkhorn's logits."""

npu_mhc_pre_clamp_sinkhorn_backward = _bridged(_hp.npu_mhc_pre_clamp_sinkhorn_backward)
"""The gradients of :func:`npu_mhc_pre_clamp_sinkhorn`, with no graph."""

npu_mhc_pre_sinkhorn = _bridged(_hp.npu_mhc_pre_sinkhorn)
"""A layer's input from the streams, and the weights for :func:`npu_mhc_post`."""

npu_mhc_pre_sinkhorn_backward = _bridged(_hp.npu_mhc_pre_sinkhorn_backward)
"""The gradients of :func:`npu_mhc_pre_sinkhorn`, with no graph."""

npu_sparse_flash_mla = _bridged(_hp.npu_sparse_flash_mla)
"""V4's attention over a window and compressed keys."""

npu_sparse_flash_mla_grad = _bridged(_hp.npu_sparse_flash_mla_grad)
"""The gradients of :func:`npu_sparse_flash_mla` and its mean probabilities, with no graph."""

npu_sparse_lightning_indexer_grad_kl_loss = _bridged(_hp.npu_sparse_lightning_indexer_grad_kl_loss)
"""The indexer's KL loss against attention over its picks, with its gradients."""

npu_sparse_lightning_indexer_kl_loss_grad = _bridged(_hp.npu_sparse_lightning_indexer_kl_loss_grad)
"""The gradients of the indexer's KL loss against a given target."""


class NpuDenseLightningIndexerGradKlLossDFunction(
    _DFunction, function=npu_dense_lightning_indexer_grad_kl_loss
):
    """``apply`` is :func:`npu_dense_lightning_indexer_grad_kl_loss`."""


class NpuDenseLightningIndexerSoftmaxLseDFunction(
    _DFunction, function=npu_dense_lightning_indexer_softmax_lse
):
    """``apply`` is :func:`npu_dense_lightning_indexer_softmax_lse`."""


class NpuLightningIndexerDFunction(_DFunction, function=npu_lightning_indexer):
    """``apply`` is :func:`npu_lightning_indexer`."""


class NpuMhcPostDFunction(_DFunction, function=npu_mhc_post):
    """``apply`` is :func:`npu_mhc_post`."""


class NpuMhcPreClampSinkhornDFunction(_DFunction, function=npu_mhc_pre_clamp_sinkhorn):
    """``apply`` is :func:`npu_mhc_pre_clamp_sinkhorn`."""


class NpuMhcPreSinkhornDFunction(_DFunction, function=npu_mhc_pre_sinkhorn):
    """``apply`` is :func:`npu_mhc_pre_sinkhorn`."""


class NpuSparseFlashMlaDFunction(
    _DFunction, function=_bridged(_hp.NpuSparseFlashMlaDFunction.apply, "npu_sparse_flash_mla")
):
    """:func:`npu_sparse_flash_mla` with arguments by position. It always returns both results."""


class NpuSparseLightningIndexerGradKlLossDFunction(
    _DFunction, function=npu_sparse_lightning_indexer_grad_kl_loss
):
    """``apply`` is :func:`npu_sparse_lightning_indexer_grad_kl_loss`."""


class NpuSparseLightningIndexerKlLossGradDFunction(
    _DFunction, function=npu_sparse_lightning_indexer_kl_loss_grad
):
    """``apply`` is :func:`npu_sparse_lightning_indexer_kl_loss_grad`."""
