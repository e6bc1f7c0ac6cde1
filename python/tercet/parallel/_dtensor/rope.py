"""The rules of the operators that prepare attention's queries and keys. They send nothing."""

from typing import Any

from tercet.parallel._dtensor.call import Call, rule
from tercet.parallel._dtensor.kda import check_one_row
from tercet.parallel._dtensor.shards import Shards


@rule
def norm_rope(call: Call) -> Any:
    tables = {name: _table(call, name) for name in ("cos", "sin")}
    return Shards(call, {"x": "bth_", **tables, "weight": ""}).run("bth")


@rule
def compress_kv(call: Call) -> Any:
    channels = "_" if call["overlap"] else "h"  # a key takes channels from both halves
    tokens, rows = "b_" + channels, {}
    if call["offsets"] is None and call.rank("x") == 3 and call["lengths"] is not None:
        rows = {"lengths": "b"}
    shards = Shards(call, {"x": tokens, "logits": tokens, "bias": "_" + channels, **rows})
    check_one_row(shards, "x")
    return shards.run(tokens, "b_", whole="h")


def _table(call: Call, name: str) -> str:
    if call.rank(name) != 3 or call.rank("x") != 4:
        return "t"
    return "_t" if len(call[name]) == 1 != len(call["x"]) else "bt"
