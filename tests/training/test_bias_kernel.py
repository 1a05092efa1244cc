"""The Triton kernel that rounds biases."""

import pytest
import torch

from qat_plugin.training import biases
from tests.gpus import kernels_on, on_each_device

CASES = {
    "folded bias": (torch.float32, True, True, False),
    "gain in the codes": (torch.bfloat16, True, False, True),
    "bias alone": (torch.float16, False, True, False),
}


@on_each_device
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_it_does_what_torchs_ops_do_and_its_check_can_fail(name, device, monkeypatch):
    with kernels_on(device):
        biases._compare(torch.device(device), name, *CASES[name])
        monkeypatch.setattr(biases, "launch", lambda kernel, programs, first, *_: first.fill_(1))
        with pytest.raises(ArithmeticError, match="differs"):
            biases._compare(torch.device(device), name, *CASES[name])
