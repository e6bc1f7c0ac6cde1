"""hyper-parallel's entry points, for NVIDIA cards and CPUs."""

from tercet.compat.hyper_parallel._attention import (
    NpuSparseFlashMlaDFunction,
    dsa_sparse_attention,
    dsa_sparse_attention_rescale,
    npu_sparse_flash_mla,
    npu_sparse_flash_mla_grad,
)
from tercet.compat.hyper_parallel._dense import (
    NpuDenseLightningIndexerGradKlLossDFunction,
    NpuDenseLightningIndexerSoftmaxLseDFunction,
    npu_dense_lightning_indexer_grad_kl_loss,
    npu_dense_lightning_indexer_softmax_lse,
)
from tercet.compat.hyper_parallel._indexer import (
    NpuLightningIndexerDFunction,
    NpuSparseLightningIndexerGradKlLossDFunction,
    NpuSparseLightningIndexerKlLossGradDFunction,
    dsa_indexer,
    dsa_kl_loss,
    npu_lightning_indexer,
    npu_sparse_lightning_indexer_grad_kl_loss,
    npu_sparse_lightning_indexer_kl_loss_grad,
)
from tercet.compat.hyper_parallel._kda import fused_chunk_kda, fused_chunk_kda_p2p
from tercet.compat.hyper_parallel._mhc import (
    NpuMhcPostDFunction,
    NpuMhcPreClampSinkhornDFunction,
    NpuMhcPreSinkhornDFunction,
    npu_mhc_post,
    npu_mhc_post_backward,
    npu_mhc_pre_clamp_sinkhorn,
    npu_mhc_pre_clamp_sinkhorn_backward,
    npu_mhc_pre_sinkhorn,
    npu_mhc_pre_sinkhorn_backward,
)
from tercet.parallel._kda_boundary import AllGatherBoundary, GroupedAllGatherBoundary

__all__ = [
    "AllGatherBoundary",
    "GroupedAllGatherBoundary",
    "NpuDenseLightningIndexerGradKlLossDFunction",
    "NpuDenseLightningIndexerSoftmaxLseDFunction",
    "NpuLightningIndexerDFunction",
    "NpuMhcPostDFunction",
    "NpuMhcPreClampSinkhornDFunction",
    "NpuMhcPreSinkhornDFunction",
    "NpuSparseFlashMlaDFunction",
    "NpuSparseLightningIndexerGradKlLossDFunction",
    "NpuSparseLightningIndexerKlLossGradDFunction",
    "dsa_indexer",
    "dsa_kl_loss",
    "dsa_sparse_attention",
    "dsa_sparse_attention_rescale",
    "fused_chunk_kda",
    "fused_chunk_kda_p2p",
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
