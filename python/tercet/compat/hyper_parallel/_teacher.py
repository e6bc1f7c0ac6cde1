"""The attention that the sparse losses imitate, from the Ascend entry points' arguments."""

from torch import Tensor

from tercet.compat.hyper_parallel._layout import Queries
from tercet.ops._common import check_optional, check_tensor
from tercet.ops.attention_target import Teacher


def sparse_teacher(
    queries: Queries,
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    lse: Tensor,
    scale: float,
) -> Teacher:
    """Views of ``[Q, N, D]`` queries and ``[P, 1, D]`` keys."""
    check_tensor(queries.operator, "query", query)
    check_optional(queries.operator, "query_rope", query_rope)
    if (query_rope is None) != (key_rope is None):
        raise ValueError(
            f"{queries.operator}: query_rope and key_rope must come together, "
            f"got only {'key_rope' if query_rope is None else 'query_rope'}"
        )
    k_rope = None if key_rope is None else queries.without_head("key_rope", key_rope)
    kv = queries.without_head("key", key)
    return Teacher(query, kv, lse, q_rope=query_rope, k_rope=k_rope, scale=float(scale))
