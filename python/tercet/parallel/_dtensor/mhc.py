"""mHC treats each token alone, so its rules send nothing."""

from typing import Any

from tercet.parallel._dtensor.call import Call, rule
from tercet.parallel._dtensor.shards import Shards

STREAMS = {"x": "bt__"}
PARAMETERS = dict.fromkeys(("phi", "alpha", "bias"), "")
BRANCH = dict.fromkeys(("h_out", "h_post", "h_res"), "bt")


@rule
def mhc_pre(call: Call) -> Any:
    return Shards(call, STREAMS | PARAMETERS | {"pre_mix": "bt"}).run(*["bt"] * 5)


@rule
def mhc_post(call: Call) -> Any:
    return Shards(call, STREAMS | BRANCH).run("bt")


@rule
def mhc_post_pre(call: Call) -> Any:
    return Shards(call, STREAMS | BRANCH | PARAMETERS | {"pre_mix": "bt"}).run(*["bt"] * 5)


@rule
def mhc_head(call: Call) -> Any:
    return Shards(call, STREAMS | PARAMETERS).run("bt")
