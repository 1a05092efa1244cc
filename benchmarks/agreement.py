"""How closely the integer model follows the fake-quantized one: pretrained ResNet-18, calibrated only.

python -m benchmarks.agreement --data imagenet400.npz
"""

import argparse
import copy

import timm
import torch
from torch import Tensor, nn

from benchmarks import imagenet
from qat_plugin import calibrate, convert, prepare


@torch.no_grad()
def logits(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in images.split(16)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the .npz file that benchmarks/imagenet.py describes")
    parser.add_argument("--engines", nargs="+", default=["x86", "fbgemm", "onednn", "qnnpack", "auto"])
    args = parser.parse_args()
    images, labels, calibration = imagenet.load(args.data)
    net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()

    def accuracy(scores: Tensor) -> str:
        return f"{(scores.argmax(1) == labels).float().mean():.1%}"

    print(f"float: {accuracy(logits(net, images))} right")
    for engine in args.engines:
        prepared = calibrate(prepare(copy.deepcopy(net), engine=engine), calibration.split(16))
        fake, integer = logits(prepared, images), logits(convert(prepared), images)
        same = (fake.argmax(1) == integer.argmax(1)).float().mean()
        sqnr = 10 * torch.log10(fake.square().sum() / (fake - integer).square().sum())
        right = f"right: fake-quant {accuracy(fake)}, integer {accuracy(integer)}"
        print(f"{engine}: same top-1 on {same:.1%}, {sqnr:.1f} dB; {right}", flush=True)


if __name__ == "__main__":
    main()
