"""The Ascend indexer and its loss in float64, a query at a time, with none of Tercet's code."""

from dataclasses import dataclass
from itertools import accumulate

import torch

HEADS, INDEX_HEADS, SLOTS, SCALE = 4, 3, 8, 0.05


@dataclass(frozen=True)
class Documents:
    """BSND has two rows of 9 queries and 12 keys. TND has an empty document and a padded tail."""

    layout: str
    mode: int = 3
    ratio: int = 1
    trimmed: bool = False  # by seqused_*
    with_residuals: bool = False

    @property
    def packed(self):
        return self.layout == "TND"

    @property
    def counts(self):
        return ([5, 0, 7, 4], [9, 0, 3, 10]) if self.packed else ([9, 9], [12, 12])

    @property
    def used(self):
        if not self.trimmed:
            return self.counts
        return ([3, 0, 7, 0], [8, 0, 1, 10]) if self.packed else ([9, 6], [1, 10])

    @property
    def residuals(self):
        return [3, 0, 1, 2][: len(self.counts[0])] if self.with_residuals else None

    def offsets(self, side, device="cpu"):
        return torch.tensor([0, *accumulate(self.counts[side])], dtype=torch.int32, device=device)

    def shaped(self, tensor, device="cpu"):
        """From 18 query rows or 24 key rows to the layout."""
        return (tensor if self.packed else tensor.unflatten(0, (2, -1))).to(device)

    def flat(self, tensor):
        return (tensor if self.packed else tensor.flatten(0, 1)).cpu()

    def rows(self):
        """Each used query's row, its document's first key, and how many keys it sees."""
        r = self.ratio
        for b, (queries, keys) in enumerate(zip(*self.used, strict=True)):
            e = self.residuals[b] if self.residuals else min(max(queries - r * keys, 0), r - 1)
            for i in range(queries):
                seen = min(max((r * keys + e - queries + i + 1) // r, 0), keys)
                first_query, first_key = (int(self.offsets(side)[b]) for side in (0, 1))
                yield first_query + i, first_key, keys if self.mode == 0 else seen


def draw(documents, dtype, rope=True):
    """Flat tensors at the models' widths. Padding is NaN, and lists hold dead slots anywhere."""

    def on_grid(*shape):  # products are exact, so none crosses the ReLU's kink
        return (torch.randn(shape) * 8).round().div(8).to(dtype)

    x = {
        "qi": on_grid(18, INDEX_HEADS, 128),
        "ki": on_grid(24, 1, 128),
        "w": (torch.randint(-8, 9, (18, INDEX_HEADS)) / 64).to(dtype),
        "q": on_grid(18, HEADS, 512),
        "k": on_grid(24, 1, 512),
        "q_rope": on_grid(18, HEADS, 64) if rope else None,
        "k_rope": on_grid(24, 1, 64) if rope else None,
        "indices": torch.randint(-1, 12, (18, 1, SLOTS), dtype=torch.int32),
        "p": torch.rand(18, 1, SLOTS) / SLOTS,
    }
    queries, keys = torch.ones(18, dtype=torch.bool), torch.ones(24, dtype=torch.bool)
    for row, first, seen in documents.rows():
        queries[row], keys[first : first + seen] = False, False
        x["p"][row, 0, (x["indices"][row, 0] < 0) | (x["indices"][row, 0] >= seen)] = torch.nan
    for name, tensor in x.items():
        if tensor is not None and name != "indices":
            tensor[keys if name.startswith("k") else queries] = torch.nan
    return x


def scores(qi, ki, w):
    return w.double() @ (qi.double() @ ki[:, 0].double().T).relu()


def true_topk(documents, x, count):
    indices, values = torch.full((18, 1, count), -1), torch.full((18, 1, count), -torch.inf)
    for row, first, seen in documents.rows():
        found = scores(x["qi"][row], x["ki"][first : first + seen], x["w"][row]).tolist()
        for slot, key in enumerate(sorted(range(seen), key=lambda j: -found[j])[:count]):
            indices[row, 0, slot], values[row, 0, slot] = key, found[key]
    return {"indices": indices, "values": values}


def live_slots(documents, x):
    """Each query that has live slots: its row, those slots, and their keys' rows."""
    for row, first, seen in documents.rows():
        listed = x["indices"][row, 0].long()
        if len(slots := ((listed >= 0) & (listed < seen)).nonzero()[:, 0]):
            yield row, slots, first + listed[slots]


def true_teacher(documents, x, extra_mass=0.0):
    """Attention's two statistics, ``[18, N]``, and the target that they give."""
    top, total, p = torch.zeros(18, HEADS), torch.zeros(18, HEADS), x["p"].double()
    for row, slots, keys in live_slots(documents, x):
        logits = x["q"][row].double() @ x["k"][keys, 0].double().T
        if x["q_rope"] is not None:
            logits += x["q_rope"][row].double() @ x["k_rope"][keys, 0].double().T
        top[row] = (SCALE * logits).amax(-1)
        terms = (SCALE * logits - top[row, :, None]).exp()
        total[row] = terms.sum(-1) + extra_mass
        p[row, 0, slots] = (terms / total[row, :, None]).mean(0)
    return top, total, p


def true_loss(documents, x, p):
    """The summed loss, the indexer's softmax, and the sum's gradients."""
    qi, ki, w = (x[name].double() for name in ("qi", "ki", "w"))
    d_qi, d_ki, d_w, y = (torch.zeros_like(tensor) for tensor in (qi, ki, w, p.double()))
    loss = torch.zeros((), dtype=torch.float64)
    for row, slots, keys in live_slots(documents, x):
        a, target = qi[row] @ ki[keys, 0].T, p[row, 0, slots].double()
        log_y = (w[row] @ a.relu()).log_softmax(0)
        loss += (target * ((target / target.sum()).log() - log_y)).sum()
        y[row, 0, slots] = log_y.exp()
        d_scores = target.sum() * log_y.exp() - target
        d_a = d_scores * w[row, :, None] * (a > 0)
        d_w[row], d_qi[row] = a.relu() @ d_scores, d_a @ ki[keys, 0]
        d_ki[:, 0].index_add_(0, keys, d_a.T @ qi[row])
    return loss, y, {"d_qi": d_qi, "d_ki": d_ki, "d_w": d_w}
