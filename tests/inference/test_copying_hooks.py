import copy
from types import FunctionType

import torch
from torch import nn

from qat_plugin import calibrate, convert, prepare


def test_training_hooks_stay_behind_where_deepcopy_passes_functions_as_python_3_14_does(monkeypatch):
    def deepcopy(value, memo):
        return value if isinstance(value, FunctionType) else copy.deepcopy(value, memo)

    model = calibrate(prepare(nn.Sequential(nn.Linear(2, 2))), [torch.ones(1, 2)])
    monkeypatch.setitem(copy._reconstruct.__kwdefaults__, "deepcopy", deepcopy)  # it copies the hook tables
    converted = convert(model)
    assert model._state_dict_hooks
    assert not converted._state_dict_hooks
