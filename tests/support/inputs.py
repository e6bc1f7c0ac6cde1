"""Random inputs, as dictionaries of arguments. Drawn on the CPU, so every device gets the same."""

import pytest
import torch

from tercet import KeyRanges, KeySet, reference

FP8 = torch.float8_e4m3fn


def named(cases):
    """Parametrises a test's ``case`` by the values of a dictionary, under their keys."""
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


def moved(inputs, device):
    movable = torch.Tensor | KeyRanges
    return {name: x.to(device) if isinstance(x, movable) else x for name, x in inputs.items()}


def without(inputs, *names):
    return {name: x for name, x in inputs.items() if name not in names}


def with_extra_keys(arguments):
    """The arguments, with those named ``extra_*`` as one ``KeySet``."""
    extra = {name[6:]: x for name, x in arguments.items() if name.startswith("extra_")}
    others = {name: x for name, x in arguments.items() if not name.startswith("extra_")}
    return others | {"extra_keys": KeySet(**extra)} if extra else others


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def in_float64(inputs):
    return {name: x.double() if is_float(x) else x for name, x in inputs.items()}


def int32(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def key_ranges(mask, shape, keys):
    """A mask for ``[T]`` or ``[B, T]`` queries. Only a ``"random"`` one differs by batch row."""
    queries = shape[-1]
    if mask is None:
        return None
    if mask == "random":  # of any length, and a fifth of them empty
        start, end = torch.randint(keys + 1, (2, *shape), dtype=torch.int32).sort(dim=0).values
        return KeyRanges(start, end.where(torch.rand(shape) > 0.2, start))
    if mask == "documents":  # one of them empty, and then padding
        tenths = [0, 1, 1, 6, 9]
        offsets, key_offsets = ([size * i // 10 for i in tenths] for size in (queries, keys))
        return reference.key_ranges(offsets, queries, key_offsets=key_offsets)
    window = {"causal": None, "window": max(keys // 3, 1)}[mask]
    return reference.key_ranges([0, queries], queries, key_offsets=[0, keys], window=window)


def key_lists(shape, slots, keys, dead=0.15):
    """Lists in no order, with repeats, and with -1 anywhere."""
    indices = torch.randint(max(keys, 1), (*shape, slots), dtype=torch.int32)
    return indices.where(torch.rand(indices.shape) >= (dead if keys else 1), -1)


def attention_inputs(
    device,
    *,
    batch=None,
    queries=13,
    heads=16,
    keys=300,
    slots=150,
    mask="causal",
    latent=512,
    rope=64,
    separate_rope=False,
    extra=None,
    sinks=False,
    scale=None,
    dtype=torch.bfloat16,
):
    """For ``attend``. ``slots=None`` takes whole ranges; ``extra`` is (keys, slots, mask)."""
    shape = (queries,) if batch is None else (batch, queries)
    width = latent if separate_rope else latent + rope

    def normal(*size):
        return torch.randn(size).to(dtype)

    def key_set(prefix, keys, slots, mask):
        return {
            prefix + "kv": normal(*shape[:-1], keys, width),
            prefix + "k_rope": normal(*shape[:-1], keys, rope) if separate_rope else None,
            prefix + "indices": None if slots is None else key_lists(shape, slots, keys),
            prefix + "ranges": key_ranges(mask, shape, keys),
        }

    inputs = {
        "q": normal(*shape, heads, width),
        "q_rope": normal(*shape, heads, rope) if separate_rope else None,
        **key_set("", keys, slots, mask),
        **(key_set("extra_", *extra) if extra else {}),
        "sinks": 3 + 2 * torch.randn(heads) if sinks else None,
        "value_dim": latent,
        "scale": scale,
        "d_out": normal(*shape, heads, latent),
    }
    return moved(inputs, device)


def indexer_inputs(
    device,
    *,
    batch=None,
    queries=21,
    heads=16,
    keys=700,
    mask="causal",
    width=128,
    dtype=torch.bfloat16,
):
    """For ``index_topk``. Weights have both signs, and scores a deviation near 1."""
    shape = (queries,) if batch is None else (batch, queries)
    inputs = {
        "q": torch.randn(*shape, heads, width).to(dtype),
        "k": torch.randn(*shape[:-1], keys, width).to(dtype),
        "weights": torch.randn(*shape, heads) * (2 / (heads * width)) ** 0.5,
        "ranges": key_ranges(mask, shape, keys),
    }
    return moved(inputs, device)


def whole_numbers(inputs):
    """Indexer inputs as FP8, whose scores are exact on every backend, with many ties."""
    q, k = (inputs[name].float().round().to(FP8) for name in ("q", "k"))
    q_scales, k_scales = (2.0 ** torch.randint(-1, 2, x.shape[:-1]) for x in (q, k))
    weights = torch.randint(-2, 3, q.shape[:-1]).float()
    return inputs | {"q": q, "k": k, "weights": weights, "q_scales": q_scales, "k_scales": k_scales}


def paged(inputs, size):
    """The same keys in shuffled blocks. Spare blocks and the tails of last ones hold NaN."""
    *batch, keys, _ = inputs["k"].shape
    pages = -(-keys // size)
    count = torch.Size(batch).numel() * pages
    table = torch.randperm(count + 2)[:count]

    def pool(x):
        rows = torch.full((*batch, pages * size, x.shape[-1]), torch.nan)
        rows[..., :keys, :] = x.float()
        blocks = torch.full((count + 2, size, x.shape[-1]), torch.nan)
        blocks[table] = rows.view(count, size, x.shape[-1])
        return blocks.to(x.dtype)

    changes = {"k": pool(inputs["k"]), "block_table": table.view(*batch, pages).int()}
    if "k_scales" in inputs:
        changes["k_scales"] = pool(inputs["k_scales"][..., None])[..., 0]
    return inputs | changes


def loss_inputs(device, *, slots=150, **sizes):
    """For ``distill``, without reduction. Each row has its own mass and upstream gradient."""
    inputs = indexer_inputs("cpu", **sizes)
    shape, keys = inputs["q"].shape[:-2], inputs["k"].shape[-2]
    inputs["indices"] = key_lists(shape, slots, keys)
    inputs["target"] = torch.randn(*shape, slots).softmax(dim=-1) * (0.2 + torch.rand(*shape, 1))
    inputs["reduction"] = "none"
    inputs["d_loss"] = torch.randn(shape)
    return moved(inputs, device)


def with_bad_values(inputs):
    """Inputs with ranges and indices out of bounds, and the valid inputs that they stand for."""
    bad, good = dict(inputs), dict(inputs)
    for prefix in ("", "extra_"):
        if inputs.get(prefix + "ranges") is None:
            continue
        keys = inputs.get(prefix + "kv", inputs.get("k")).shape[-2]
        if "block_table" in inputs:
            keys *= inputs["block_table"].shape[-1]
        ranges = inputs[prefix + "ranges"]
        start, end = spoiled(ranges.start, keys), spoiled(ranges.end, keys)
        first = start.clamp(0, keys)
        bad[prefix + "ranges"] = KeyRanges(start, end)
        good[prefix + "ranges"] = KeyRanges(first, end.clamp(max=keys).maximum(first))
        if inputs.get(prefix + "indices") is not None:
            indices = bad[prefix + "indices"] = spoiled(inputs[prefix + "indices"], keys)
            good[prefix + "indices"] = indices.where((indices >= 0) & (indices < keys), -1)
    return bad, good


def spoiled(tensor, limit):
    """Three tenths of the elements replaced by ones that are negative, or ``limit`` and more."""
    wild = int32([-(2**31), -1000, -2, limit, limit + 1, 2**20, 2**31 - 1])
    others = wild[torch.randint(len(wild), tensor.shape)]
    return tensor.cpu().where(torch.rand(tensor.shape) > 0.3, others).to(tensor.device)
