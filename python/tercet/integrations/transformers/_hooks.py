"""What runs before and after a patched model's stack of layers."""

from typing import Any

from transformers.cache_utils import DynamicCache

from tercet.integrations.transformers._documents import Documents
from tercet.integrations.transformers._training import Losses

_POSITIONAL = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "past_key_values",
    "inputs_embeds",
    "use_cache",
)
_OTHER_PACKINGS = "cu_seq_lens_q", "seq_idx"  # which other kernels read


def find_documents(
    stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]] | None:
    """Replaces the mask with :class:`Documents`, which the stack hands to its layers unread."""
    kwargs = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    inputs = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
    if inputs is None:
        return None  # the stack's own error says so
    if inputs.dim() < 2:
        raise ValueError(f"patched model: the input must have a batch, got {list(inputs.shape)}")
    for name in _OTHER_PACKINGS:
        if kwargs.get(name) is not None and kwargs.get("position_ids") is None:
            raise ValueError(
                f"patched model: {name} must come with position_ids, which say where documents "
                "start, got None"
            )
    for name, supported in (("output_attentions", False), ("is_causal", True)):
        value = kwargs.get(name, getattr(stack.config, name, None))
        if value is not None and bool(value) != supported:
            raise ValueError(f"patched model: {name} must be {supported}, got {value}")
    cache = kwargs.get("past_key_values")
    offloading = getattr(cache, "offloading", False)
    if cache is not None and (not isinstance(cache, DynamicCache) or offloading):
        raise ValueError(
            "patched model: past_key_values must be a DynamicCache without offloading, "
            f"got {'an offloading' if offloading else 'a'} {type(cache).__name__}"
        )
    past = 0 if cache is None else cache.get_seq_length()
    documents = Documents(inputs, kwargs.get("attention_mask"), kwargs.get("position_ids"), past)
    if documents.packed:
        if cache is not None:
            raise ValueError(
                "patched model: with past_key_values, position_ids must rise by 1 along each row, "
                "got a packed batch"
            )
        kwargs["use_cache"] = False
    if stack.tercet_training is not None:
        stack.tercet_training.kl = None  # frees the previous pass's graph
        documents.losses = Losses() if stack.training else None
    return (), kwargs | {"attention_mask": dict.fromkeys(stack.config.layer_types, documents)}


def total_losses(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """Keeps this pass's KL, as a mean over the tokens that are not padding."""
    documents: Documents = next(iter(kwargs["attention_mask"].values()))
    if documents.losses is not None:
        tokens = documents.live.sum().clamp(min=1)
        stack.tercet_training.kl = documents.losses.total(output[0]) / tokens
