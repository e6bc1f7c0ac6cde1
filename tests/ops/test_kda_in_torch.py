"""KDA as PyTorch sees it: its FLOPs, and what autograd saves."""

import torch

import tercet
from support.dispatch import flops
from support.kda import kda_inputs, run_kda, tokens_of, without


def every_operator(inputs):
    """Takes batched inputs with states."""
    results = run_kda(tercet.kda, inputs)
    arguments = without(inputs, "initial_state", "d_final_state")
    results |= tercet.kda_summary(**arguments)._asdict()
    token = tokens_of(without(arguments, "d_out"), (slice(None), 0))
    for inplace in (False, True):
        state = inputs["initial_state"].clone()
        results[f"step_{inplace}"], _ = tercet.kda_step(**token, state=state, inplace=inplace)
    return results


def test_flops():
    inputs = kda_inputs("cpu", 7, batch=2, heads=1, group=3, widths=(8, 5), states=True)
    per_column = 2 * (2 * 7) * 3 * 8
    assert flops(every_operator, inputs) == {
        "kda": 3 * per_column * 5,
        "kda_backward": 6 * per_column * 5,
        "kda_summary": per_column * (2 * 5 + 2 * 8 + 3 * 5),
        "kda_step": 3 * per_column * 5 // 7,
        "kda_step_": 3 * per_column * 5 // 7,
    }


def test_autograd_saves_nothing_but_the_inputs():
    inputs, saved = kda_inputs("cpu", 7, offsets=[0, 3, 7], states=True), set()

    def save(tensor):
        saved.add(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        run_kda(tercet.kda, inputs)
    given = without(inputs, "d_out", "d_final_state").values()
    assert saved == {x.data_ptr() for x in given if isinstance(x, torch.Tensor)}
