"""What the cost curve makes of a target with experts."""

import pytest

from hwspec import WorkerConfig
from hwspec.engine.drafting.curve import CostCurve
from hwspec.workers.cpu import CPUWorker
from tests import families, tiny


def test_a_plain_step_is_priced_by_its_bytes_until_it_has_been_timed_three_times(tmp_path):
    info = CPUWorker(WorkerConfig(tiny.save(tmp_path, families.make_model("granitemoe"), None))).describe()
    curve, prices = CostCurve(growth=0.5, model=info), []
    curve.add(4, 1.0)
    for _ in range(3):
        curve.add(1, 0.99)
        prices.append(curve(1))
    by_bytes = info.pass_bytes(1) / info.pass_bytes(4)
    assert by_bytes < 0.9
    assert prices == pytest.approx([by_bytes, by_bytes, 0.99])
