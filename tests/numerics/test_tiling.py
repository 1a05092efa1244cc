import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qat_plugin.numerics.tiling import WHOLE, Tiling
from tests.numerics.cases import quick, shapes, tilings


def tile_slices(tiling, shape, position):
    """The part of a tensor that the scale at `position` covers."""
    if tiling.block_size is None:
        slices = [slice(None)] * len(shape)
        if tiling.axis is not None:
            slices[tiling.axis] = position[0]
        return tuple(slices)
    slices, block = list(position), shape[tiling.axis] if tiling.block_size == WHOLE else tiling.block_size
    slices[tiling.axis] = slice(position[tiling.axis] * block, (position[tiling.axis] + 1) * block)
    return tuple(slices)


@quick
@given(st.data(), shapes.filter(lambda shape: np.prod(shape) < 100))
def test_every_method_agrees_with_slicing_out_each_tile(data, shape):
    tiling = data.draw(tilings(shape))
    torch.manual_seed(0)
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))).half()
    (low, high), rows = tiling.min_max(x.requires_grad_()), tiling.rows(x)
    assert low.shape == high.shape == tiling.scale_shape(shape)
    assert low.dtype == torch.float32 and not low.requires_grad
    owner, covered = tiling.expand(torch.arange(low.numel()).view(low.shape), shape).expand(shape), 0
    for index, (position, row) in enumerate(zip(np.ndindex(low.shape), rows.tolist(), strict=True)):
        where = tile_slices(tiling, shape, position)
        tile = x[where].flatten().tolist()
        assert (low[position].item(), high[position].item()) == (min(tile), max(tile))
        assert row == tile + [0] * (len(row) - len(tile))
        assert (owner[where] == index).all()
        covered += len(tile)
    assert covered == x.numel()


def test_bad_tilings_name_the_value():
    with pytest.raises(ValueError, match="block_size=4 needs an axis"):
        Tiling(None, 4)
    with pytest.raises(ValueError, match="positive, got 0"):
        Tiling(0, 0)
    with pytest.raises(ValueError, match=r"axis=2 .* \(3, 4\)"):
        Tiling(2).scale_shape((3, 4))
