"""Nothing follows torch's default dtype or device."""

from contextlib import contextmanager

import pytest
import torch

from qat_plugin import Fixed, QuantSpec, Rule, Scheme, calibrate, convert, functional, prepare
from qat_plugin.training.quantizers.learned import ScaleOptimizer
from qat_plugin.training.quantizers.quantizer import ScaleSource
from qat_plugin.training.quantizers.ranges import Ranges
from tests.lightning.runs import differences, outputs, seeded, state
from tests.models import Net, images

FIXED = Scheme(QuantSpec("int8", qparams=Fixed(0.0123)), QuantSpec("int8", qparams=Fixed(0.0456)))


@contextmanager
def default(what):
    if isinstance(what, torch.dtype):
        torch.set_default_dtype(what)
    try:
        with torch.device(what if isinstance(what, str) else "cpu"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a4"])
def test_state_and_results_are_the_same_under_any_default(scheme):
    def run(what):
        model, x = seeded(Net, 2), images(2)
        with default(what):
            prepare(model, scheme, rules=[Rule("stem", FIXED)])
            calibrate(model, [x], equalize=True, compensate=True)
            optimizer = ScaleOptimizer(
                [q for q in Ranges(model).quantizers if q.source is ScaleSource.LEARNED]
            )
            model(x).sum().backward()
            optimizer.step()
            optimizer.stop()
            return state(model) | {"fake": outputs(model, x), "integer": outputs(convert(model), x)}

    expected = run(torch.float32)
    for what in (torch.float64, torch.bfloat16, "meta"):
        actual = run(what)
        assert not differences(actual, expected), what
        assert all(it.dtype == expected[key].dtype for key, it in actual.items() if torch.is_tensor(it)), what


def test_a_zero_point_given_as_a_number_keeps_its_value():
    x = torch.zeros(1)
    with default(torch.bfloat16):
        assert functional.quantize(x, 1.0, 1001.0, format="int16").tolist() == [1001]
