"""Every sm90 kernel, repeated while another stream takes SMs and bandwidth from it at odd times.

A missing barrier or fence may spoil only one run in hundreds, and only on a busy card.
"""

import pytest
import torch

from support.backends import deterministic
from support.compare import assert_nowhere, assert_zero
from support.inputs import named
from support.machine_code import mangled_kernels
from support.operators import OPERATORS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.load,
    pytest.mark.own_workspace,
    pytest.mark.parametrize("gpu_backend", ["sm90"], indirect=True),
]

REPEATS, BURST = 1000, 10
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# 400 queries are three waves of blocks, and 200 slots several tiles with a ragged last one.
LISTS = {"tokens": 400, "slots": 200, "mask": None, "separate_rope": False, "extra": None}
PAIRS = LISTS | {"tokens": 200, "heads": 72}  # of blocks
WIDTHS = {"576": {"rope": 64}, "512": {"rope": 0, "extra": (300, None, "window")}}
MODES = {"default": {}, "deterministic": {"repeatable": True}}
INDEXER = {"tokens": 600, "keys": 4200, "topk": 200}
LONG_DOCUMENTS = {"tokens": 2240, "offsets": [0, 30, 2231]}
MHC = {"tokens": 1100, "width": 1032}

CASES = {
    **{
        f"attention-{blocks}-{width}-{mode}": ("sparse_attention", sizes | widths | options)
        for blocks, sizes in {"single": LISTS | {"heads": 40}, "paired": PAIRS}.items()
        for width, widths in WIDTHS.items()
        for mode, options in MODES.items()
    },
    **{
        f"narrow-{width}": ("sparse_attention", LISTS | widths | {"slots": 520, "trains": False})
        for width, widths in WIDTHS.items()
    },
    "keys-beyond-l2": ("sparse_attention", LISTS | {"keys": 60000}),
    "probabilities": ("sparse_attention_backward", PAIRS),
    **{
        f"ranges-{mode}": ("attention_over_ranges", {"tokens": 400, "keys": 150} | options)
        for mode, options in MODES.items()
    },
    **{
        f"sinks-{sinks}": ("sink_attention", LISTS | {"heads": 40, "slots": 24, "sinks": sinks})
        for sinks in (128, 130)
    },
    **{
        f"target-{rope}": ("attention_target", {"tokens": 400, "slots": 200, "rope": rope})
        for rope in (0, 64)
    },
    **{
        f"{form}-{heads}": (form, INDEXER | {"heads": heads})
        for form in ("index_topk", "paged_fp8_topk")
        for heads in (16, 32, 80)
    },
    **{
        f"loss-{mode}": ("indexer_loss", {"tokens": 1200, "slots": 200} | options)
        for mode, options in MODES.items()
    },
    "dense": ("mean_dense_loss", {"tokens": 2100, "teacher": (16, 2)}),
    "index-statistics": ("index_statistics", {"tokens": 3100}),
    "kda": ("kda", {"tokens": 150, "batch": 12, "heads": 12, "states": False}),
    "kda-in-segments": ("kda", LONG_DOCUMENTS),
    "kda-saving": ("kda_saving", LONG_DOCUMENTS),
    "kda-summary": ("kda_summary", LONG_DOCUMENTS),
    **{name: (name, MHC) for name in ("mhc_pre", "mhc_post", "mhc_post_pre", "mhc_head")},
}


def prepared(backend, case, dtype):
    """A function that runs the case, and the results whose bits it does not promise."""
    operator, sizes = OPERATORS[case[0]], dict(case[1])
    repeatable, trains = sizes.pop("repeatable", False), sizes.pop("trains", True)
    inputs = operator.make("cuda", dtype=dtype, **sizes)

    def run():
        with deterministic(repeatable):
            return (operator.run if trains else operator.forward)(backend, inputs)

    return run, () if repeatable else operator.unordered


def captured(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


def replay_under_load(graph):
    """The load is started again whenever the host sees it end, so it drifts against the graph."""
    matrix, memory = torch.ones(1024, 1024, device="cuda"), torch.ones(2**22, device="cuda")

    def disturb():
        torch.mm(matrix.half(), matrix.half())
        torch.cuda._sleep(20_000)
        memory.neg_()

    load, other, done = captured(disturb), torch.cuda.Stream(), torch.cuda.Event()
    for _ in range(REPEATS // BURST):
        for _ in range(BURST):
            graph.replay()
        done.record()
        with torch.cuda.stream(other):
            while not done.query():
                if other.query():
                    load.replay()
    torch.cuda.synchronize()


@named(CASES)
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_results_repeat(gpu_backend, case, dtype):
    run, unordered = prepared(gpu_backend, case, dtype)
    alone = run()
    for name, result in alone.items():
        assert_nowhere(result.isnan(), f"NaN in {name}")
    # Another order of fp32 adds moves a 16-bit result by at most one step.
    steps = {
        name: torch.finfo(dtype).eps * alone[name].abs().max() for name in alone.keys() & unordered
    }
    misses = {name: torch.zeros((), dtype=torch.int64, device="cuda") for name in alone}

    def run_and_count():
        for name, result in run().items():
            if name in steps:
                misses[name] += ~(torch.dist(result, alone[name], torch.inf) <= steps[name])
            else:
                misses[name] += (bits(result) != bits(alone[name])).any()

    replay_under_load(captured(run_and_count))
    assert_zero(**misses)


def bits(tensor):
    return tensor.reshape(-1).view(torch.int32)


def test_the_cases_reach_every_kernel(gpu_backend):
    kernels = {torch._C._demangle(name) for name in mangled_kernels() if "4sm90" in name}
    runs = [prepared(gpu_backend, x, dtype)[0] for x in CASES.values() for dtype in DTYPES.values()]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for run in runs:
            run()
        torch.cuda.synchronize()
    assert kernels
    assert kernels - {event.name for event in profile.events()} == set()
