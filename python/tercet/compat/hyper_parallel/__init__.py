"""hyper-parallel's entry points, for NVIDIA cards and CPUs."""

from tercet.compat.hyper_parallel.kda import fused_chunk_kda
from tercet.compat.hyper_parallel.mhc import (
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

__all__ = [
    "NpuMhcPostDFunction",
    "NpuMhcPreClampSinkhornDFunction",
    "NpuMhcPreSinkhornDFunction",
    "fused_chunk_kda",
    "npu_mhc_post",
    "npu_mhc_post_backward",
    "npu_mhc_pre_clamp_sinkhorn",
    "npu_mhc_pre_clamp_sinkhorn_backward",
    "npu_mhc_pre_sinkhorn",
    "npu_mhc_pre_sinkhorn_backward",
]
