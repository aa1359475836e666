"""A loop that ends badly ends promptly, leaves no process, and leaves a state that loads."""

import multiprocessing
import os
import signal
import time

import pytest

from omniloader import Budget, Loader
from tests.helpers import flat
from tests.loading.common import ids, rows, shards
from tests.ranks import on_ranks


def fail(how, parent):
    if how == "raises":
        raise OSError("a bad file")
    if how == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.3)  # so that the loop is waiting for this batch
    os.kill(parent, signal.SIGINT)


def each_failure():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    errors = {"raises": "a bad file", "dies": "DataLoader worker", "is interrupted": None}
    for data in (rows(60), shards(60)):
        expected = list(Loader(data, Budget(48), collate_fn=ids))
        for how, message in errors.items():

            def load(sample, how=how, bad=expected[6][0], parent=os.getpid()):  # noqa: B008
                return fail(how, parent) or sample if sample["id"] == bad else sample

            options = {"collate_fn": ids, "num_workers": 2, "persistent_workers": how == "raises"}
            loader, served = Loader(data, Budget(48), load=load, **options), []
            with pytest.raises(
                RuntimeError if message else KeyboardInterrupt, match=message
            ) as kept:
                served.extend(loader)
            assert kept.value
            assert not multiprocessing.active_children(), how
            resumed = Loader(data, Budget(48), collate_fn=ids)
            resumed.load_state_dict(loader.state_dict())
            rest = list(resumed)
            # After one batch, the loop was only a look.
            assert (served if len(served) > 1 else []) + rest == expected, how
            assert sorted(set(flat(served + rest))) == list(range(60))


@pytest.mark.processes
def test_a_worker_that_raises_or_dies_and_ctrl_c():
    on_ranks(1, each_failure, seconds=90)
