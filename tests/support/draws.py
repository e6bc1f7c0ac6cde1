"""Random sizes and options for the inputs of ``support.operators``."""

from random import Random

import torch

from support.kda import GATES

MASKS = (None, "causal", "window", "documents", "random")


class Draws(Random):
    """``general`` admits what sm90 does not take: fp32, and any width.

    Not Hypothesis, whose examples change with its version and with the constants in the sources.
    """

    def __init__(self, seed, general):
        super().__init__(seed)
        self.general = general

    def one_of(self, *values):
        return self.choice(values)

    def flag(self):
        return self.one_of(False, True)

    def size(self, low, high):
        """Small sizes, and those at the edges of tiles, come up often."""
        edges = [2**n + step for n in range(13) for step in (-1, 0, 1)]
        edge = self.choice([size for size in edges if low <= size <= high] or [low])
        return self.one_of(edge, self.randint(low, high))

    def unusual(self):
        return self.general and self.flag()

    def common(self, tokens, least=1):
        dtypes = [torch.bfloat16, torch.float16] + [torch.float32] * self.general
        batch = self.one_of(None, None, 1, 2, 3)
        return {"tokens": self.size(least, tokens), "batch": batch, "dtype": self.choice(dtypes)}

    def offsets(self, sizes):
        """Documents, some of them empty, and perhaps padding after them."""
        tokens = sizes["tokens"]
        if sizes["batch"] not in (None, 1) or self.random() < 0.2:
            return None
        cuts = [self.size(0, tokens) for _ in range(self.randint(0, 6))]
        return [0, *sorted([*cuts, *cuts[:1], self.one_of(tokens, self.randint(1, tokens))])]

    def listed_attention(self):
        sizes = self.common(self.one_of(9, 9, 40)) | {
            "keys": self.size(1, 300),
            "heads": self.size(1, 140),
            "slots": self.size(1, self.one_of(200, 200, 600)),
            "mask": self.choice(MASKS),
            "rope": self.one_of(0, 64),
            "scale": self.one_of(None, 0.03, -0.05),
        }
        if self.unusual():
            sizes |= {"latent": self.size(1, 200), "rope": self.size(0, 40)}
        return sizes | {"separate_rope": sizes["rope"] > 0 and self.flag()}

    def two_key_sets(self):
        sizes = self.listed_attention()
        extra = self.size(1, 100), self.one_of(None, self.size(1, 200)), self.choice(MASKS)
        return sizes | {"extra": self.one_of(None, extra), "sinks": self.flag()}

    def attention(self):
        sizes = self.two_key_sets()
        return sizes | {"slots": self.one_of(None, sizes["slots"])}

    def attention_over_ranges(self):
        sizes = self.common(70) | {"heads": self.size(1, 70), "keys": self.size(1, 400)}
        extra = self.one_of(None, (self.size(1, 70), None, self.choice(MASKS)))
        return sizes | {"mask": self.choice(MASKS), "extra": extra, "sinks": self.flag()}

    def sink_attention(self):
        sizes = self.attention()
        heads, latent = sizes["heads"], sizes.get("latent", 512)
        return sizes | {
            "sinks": self.size(0, 140),
            "sink_heads": self.choice([count for count in (1, 2, 3, heads) if heads % count == 0]),
            "sink_batch": self.one_of(None, sizes["batch"]),
            "out_width": self.one_of(None, latent, latent + 8),
            "keep_prob": self.one_of(1.0, 0.5, 0.9),
        }

    def indexer(self):
        return self.common(self.one_of(9, 40)) | {
            "keys": self.size(1, self.one_of(300, 2100)),
            "heads": self.size(1, 140),
            "width": self.size(1, 200) if self.unusual() else 128,
            "mask": self.choice(MASKS),
        }

    def topk(self):
        return self.indexer() | {"topk": self.size(1, 200), "order": self.one_of("index", "score")}

    def paged_topk(self):
        sizes, page = self.topk(), self.size(1, 70)
        tail = 0 if sizes["mask"] else -sizes["keys"] % page  # only a mask can hide it
        return sizes | {"keys": sizes["keys"] + tail, "page": page}

    def reduction(self):
        return {"normalize": self.flag(), "reduction": self.one_of("none", "sum", "mean")}

    def loss(self):
        # With one key, the gradients of its repeats cancel, and leave nothing to compare with.
        sizes = {"keys": self.size(30, 300), "slots": self.size(1, 200)}
        return self.indexer() | sizes | self.reduction()

    def dense(self):
        sizes = self.indexer() | self.common(140) | {"keys": self.size(1, 280)}
        widths = self.one_of((64, 0), (128, 64), (72, 8))
        return sizes | {
            "heads": self.size(1, 20),
            "teacher": self.one_of((1, 1), (3, None), (4, 2)),
            "widths": (self.size(1, 70), self.size(0, 9)) if self.unusual() else widths,
            "shared_rope": self.flag(),
        }

    def dense_loss(self):
        return self.dense() | self.reduction()

    def dsa(self):
        sizes = self.two_key_sets()
        sizes["topk"] = sizes.pop("slots")
        return sizes | self.reduction() | {"return_kl": self.flag()}

    def quantize(self):
        sizes = {"heads": self.one_of(None, self.size(1, 9)), "width": self.size(1, 600)}
        return self.common(70) | sizes | {"power_of_two": self.flag()}

    def norm_rope(self):
        sizes = self.common(70) | {"heads": self.size(1, 9), "eps": self.one_of(None, 1e-6, 0.1)}
        width = self.one_of(self.size(2, 600), 64 * self.randint(1, 9))
        return sizes | {
            "width": width,
            "rotary": 2 * self.size(1, width // 2),
            "table_rows": self.one_of(None, ()),
            "weight": sizes["eps"] is not None and self.flag(),
            **{option: self.flag() for option in ("interleaved", "trailing", "inverse")},
        }

    def compressor(self):
        sizes = self.common(300)
        return sizes | {
            "offsets": self.offsets(sizes),
            "channels": self.one_of(2, 16) * self.size(1, 40),
            "ratio": self.one_of(4, self.size(1, 130)),
            **{option: self.flag() for option in ("overlap", "bias")},
        }

    def kda_step(self):
        return self.common(9) | {
            "batch": None,
            "heads": self.randint(1, 3),
            "group": self.one_of(1, 1, 2, 3),
            "widths": (self.size(3, 256), self.size(1, 70)) if self.unusual() else (128, 128),
            "gate": self.choice(GATES),
        }

    def kda(self):
        sizes = self.kda_step() | self.common(140)
        return sizes | {"offsets": self.offsets(sizes), "states": self.flag()}

    def kda_summary(self):
        """Under the fast gate, a transition soon falls below the range of fp16's operands."""
        sizes = self.kda()
        underflows = sizes["gate"] == "fast" and sizes["dtype"] == torch.float16
        return sizes | {"dtype": torch.bfloat16} if underflows else sizes

    def conv(self):
        sizes = self.common(300)
        return sizes | {
            "offsets": self.offsets(sizes),
            "channels": self.size(1, 140),
            "width": self.one_of(4, self.size(1, 16)),
            "activation": self.one_of(None, "silu"),
            **{option: self.flag() for option in ("bias", "initial", "final")},
        }

    def norm(self):
        return self.common(70) | {
            "heads": self.size(1, 9),
            "width": self.size(2, 600),
            "activation": self.one_of("sigmoid", "silu"),
            "eps": self.one_of(1e-5, 0.1),
        }

    def mhc_post(self):
        usual = {"width": 8 * self.size(1, 140)}
        other = {"streams": self.randint(2, 6), "width": self.size(2, 140)}
        return self.common(70, least=2) | (other if self.unusual() else usual)

    def mhc_head(self):
        return self.mhc_post() | {name: self.one_of(1e-6, 1e-2) for name in ("eps", "norm_eps")}

    def mhc_pre(self):
        return self.mhc_head() | {
            "iterations": self.one_of(20, self.size(1, 25)),
            "variant": self.one_of("deepseek", "megatron"),
            "clamp": self.one_of(None, (-1.0, 2.0)),
            "single_pass": self.flag(),
        }
