"""The manual's samples for several ranks run as written."""

from unittest import mock

import pytest
import torch.distributed as dist

import tercet
from support.manual import PAGES, blocks, needs_torchrun, page_name
from support.ranks import WORLD_SIZE


def run_samples(_, samples):
    """The pool has formed its group already, and keeps it."""
    names = {}
    kept = dict.fromkeys(["init_process_group", "destroy_process_group"], mock.DEFAULT)
    with mock.patch.multiple(dist, **kept), tercet.record_backends() as plans:
        for sample in samples:
            exec(sample, names)
    return any(plan.operator.endswith("_backward") for plan in plans)


@pytest.mark.parametrize("page", [page for page in PAGES if needs_torchrun(page)], ids=page_name)
def test_samples_run(ranks, page):
    assert all(ranks.run(run_samples, blocks(page, "py"), on=WORLD_SIZE))
