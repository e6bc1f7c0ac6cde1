"""The rules of the operators that prepare attention's queries and keys. They send nothing."""

from typing import Any

from tercet.parallel._dtensor.call import Call, rule
from tercet.parallel._dtensor.shards import Shards


@rule
def norm_rope(call: Call) -> Any:
    tables = {name: _table(call, name) for name in ("cos", "sin")}
    return Shards(call, {"x": "bth_", **tables, "weight": ""}).run("bth")


def _table(call: Call, name: str) -> str:
    if call.rank(name) != 3 or call.rank("x") != 4:
        return "t"
    return "_t" if len(call[name]) == 1 != len(call["x"]) else "bt"
