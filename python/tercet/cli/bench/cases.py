"""The benchmark's cases. A case's name begins with its group."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tercet.cli.bench import (
    compressor,
    dense,
    dsa_shard,
    dsa_step,
    indexer_forms,
    kda,
    kda_layer,
    kda_shard,
    mhc,
    model,
    rope,
    sinks,
)
from tercet.cli.bench import contenders as by
from tercet.cli.bench.attention import Attention, V4Layer
from tercet.cli.bench.case import Case, Shape
from tercet.cli.bench.indexer import Divergence, TopK
from tercet.cli.bench.peers.attention import (
    CUDNN_BACKWARD,
    FLASH_MLA,
    TILELANG_BACKWARD,
    TILELANG_FORWARD,
)
from tercet.cli.bench.peers.indexer import CUDNN_KL, CUDNN_TOPK
from tercet.cli.bench.problem import Passes
from tercet.cli.errors import UserError

K = 1024

# Modules that bring groups and cases of their own.
_FAMILIES = (
    dsa_step,
    sinks,
    dense,
    indexer_forms,
    kda,
    dsa_shard,
    kda_shard,
    kda_layer,
    rope,
    compressor,
    mhc,
    model,
)

GROUPS = {
    "forward": "Attention forward",
    "backward": "Attention backward; the output's residual is kept, except in V4's layers",
    "deterministic": "The same backward, deterministic; fill_uninitialized_memory is off",
    "topk": "Indexer scores and top-k",
    "kl": "Sparse KL loss with gradients",
    **{name: title for family in _FAMILIES for name, title in family.GROUPS.items()},
    "cuda": "The cuda backend, forced",
    "host": "Host time of a call",
    "cpu": "The cpu backend, in fp32",
}


def _picked(heads: int, *key_counts: int, lists: str = "") -> dict[str, Attention]:
    return {
        f"{lists}-h{heads}-{keys // K}k".lstrip("-"): Attention(
            8 * K, heads, keys, 2 * K, shuffled=lists == "shuffled", indexed=lists == "indexed"
        )
        for keys in key_counts
    }


def _v4(heads: int, topk: int) -> dict[str, V4Layer]:
    return {
        f"v4-h{heads}-window": V4Layer(32 * K, heads),
        f"v4-h{heads}-ratio4": V4Layer(32 * K, heads, ratio=4, topk=topk),
        f"v4-h{heads}-ratio128": V4Layer(32 * K, heads, ratio=128),
    }


def _attention() -> Iterator[Case]:
    picked = _picked(64, 8 * K, 32 * K, 128 * K) | _picked(128, 8 * K, 32 * K)
    picked |= _picked(64, 32 * K, lists="shuffled")
    picked |= _picked(64, 8 * K, 32 * K, 128 * K, lists="indexed")
    v4 = _v4(64, 512) | _v4(128, 1024)
    short_lists = {
        "h64-k640": Attention(8 * K, 64, 10 * K, 640, width=512),
        "h128-k1152": Attention(8 * K, 128, 10 * K, 1152, width=512),
    }
    forward: dict[str, Shape] = {**_picked(16, 32 * K), **_picked(32, 32 * K), **picked}
    for name, shape in {**forward, **short_lists, **v4}.items():
        tilelang = TILELANG_FORWARD if name in picked else ()
        yield Case(f"forward-{name}", shape, "forward", (by.TERCET, FLASH_MLA, *tilelang))

    backward: dict[str, Shape] = {name: replace(s, residual=True) for name, s in picked.items()}
    backward |= v4
    for name, shape in backward.items():
        yield Case(f"backward-{name}", shape, "backward", (by.TERCET, CUDNN_BACKWARD))
    causal = replace(picked["h64-8k"], causal=True, residual=True)
    peers = CUDNN_BACKWARD, TILELANG_BACKWARD
    yield Case("backward-causal-h64-8k", causal, "backward", (by.TERCET, *peers))
    for name in ("h64-8k", "h64-32k", "h128-8k", "v4-h64-ratio4"):
        contenders = by.TERCET_DETERMINISTIC, by.PLAIN
        yield Case(f"deterministic-{name}", backward[name], "backward", contenders)


def _indexer() -> Iterator[Case]:
    for heads, keys in ((64, 8), (64, 32), (64, 128), (32, 32)):
        shape = TopK(8 * K, heads, keys * K, 2 * K)
        yield Case(f"topk-h{heads}-{keys}k", shape, "forward", (by.TERCET, CUDNN_TOPK))
    kl = Divergence(8 * K, 64, 32 * K, 2 * K)
    yield Case("kl-teacher", replace(kl, teacher=(128, 576)), "both", (by.TERCET, CUDNN_KL))
    yield Case("kl-target", kl, "both", (by.TERCET, CUDNN_KL))


def _cuda_backend() -> Iterator[Case]:
    def case(name: str, shape: Shape, passes: Passes, *peers: by.Contender) -> Case:
        return Case(f"cuda-{name}", shape, passes, (by.TERCET_CUDA, *peers))

    attention, forms = Attention(K, 64, 8 * K, 2 * K), (*by.GATHERED_ATTENTION, by.DENSE_ATTENTION)
    kl = Divergence(K, 64, 32 * K, 2 * K)
    yield case("topk", TopK(K, 64, 32 * K, 2 * K), "forward", by.DENSE_TOPK)
    yield case("forward", attention, "forward", *forms)
    yield case("train", replace(attention, residual=True), "both", *forms)
    yield case("kl-teacher", replace(kl, teacher=(128, 576)), "both", by.GATHERED_KL)
    yield case("kl-target", kl, "both", by.GATHERED_KL)


def _host() -> Iterator[Case]:
    attention = Attention(64, 64, 256, 128)
    yield Case("host-topk", TopK(64, 64, 256, 128), "forward", host_time=True)
    yield Case("host-forward", attention, "forward", host_time=True)
    yield Case("host-backward", attention, "backward", host_time=True)
    yield Case("host-kl-forward", Divergence(64, 64, 256, 128), "forward", host_time=True)
    yield Case("host-kl-backward", Divergence(64, 64, 256, 128), "backward", host_time=True)


def _cpu_backend() -> Iterator[Case]:
    def case(name: str, shape: Shape, passes: Passes, *peers: by.Contender) -> Case:
        return Case(f"cpu-{name}", shape, passes, (by.TERCET, *peers), "cpu")

    small = Attention(256, 4, 256, 32, width=80, value_dim=64, batch=8, causal=True)
    attentions = {
        "h16": (Attention(256, 16, 2 * K, 256), by.GATHERED_ATTENTION),
        "h64": (Attention(128, 64, 4 * K, 512), by.GATHERED_ATTENTION),
        "small": (small, (*by.GATHERED_ATTENTION, by.DENSE_ATTENTION, by.DENSE_SDPA)),
    }
    for name, (shape, forms) in attentions.items():
        yield case(f"forward-{name}", shape, "forward", *forms)
    for name, (shape, forms) in attentions.items():
        yield case(f"train-{name}", shape, "both", *forms)

    yield case("topk-2k", TopK(512, 32, 2 * K, 256), "forward", by.DENSE_TOPK)
    yield case("topk-4k", TopK(256, 32, 4 * K, 512), "forward", by.DENSE_TOPK)
    yield case("topk-small", TopK(256, 4, 256, 32, width=32, batch=8), "forward", by.DENSE_TOPK)

    kl = Divergence(256, 32, 4 * K, 512)
    small_kl = Divergence(256, 4, 256, 32, width=32, batch=8, teacher=(4, 80))
    yield case("kl-teacher", replace(kl, teacher=(16, 576)), "both", by.GATHERED_KL)
    yield case("kl-target", kl, "both", by.GATHERED_KL)
    yield case("kl-small", small_kl, "both", by.GATHERED_KL, by.DENSE_KL)


_DSA = (*_attention(), *_indexer(), *_cuda_backend(), *_host(), *_cpu_backend())
CASES = sorted(
    (*_DSA, *(case for family in _FAMILIES for case in family.cases())),
    key=lambda case: list(GROUPS).index(case.group),
)


def matches(case_name: str, name: str) -> bool:
    """Whether a case has this name, or begins with it and a hyphen."""
    return f"{case_name}-".startswith(f"{name}-")


def select(names: Sequence[str]) -> list[Case]:
    for name in names:
        if not any(matches(case.name, name) for case in CASES):
            raise UserError(
                f"no case or group is named {name!r}; the groups are {', '.join(GROUPS)}, "
                "and --list shows their cases"
            )
    return [case for case in CASES if any(matches(case.name, name) for name in names)]
