"""A pretrained ResNet-18 at w8a8 in ExecuTorch, beside the file from ExecuTorch's own PT2E flow.

python -m benchmarks.executorch_runtime --data imagenet400.npz
"""

import argparse
import copy
import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import timm
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from torch import Tensor, nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from benchmarks import imagenet
from benchmarks.timing import ratio, take_turns
from qat_plugin import calibrate, export_executorch, prepare
from qat_plugin.export.executorch import runtime

OURS, THEIRS = "ExecuTorch, qat_plugin", "ExecuTorch, PT2E"


class Contender(NamedTuple):
    run: Callable[[Tensor], Tensor]
    size: int
    integer_layers: int
    layers: int
    fake_quantized: nn.Module | None


@torch.no_grad()
def contenders(net: nn.Module, calibration_batches: Sequence[Tensor], folder: Path) -> dict[str, Contender]:
    """Both files take one image, as on a phone; `run` goes through a batch image by image."""
    example, path = calibration_batches[0][:1].contiguous(), Path(folder, "w8a8.pte")
    layers = sum(isinstance(it, nn.Conv2d | nn.ConvTranspose2d | nn.Linear) for it in net.modules())
    model = calibrate(prepare(copy.deepcopy(net), engine="executorch"), calibration_batches).eval()
    check = export_executorch(model, path, example)
    ours, (theirs, integer_weights) = path.read_bytes(), _pt2e(net, calibration_batches, example)
    return {
        OURS: Contender(_runner(ours), len(ours), layers - len(check.float_layers), layers, model),
        THEIRS: Contender(_runner(theirs), len(theirs), len(integer_weights), layers, None),
    }


def _pt2e(net: nn.Module, batches: Sequence[Tensor], example: Tensor) -> runtime.Delegated:
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    traced = torch.export.export(copy.deepcopy(net).eval(), (example,)).module(check_guards=False)
    observed = prepare_pt2e(traced, quantizer)
    for batch in batches:
        for image in batch.split(1):
            observed(image)
    return runtime.delegate(torch.export.export(convert_pt2e(observed), (example,)))


def _runner(data: bytes) -> Callable[[Tensor], Tensor]:
    run = runtime.load(data)
    return lambda x: torch.cat([run([image.contiguous()])[0].clone() for image in x.split(1)])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="the file that benchmarks/imagenet.py describes"
    )
    parser.add_argument("--rounds", type=int, default=200)
    args = parser.parse_args()
    images, labels, calibration = imagenet.load(args.data)
    net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    with tempfile.TemporaryDirectory() as folder:
        found = contenders(net, calibration.split(16), Path(folder))
    seconds = take_turns({name: partial(it.run, images[:1]) for name, it in found.items()}, args.rounds)
    for name, it in found.items():
        classes = it.run(images).argmax(1)
        print(
            f"{name}: {it.size / 1e6:.2f} MB, {it.integer_layers} of {it.layers} layers in integers, "
            f"{1000 * statistics.median(seconds[name]):.2f} ms, "
            f"accuracy {(classes == labels).float().mean():.1%}"
        )
        if it.fake_quantized is not None:
            expected = torch.cat([it.fake_quantized(x).argmax(1) for x in images.split(16)])
            print(f"  the fake-quantized model's class on {(classes == expected).float().mean():.1%}")
    print(f"Time against PT2E's: {ratio(seconds[OURS], seconds[THEIRS])}")


if __name__ == "__main__":
    main()
