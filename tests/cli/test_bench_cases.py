"""The benchmark's cases at small sizes: their inputs, their counts and their checks."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from support import peers
from tercet import KeyRanges
from tercet.cli.bench import contenders, eager, meters
from tercet.cli.bench.attention import Attention, V4Layer
from tercet.cli.bench.case import Case
from tercet.cli.bench.cases import CASES, GROUPS
from tercet.cli.bench.contenders import Contender
from tercet.cli.bench.indexer import Divergence, TopK
from tercet.cli.bench.inputs import overlap, random_picks
from tercet.cli.bench.peers.attention import FLASH_MLA
from tercet.cli.bench.runner import measure

CPU = torch.device("cpu")
ATTENTION = Attention(40, 2, 50, 16, width=24, value_dim=16)


@pytest.fixture(autouse=True)
def few_repeats(monkeypatch):
    monkeypatch.setattr(meters, "_MAX_REPEATS", 1)


def shrunk(case):
    """Small enough for a test, with short rows wherever the mask is causal."""
    shape = case.shape
    if isinstance(shape, V4Layer):
        ratio, topk = shape.ratio and 4, shape.topk and 3
        return replace(
            case, shape=replace(shape, tokens=21, heads=2, window=6, ratio=ratio, topk=topk)
        )
    if getattr(shape, "teacher", None):
        shape = replace(shape, teacher=(2, shape.teacher[1]))
    keys = 19 if shape.keys == shape.queries and getattr(shape, "causal", False) else 22
    shape = replace(shape, queries=19, heads=3, keys=keys, topk=8, batch=min(shape.batch, 2))
    return replace(case, shape=shape)


DSA = [case for case in CASES if isinstance(case.shape, Attention | V4Layer | TopK | Divergence)]
# Cases that differ in size alone become one.
DISTINCT = {replace(case, name=""): case for case in map(shrunk, DSA)}.values()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", DISTINCT, ids=lambda case: case.name)
def test_every_contender_passes_its_check(monkeypatch, case, device):
    peers.install(monkeypatch)
    monkeypatch.setitem(eager._CHUNK_ELEMENTS, device, 600)
    for contender in case.contenders:
        if (contender, device) == (contenders.TERCET_CUDA, "cpu"):
            continue
        found = measure(replace(case, device=device), contender)
        assert (found.status, found.message) == ("ok", ""), contender
        assert ("d_q" in found.errors) == (case.passes != "forward")
        assert found.peak_bytes > 0
    assert not torch.are_deterministic_algorithms_enabled()


def test_names_are_unique_and_grouped():
    assert len({case.name for case in CASES}) == len(CASES)
    groups = [case.group for case in CASES]
    assert groups == sorted(groups, key=list(GROUPS).index)


@pytest.mark.parametrize("shuffled", [False, True])
def test_picks_are_distinct_visible_keys(shuffled):
    picks = random_picks(torch.empty(2, 40, 1), 40, 16, KeyRanges.causal(40), shuffled=shuffled)
    rows = picks[1].tolist()
    for query, row in enumerate(rows):
        live = min(query + 1, 16)
        assert len(set(row[:live]) & set(range(query + 1))) == live
        assert row[live:] == [-1] * (16 - live)
    assert all(row == sorted(row) for row in rows[16:]) != shuffled


def test_overlap_counts_live_picks_that_the_next_query_keeps():
    assert overlap(torch.tensor([[[0, -1, -1], [1, 0, -1], [2, 3, 1]]])) == 2 / 3


def test_an_indexers_picks_overlap_far_more_than_random_ones():
    shape = Attention(100, 1, 512, 32, width=24, value_dim=16)
    assert overlap(shape.build(CPU).key_sets[0].indices) < 0.1
    found = measured(replace(shape, indexed=True), "forward", contenders.TERCET.prepare)
    assert 0.7 < found.overlap < 0.9


@pytest.mark.parametrize(
    ("shape", "passes", "flops"),
    [
        (Attention(8, 2, 20, 4), "forward", 2 * 8 * 2 * 4 * (576 + 512)),
        (Attention(8, 2, 20, 4), "backward", 2 * 8 * 2 * 4 * (3 * 576 + 2 * 512)),
        # The window gives 1 + 7 * 2 keys, and the compressed keys 4 * 1 + 2.
        (V4Layer(8, 2, ratio=4, window=2), "forward", 2 * 2 * (15 + 6) * 1024),
        (V4Layer(8, 2, ratio=4, topk=1, window=2), "forward", 2 * 2 * (15 + 5) * 1024),
        (TopK(2, 3, 10, 4), "forward", 2 * 3 * 128 * (9 + 10)),
        (Divergence(4, 3, 4, 2), "both", 6 * 3 * 128 * 7),
        (Divergence(4, 3, 4, 2, teacher=(5, 16)), "both", (6 * 3 * 128 + 2 * 5 * 16) * 7),
    ],
)
def test_flops_count_live_keys(shape, passes, flops):
    assert shape.build(CPU).flops(passes) == flops


def measured(shape, passes, prepare):
    return measure(Case("test", shape, passes, device="cpu"), Contender("peer", prepare))


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_output_fails(factor):
    found = measured(ATTENTION, "forward", lambda problem: lambda: factor * problem.run(None))
    assert found.status == "failed"
    assert found.message.startswith("out is off by")


def test_a_wrong_key_gradient_fails():
    def prepare(problem):
        def call():
            zero = problem.shared["kv"].sum() - problem.shared["kv"].sum().detach()
            return problem.run(None) + 1e-3 * zero

        return call

    found = measured(ATTENTION, "backward", prepare)
    assert found.status == "failed"
    assert found.message.startswith("d_kv is off by")


def test_wrong_picks_fail():
    shape, first = TopK(20, 2, 40, 8), torch.arange(8).expand(1, 20, 8)
    assert measured(shape, "forward", lambda problem: lambda: first).status == "failed"
    for invalid in (first // 2, first + 30, first - 1):
        with pytest.raises(ValueError, match="repeated or hidden key"):
            shape.build(CPU).check_output(invalid)


def test_flash_mla_gets_use_legacy_where_it_takes_it(monkeypatch):
    def fork(*args, use_legacy, **options):
        assert use_legacy
        return peers.flash_mla_sparse_fwd(*args, **options)

    monkeypatch.setitem(sys.modules, "flash_mla", SimpleNamespace(flash_mla_sparse_fwd=fork))
    assert measured(ATTENTION, "forward", FLASH_MLA.prepare).status == "ok"


def test_peak_memory_counts_temporaries():
    assert meters.peak_bytes(lambda: torch.ones(1000).neg().neg(), CPU) == 8000
