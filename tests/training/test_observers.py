import math

import numpy as np
import pytest
import torch
from torch import nn

from qat_plugin import (
    EMA,
    MSE,
    Fixed,
    MinMax,
    Percentile,
    QATLoop,
    QuantSpec,
    Scheme,
    calibrate,
    convert,
    prepare,
)
from tests.models import Net, images


def observed(qparams, batches, format="uint8", **options):
    """A calibrated layer's input quantizer."""
    spec = QuantSpec(format, qparams=qparams, **{"symmetric": False, **options})
    layer = calibrate(prepare(nn.Linear(batches[0].shape[-1], 2), Scheme(None, spec)), batches)
    return layer._qat.ops["weight"].input.quantizer


def covered(quantizer):
    codes = torch.tensor([quantizer.codes.min, quantizer.codes.max])
    return ((codes - quantizer.zero_point) * quantizer.scale).tolist()


def test_min_max_covers_every_batch():
    quantizer = observed(MinMax(), [torch.tensor([[-1.0, 0.5]]), torch.tensor([[0.0, 4.1]])])
    assert (quantizer.scale, quantizer.zero_point) == (pytest.approx(5.1 / 255), 50)


def test_ema_starts_as_a_mean_and_then_decays():
    highs = [3.0, 4.0, 11.0]
    layer = nn.Linear(2, 2)
    loop = QATLoop(layer, Scheme(None, QuantSpec("uint8", qparams=EMA(0.5), symmetric=False)), total_steps=9)
    for high in highs:
        with loop.step():
            layer(torch.tensor([[0.0, high]]).expand(2**12, 2))
    quantizer = layer._qat.ops["weight"].input.quantizer
    assert covered(quantizer) == pytest.approx([0, 0.5 * 3.5 + 0.5 * 11])


def test_percentile_agrees_with_numpy():
    x = torch.randn(100, 100)
    x[0, 0] = 1e4
    assert covered(observed(Percentile(99), [x])) == pytest.approx(np.percentile(x, [1, 99]), abs=0.03)


def test_mse_finds_the_known_best_step_for_a_gaussian():
    # Max (1960), "Quantizing for minimum distortion": 0.3352 for 16 levels.
    quantizer = observed(MSE(), [torch.randn(250, 200)], "int4", symmetric=True)
    assert float(quantizer.scale) == pytest.approx(0.3352, rel=0.07)


def test_fixed_qparams_never_move():
    quantizer = observed(Fixed(0.25, 3), [100 * torch.randn(4, 4)])
    assert (quantizer.scale, quantizer.zero_point) == (0.25, 3)


def test_a_range_for_each_channel():
    quantizer = observed(
        MinMax(),
        [torch.tensor([[1.0, -127.0], [-0.5, 254.0]])],
        "int8",
        symmetric=True,
        granularity="channel",
    )
    assert quantizer.scale.tolist() == pytest.approx([1 / 127, 2])


def test_forward_outside_calibration_moves_no_range():
    model, x = calibrate(prepare(Net()), [images()]).eval(), images(seed=1)
    before = model(x)
    model(1000 * x)
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("qparams", [MinMax(), EMA(), Percentile(), MSE()])
@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf])
def test_a_batch_that_is_not_finite_is_left_out_with_one_warning(qparams, odd):
    clean, dirty = torch.randn(8, 4), 50 * torch.randn(8, 4)
    dirty[3, 1] = odd
    with pytest.warns(UserWarning, match=":input got a training batch that held inf or NaN") as caught:
        quantizer = observed(qparams, [dirty, clean, dirty])
    assert len(caught) == 1
    assert covered(quantizer) == covered(observed(qparams, [clean]))


@pytest.mark.filterwarnings("ignore:.*nothing but zeros")
@pytest.mark.parametrize(
    "first", [torch.zeros(2, 3, 8, 8), torch.full((2, 3, 8, 8), 3.0), torch.zeros(0, 3, 8, 8)]
)
@pytest.mark.parametrize("more", [[], [images()]])
def test_constant_and_empty_batches_leave_a_usable_model(first, more):
    model = calibrate(prepare(Net()), [first, *more]).eval()
    assert convert(model)(images()).isfinite().all()


def test_an_uncalibrated_model_says_so():
    model = prepare(Net())
    with pytest.warns(UserWarning, match="stem:input has no range.*calibrate"):
        model(images())
    with pytest.raises(ValueError, match="no ranges.*calibrate"):
        convert(model)
    with pytest.raises(ValueError, match="no batches"):
        calibrate(model, [])
