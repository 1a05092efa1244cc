"""Casting or moving a quantized model keeps what it computes."""

import copy
import io

import pytest
import torch

from qat_plugin import calibrate, convert, load_quantized, prepare, save_quantized
from tests.fixtures import make_release2
from tests.models import Classifier, images, loader, sqnr, trainer, with_trained_norms

EXACT = 60
NEAR = 25  # in bfloat16, some values fall on the next of float8's codes, which lie 6% apart
# Each cast, and the dtype that inputs then have.
CASTS = {
    "type float32": (lambda it: it.type(torch.float32), torch.float32),
    "type by class": (lambda it: it.type(torch.FloatTensor), torch.float32),
    "type float64": (lambda it: it.type(torch.float64), torch.float64),
    "type float16": (lambda it: it.type(torch.float16), torch.float16),
    "type of a part": (lambda it: it.net.block.type(torch.float32) and it, torch.float32),
    "half": (lambda it: it.half(), torch.float16),
    "bfloat16": (lambda it: it.bfloat16(), torch.bfloat16),
    "double": (lambda it: it.double(), torch.float64),
    "there and back": (lambda it: it.to("cpu", torch.float16).float(), torch.float32),
    "channels last": (lambda it: it.to(memory_format=torch.channels_last), torch.float32),
    "shared": (lambda it: it.share_memory(), torch.float32),
}


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture(scope="module", params=["w8a8", "w4a8-dynamic", "fp8"])
def models(request, tmp_path_factory):
    torch.manual_seed(0)
    trained = calibrate(prepare(with_trained_norms(Classifier()), request.param), [images()])
    save_quantized(converted := convert(trained), folder := tmp_path_factory.mktemp("cast"))
    return trained, converted, pickled(load_quantized(Classifier(), folder))


@pytest.mark.parametrize("name", CASTS)
@torch.no_grad()
def test_a_cast_model_computes_the_same(models, name):
    cast, dtype = CASTS[name]
    x = images()
    for model in models:
        got = cast(copy.deepcopy(model))(x.to(dtype))
        assert got.dtype == dtype
        assert sqnr(model(x), got) > (EXACT if dtype == torch.float32 and name != "there and back" else NEAR)


@torch.no_grad()
def test_an_emptied_model_is_filled_by_its_state_dict_but_not_by_a_cast_one(models):
    converted, x = models[1], images()
    for device in ("cpu", "meta"):
        empty = copy.deepcopy(converted).to(device).to_empty(device="cpu")
        empty.load_state_dict(converted.state_dict())
        assert torch.equal(empty(x), converted(x))
    with pytest.raises(ValueError, match="must stay torch.uint8"):
        empty.load_state_dict({key: it.float() for key, it in converted.state_dict().items()})


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "64-true"])
def test_a_trainers_precision_keeps_the_results(models, precision, tmp_path):
    (got,) = trainer(tmp_path, precision=precision).predict(copy.deepcopy(models[1]), loader(1))
    assert sqnr(models[1](images()), got) > NEAR


def test_a_model_that_an_earlier_release_pickled_refuses_to_run_after_type():
    model = torch.load(make_release2.FOLDER / "fitted_converted.pt", weights_only=False)
    with pytest.raises(RuntimeError, match=r"cast it with \.to\(dtype\)"):
        make_release2.outputs(model.type(torch.float32))
