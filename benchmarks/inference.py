"""The integer model's speed and size, beside float and torch.ao's `convert_fx` on the same engine.

python -m benchmarks.inference resnet18 mobilenet_v2
"""

import argparse
import copy
import statistics
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.timing import ratio, take_turns
from qat_plugin import calibrate, convert, prepare, save_quantized

ENGINES = ("x86", "onednn")


def on_engine(engine: str, model: nn.Module, x: Tensor) -> None:
    torch.backends.quantized.engine = engine
    model(x)


@torch.no_grad()
def measure(name: str, rounds: int) -> None:
    net, batches = torchvision.models.get_model(name), [torch.randn(4, 3, 224, 224)]
    for norm in (module for module in net.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = None  # one batch then gives statistics that keep a random net's activations alive
    net(batches[0])
    net.eval()
    prepared = calibrate(prepare(copy.deepcopy(net)), batches)
    float_bytes = sum(tensor.nbytes for tensor in net.state_dict().values())
    with tempfile.TemporaryDirectory() as folder:
        save_quantized(convert(prepared), folder)
        saved = sum(file.stat().st_size for file in Path(folder).iterdir())
    print(f"{name}: {saved / 1e6:.2f} MB saved, {float_bytes / saved:.2f} times smaller than float")

    theirs = {engine: peers.torch_ao_converted(copy.deepcopy(net), batches, engine) for engine in ENGINES}
    for size in (1, 16):
        x = torch.randn(size, 3, 224, 224)
        contenders: dict[str, Callable[[], object]] = {
            "float": partial(net, x),
            "auto": partial(convert(prepared), x),
        }
        for engine in ENGINES:
            contenders[engine] = partial(convert(prepared, engine=engine), x)
            contenders[f"torch.ao {engine}"] = partial(on_engine, engine, theirs[engine], x)
        seconds = take_turns(contenders, rounds * (8 if size == 1 else 1))
        print(f"  batch {size}: float takes {1e3 * statistics.median(seconds['float']):.1f} ms")
        for engine in ("auto", *ENGINES):
            peer = seconds.get(f"torch.ao {engine}")
            beside = f"  time over torch.ao's {ratio(seconds[engine], peer)}" if peer else ""
            print(
                f"    {engine:7} speed over float {ratio(seconds['float'], seconds[engine])}{beside}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="names of torchvision models")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for name in args.models:
        measure(name, args.rounds)


if __name__ == "__main__":
    main()
