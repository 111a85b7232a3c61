"""The overhead benchmark sees the CPU time of the processes that it is given."""

import psutil
import pytest

from bench import overhead
from tests.client.support import freeze, running_python


def test_a_spinning_process_counts_and_a_stopped_one_does_not():
    with running_python("-c", "while True: pass") as child:
        process = psutil.Process(child.pid)
        assert overhead.idle_share([process], 0.3) > 0
        freeze(process)
        assert overhead.idle_share([process], 0.1) < 0.01


@pytest.mark.slow
def test_every_figure_is_reported():
    rows = overhead.markdown(repeats=1, idle_seconds=0.1).splitlines()[4:]
    assert [float(row.split("|")[2].replace(",", "")) > 0 for row in rows] == [True] * 4
