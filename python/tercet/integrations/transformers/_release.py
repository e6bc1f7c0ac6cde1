"""Refuses other releases of transformers, whose layers the replacements might silently misread."""

import transformers

if not transformers.__version__.startswith("5.17."):
    raise ImportError(
        "tercet.integrations.transformers: transformers must be 5.17, as in the extra "
        f"tercet[transformers], got {transformers.__version__}"
    )
