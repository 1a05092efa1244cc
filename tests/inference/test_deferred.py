import sys
import weakref

import torch
from torch import nn
from torch.nn import functional as F

from qat_plugin import calibrate, convert, prepare
from qat_plugin.inference.deferred import Deferred


def test_a_long_chain_runs_each_step_once_and_frees_what_it_has_read():
    made, most_alive = [], 0

    def step(a, b):
        nonlocal most_alive
        most_alive = max(most_alive, sum(tensor() is not None for tensor in made[-10:]))
        made.append(weakref.ref(result := torch.maximum(a, b) + 1))
        return result

    node, length = Deferred(torch.zeros(())), 2 * sys.getrecursionlimit()
    for _ in range(length):
        node = Deferred(step, node, node)
    assert not made
    assert (node.get(), node.get(), len(made), most_alive) == (length, length, length, 1)


def test_writing_to_an_input_or_an_argument_after_its_use_changes_nothing():
    class Net(nn.Sequential):
        def forward(self, x):
            x, sides = x.clone(), [1, 0, 0, 0]
            y = F.pad(self[1](self[0](x)), sides)
            x.zero_()
            sides[:2] = 0, 1
            return self[2](y)

    x = torch.randn(4, 3, 8, 8)
    net = calibrate(prepare(Net(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))), [x])
    torch.testing.assert_close(convert(net)(x), net(x), atol=0.01, rtol=0)
