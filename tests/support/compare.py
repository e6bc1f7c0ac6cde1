"""Comparisons whose failures say where a result is wrong."""

import torch

# Relative L2 error against float64, by the type of the inputs: for outputs, and for gradients.
LIMITS = {
    torch.bfloat16: (5e-3, 1.5e-2),
    torch.float16: (5e-3, 1.5e-2),
    torch.float32: (1e-4, 1e-4),
}

# Below this, a float64 result is the rounding error of a zero.
ZERO = 1e-14


def assert_accurate(actual, expected, dtype=torch.bfloat16):
    """Holds named results to the limits for ``dtype`` inputs. Gradients are named ``d_*``."""
    __tracebackhide__ = True
    assert actual.keys() == expected.keys()
    for_outputs, for_gradients = LIMITS[dtype]
    limits = {name: for_gradients if name.startswith("d_") else for_outputs for name in actual}
    _report({name: _inaccuracy(actual[name], expected[name], limits[name]) for name in actual})


def assert_close(actual, expected, limit, name="result"):
    """Limits the relative L2 error, or the absolute one where the truth is zero.

    ``expected`` may be a number or list, which is broadcast.
    """
    __tracebackhide__ = True
    _report({name: _inaccuracy(actual, expected, limit)})


def assert_identical(actual, expected):
    """Named results must be equal in every element; NaN equals nothing."""
    __tracebackhide__ = True
    assert actual.keys() == expected.keys()
    _report({name: _difference(actual[name], expected[name]) for name in actual})


def assert_zero(**tensors):
    __tracebackhide__ = True
    assert_identical(tensors, dict.fromkeys(tensors, 0))


def assert_nowhere(wrong, what):
    """Fails if any element of a boolean tensor is set."""
    __tracebackhide__ = True
    if wrong.any():
        raise AssertionError(f"{what}: {int(wrong.sum())} of {wrong.numel()}{_locate(wrong)}")


def _report(faults):
    __tracebackhide__ = True
    if any(faults.values()):
        lines = (f"{name}: {fault or 'ok'}" for name, fault in faults.items())
        raise AssertionError("\n".join(lines))


def _paired(actual, expected):
    actual = actual.detach().double()
    if isinstance(expected, torch.Tensor):
        assert actual.shape == expected.shape
        return actual, expected.detach().to(actual)
    return actual, actual.new_tensor(expected).expand(actual.shape)


def _inaccuracy(actual, expected, limit):
    actual, expected = _paired(actual, expected)
    if actual.numel() == 0:
        return None
    difference = (actual - expected).where(actual != expected, 0).abs()  # infinities may agree
    truth = expected.where(~expected.isinf(), 0)
    if truth.abs().max() < ZERO:
        kind, error, allowed = "absolute", difference.max(), limit
    else:
        kind, error = "relative", difference.norm() / truth.norm()
        allowed = 4 * limit * truth.square().mean().sqrt()
    if error <= limit:
        return None
    details = _details(actual, expected, difference, ~(difference <= allowed))
    return f"{kind} error {error:.3g}, limit {limit:g}; {details}"


def _difference(actual, expected):
    actual, expected = _paired(actual, expected)
    wrong = actual != expected
    if not wrong.any():
        return None
    return "not equal; " + _details(actual, expected, (actual - expected).where(wrong, 0), wrong)


def _details(actual, expected, difference, wrong):
    flat = difference.abs().nan_to_num(nan=torch.inf).argmax().cpu()
    worst = tuple(int(i) for i in torch.unravel_index(flat, actual.shape)) if actual.dim() else ()
    return (
        f"shape {list(actual.shape)}, {int(actual.isnan().sum())} NaN, "
        f"{int(actual.isinf().sum())} infinite, {int(wrong.sum())} far off; "
        f"norm {actual.norm():.4g} for {expected.norm():.4g}; "
        f"worst at {list(worst)}: {actual[worst]:.6g} for {expected[worst]:.6g}{_locate(wrong)}"
    )


def _locate(wrong):
    """For each dimension, the runs of positions that hold a good share of the wrong elements."""
    text = ""
    for dim, size in enumerate(wrong.shape):
        counts = wrong.movedim(dim, 0).reshape(size, -1).sum(dim=1)
        runs = []
        for position in (counts > counts.max() // 8).nonzero().flatten().tolist():
            if runs and runs[-1][1] == position - 1:
                runs[-1][1] = position
            else:
                runs.append([position, position])
        shown = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:12])
        text += f"\n    dim {dim} of {size}: {shown}{', ...' if len(runs) > 12 else ''}"
    return text
