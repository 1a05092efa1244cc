import copy

import torch
from torch import nn

from qat_plugin import calibrate, prepare
from qat_plugin.model import tree


def test_a_skipped_op_computes_in_float_and_its_neighbour_does_not():
    torch.manual_seed(0)
    floats, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 4)), torch.randn(8, 32)
    model = calibrate(prepare(copy.deepcopy(floats), "w8a8-dynamic"), [x])
    first, _ = (op for *_, op in tree.weight_ops(model))
    with tree.state_of(model).using(skip=frozenset([first])):
        assert torch.equal(model[0](x), floats[0](x))
        assert not torch.equal(model[1](x), floats[1](x))
    assert not torch.equal(model[0](x), floats[0](x))
