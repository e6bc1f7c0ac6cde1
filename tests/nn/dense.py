"""The block as its paper writes it: a key and value per head, a full score matrix, in float64.

It shares no code with the layers or the reference operators.
"""

import torch


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def rms_norm(weights, name, x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.weight"]


def turned(real, imaginary, positions):
    """RoPE as a complex product. Both sides of a dot product get the same channel order."""
    pairs = real.shape[-1]
    frequencies = torch.tensor([1e4 ** (-i / pairs) for i in range(pairs)], dtype=torch.float64)
    phase = (1j * torch.outer(positions.double(), frequencies)).exp()
    z = torch.complex(real, imaginary) * phase[:, None]
    return torch.cat([z.real, z.imag], -1)


def indexer_scores(weights, x, query, positions, rope_dim):
    def rope(v):
        leading = turned(v[..., : rope_dim // 2], v[..., rope_dim // 2 : rope_dim], positions)
        return torch.cat([leading, v[..., rope_dim:]], -1)

    k = linear(weights, "indexer.k_proj", x)
    k = rms_norm(weights, "indexer.k_norm", k - k.mean(-1, keepdim=True))
    k = rope((k + weights["indexer.k_norm.bias"])[:, None])[:, 0]
    q = rope(linear(weights, "indexer.q_proj", query).unflatten(-1, (-1, k.shape[-1])))
    w = linear(weights, "indexer.weights_proj", x) / q[0].numel() ** 0.5
    return torch.einsum("tg,tgj->tj", w, torch.einsum("tgd,jd->tgj", q, k).relu())


def block(weights, x, positions, visible, picked):
    """For one sequence and boolean ``[T, T]`` masks: output, mean KL, scores and caught mass."""
    heads, head_dim, rank = weights["k_up"].shape
    query = x
    if "q_down.weight" in weights:
        query = rms_norm(weights, "q_norm", linear(weights, "q_down", x))
    q = linear(weights, "q_proj", query).unflatten(-1, (heads, -1))
    down = linear(weights, "kv_down", x)
    latent, shared = rms_norm(weights, "kv_norm", down[:, :rank]), down[:, None, rank:]
    q_rope = turned(q[..., head_dim::2], q[..., head_dim + 1 :: 2], positions)
    k_rope = turned(shared[..., ::2], shared[..., 1::2], positions).expand(-1, heads, -1)
    q = torch.cat([q[..., :head_dim], q_rope], -1)
    k = torch.cat([torch.einsum("jc,hdc->jhd", latent, weights["k_up"]), k_rope], -1)
    v = torch.einsum("jc,hdc->jhd", latent, weights["v_up"])
    logits = torch.einsum("thd,jhd->htj", q, k) / q.shape[-1] ** 0.5
    p = logits.where(picked, -torch.inf).softmax(-1)
    output = linear(weights, "out_proj", torch.einsum("htj,jhd->thd", p, v).flatten(1))

    scores = indexer_scores(weights, x.detach(), query.detach(), positions, shared.shape[-1])
    log_y = scores.where(picked, -torch.inf).log_softmax(-1)[picked]
    target = p.detach().mean(0)[picked]
    kl = (target * (target.log() - log_y)).sum() / len(x)
    mass = (logits.where(visible, -torch.inf).softmax(-1) * picked).sum(-1).T
    return output, kl, scores, mass
