"""index_topk against float64 scores, and exactly where fp32 holds the scores exactly."""

import pytest
import torch

from support.checks import check_topk
from support.compare import assert_identical, assert_nowhere
from support.inputs import in_float64, indexer_inputs, int32, moved, named
from tercet import KeyRanges, reference

both_orders = pytest.mark.parametrize("order", ["index", "score"])


@pytest.mark.parametrize("heads", [1, 5, 16, 32, 64, 80])
def test_head_counts(backend, heads):
    check_topk(backend, indexer_inputs(backend.device, heads=heads), 100)


@both_orders
@pytest.mark.parametrize("topk", [0, 1, 100, 256, 2176, 5000])
def test_list_lengths_up_to_more_than_the_keys(backend, topk, order):
    check_topk(backend, indexer_inputs(backend.device, keys=4099), topk, order)


@both_orders
@named(
    {
        "no_mask": {"mask": None},
        "square": {"queries": 333, "keys": 333},
        "window": {"queries": 333, "mask": "window"},
        "documents": {"queries": 333, "mask": "documents"},
        "any_ranges": {"queries": 333, "mask": "random"},
        "batched": {"batch": 3},
        "batched_any_ranges": {"batch": 3, "queries": 67, "mask": "random"},
        "fp16": {"dtype": torch.float16, "heads": 64},
        "long_rows": {"queries": 3, "keys": 70001},
        "one_key": {"keys": 1, "mask": None},
        "no_keys": {"keys": 0},
        "no_queries": {"queries": 0},
        "no_batch_rows": {"batch": 0},
    }
)
def test_masks_and_layouts(backend, case, order):
    check_topk(backend, indexer_inputs(backend.device, **case), 70, order)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [1, 37, 128, 200])
def test_any_width_and_fp32(general_backend, width, dtype):
    inputs = indexer_inputs(general_backend.device, width=width, heads=5, dtype=dtype)
    check_topk(general_backend, inputs, 70, "score")


@both_orders
@pytest.mark.parametrize("signs", ["mixed", "negative"])
@pytest.mark.parametrize("topk", [33, 2048])
def test_whole_numbers_match_the_reference_in_every_tie(backend, topk, signs, order):
    inputs = indexer_inputs("cpu", queries=40, keys=5000, heads=3, mask="random")
    inputs["q"], inputs["k"] = (inputs[name].mul(0.4).round() for name in ("q", "k"))
    inputs["weights"] = torch.randint(-2, 3 if signs == "mixed" else 0, (40, 3)).float()
    assert_same_picks(backend, moved(inputs, backend.device), topk, order)


def test_scores_and_order_do_not_change_the_picks(backend):
    inputs = indexer_inputs(backend.device, mask=None)
    indices, _ = check_topk(backend, inputs, 100)
    alone = backend.index_topk(**inputs, topk=100)
    by_score = backend.index_topk(**inputs, topk=100, order="score").sort().values
    assert_identical(
        {"alone": alone, "by_score": by_score}, {"alone": indices, "by_score": indices}
    )


def test_weights_may_be_16_bit_and_results_are_constants(backend):
    inputs = indexer_inputs(backend.device)
    inputs["weights"] = inputs["weights"].bfloat16().requires_grad_()
    _, scores = check_topk(backend, inputs, 10)
    assert not scores.requires_grad


@named(
    {
        "packed": {"queries": 2100, "keys": 40000, "mask": "causal"},
        "batched": {"batch": 3, "queries": 700, "keys": 40000, "mask": "random"},
    }
)
def test_more_scores_than_one_slab_of_scratch_holds(gpu_backend, case):
    check_topk(gpu_backend, indexer_inputs(gpu_backend.device, heads=4, **case), 300)
    torch.cuda.empty_cache()


def one_head(device, query, keys):
    """Three equal queries of weight 1; `query` and `keys` give the leading channels."""
    q, k = torch.zeros(3, 1, 128), torch.zeros(len(keys), 128)
    q[..., : len(query)], k[:, : len(query)] = torch.tensor(query), keys
    return moved({"q": q.bfloat16(), "k": k.bfloat16(), "weights": torch.ones(3, 1)}, device)


def assert_same_picks(backend, inputs, topk, order):
    options = {"topk": topk, "order": order, "return_scores": True}
    indices, scores = backend.index_topk(**inputs, **options)
    true_indices, true_scores = reference.index_topk(**in_float64(inputs), **options)
    assert_identical(
        {"indices": indices, "scores": scores}, {"indices": true_indices, "scores": true_scores}
    )


@pytest.mark.parametrize("shuffled", [False, True])
def test_scores_that_differ_in_their_last_bits(backend, shuffled):
    j = torch.randperm(16384) if shuffled else torch.arange(16384)
    keys = torch.stack([torch.ones_like(j), j // 128, j % 128], dim=1)
    indices = backend.index_topk(**one_head(backend.device, [1, 2**-13, 2**-20], keys), topk=2048)
    assert_identical({"indices": indices}, {"indices": (j >= 14336).nonzero().flatten().tolist()})


@pytest.mark.sanitize
@pytest.mark.parametrize("sample", ["fair", "too_high", "too_low"])
def test_a_long_row_has_the_same_picks_whatever_its_sample_shows(backend, sample):
    """A GPU samples every 17th run of 8 keys, from the one that holds the first visible key."""
    start, end = 13, 8300
    j = torch.randperm(end + 5)
    sampled = (torch.arange(len(j)) // 8 - start // 8) % 17 == 0
    bonus = {"fair": sampled & False, "too_high": sampled, "too_low": ~sampled}[sample]
    keys = torch.stack([bonus.long(), j // 128, j % 128], dim=1)
    inputs = one_head(backend.device, [2**14, 2**7, 1], keys)
    inputs["ranges"] = KeyRanges(*(int32([bound] * 3, backend.device) for bound in (start, end)))
    best = (j + 2**14 * bonus)[start:end].topk(600).indices + start
    indices = backend.index_topk(**inputs, topk=600)
    assert_identical({"indices": indices}, {"indices": sorted(best.tolist())})


def test_ties_go_to_the_lowest_indices_every_time(backend):
    positive = torch.randperm(8192) < 100
    keys = (torch.rand(8192) + 0.5) * torch.where(positive, 1, -1)
    inputs = one_head(backend.device, [1.0], keys[:, None])
    winners = (positive | ((~positive).cumsum(0) <= 1948)).nonzero().flatten().tolist()
    for _ in range(20):
        assert_identical({"indices": backend.index_topk(**inputs, topk=2048)}, {"indices": winners})


@both_orders
def test_infinite_scores_of_both_signs_are_ranked(backend, order):
    keys = torch.tensor([1, 2.0**100, 0, 3, 2.0**100])[:, None]
    inputs = one_head(backend.device, [1.0], keys)
    inputs["weights"] = torch.tensor([[2.0**100], [-(2.0**100)], [0]], device=backend.device)
    indices = backend.index_topk(**inputs, topk=4, order=order).tolist()
    best_first = [[1, 4, 3, 0], [2, 0, 3, 1], [0, 1, 2, 3]]
    assert indices == (best_first if order == "score" else [sorted(row) for row in best_first])


@both_orders
@pytest.mark.parametrize("where", ["k", "q"])
def test_a_nan_touches_only_the_rows_that_see_it(backend, where, order):
    inputs = indexer_inputs(backend.device, queries=64, keys=4096)
    inputs["ranges"] = KeyRanges.causal(64, 4096, device=backend.device)
    clean = backend.index_topk(**inputs, topk=512, order=order)
    query = torch.arange(64, device=backend.device)
    row, touched = (4070, query >= 38) if where == "k" else (38, query == 38)
    inputs[where][row] = torch.nan

    indices = backend.index_topk(**inputs, topk=512, order=order)

    assert_identical({"other rows": indices[~touched]}, {"other rows": clean[~touched]})
    assert_nowhere((indices < 0) | (indices >= inputs["ranges"].end[:, None]), "hidden keys")
    assert_nowhere(indices.sort().values.diff() == 0, "repeated picks")
    if where == "q":  # every score is NaN, and they tie
        assert indices[38].tolist() == list(range(512))
    else:
        best = indices[touched, : 1 if order == "score" else None]
        assert_nowhere(~(best == 4070).any(dim=-1), "rows where NaN does not rank highest")
