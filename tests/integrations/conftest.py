"""Keeps the stock models, which the tests run on the CPU, on their own PyTorch code."""

import importlib
import inspect

import pytest

# transformers sends these to GPU-only packages, such as FLA, wherever those are installed.
DELEGATED = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)


@pytest.fixture(autouse=True)
def _stock_in_pytorch(monkeypatch):
    for model_type in ("kimi_linear", "glm5_next"):
        module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
        for name in DELEGATED:
            monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))
