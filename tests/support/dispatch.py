"""What PyTorch's dispatcher sees of a call."""

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode


class Calls(TorchDispatchMode):
    """Collects the arguments that reach each registered operator."""

    def __init__(self):
        super().__init__()
        self.by_name = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tercet":
            self.by_name[op.name().removeprefix("tercet::")] = args
        return op(*args, **kwargs or {})


def flops(function, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return {op.__name__: count for op, count in counter.get_flop_counts()["Global"].items()}
