"""A pretrained ResNet-18 exported at w8a8: agreement with the fake-quant model, and speed against float.

python -m benchmarks.onnx_runtimes --data imagenet400.npz
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import onnx
import onnxruntime
import timm
import torch
from torch import Tensor

from benchmarks import imagenet
from qat_plugin import calibrate, export_onnx, prepare

Runner = Callable[[Tensor], Tensor]
BATCH = ({0: "batch"},)


def in_onnxruntime(path: Path, threads: int) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def in_openvino(path: Path, threads: int) -> Runner:
    # When this import fails, OpenVINO uses a stub that sends nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(path, "CPU", options)
    return lambda x: torch.from_numpy(compiled(x.numpy())[0])


RUNTIMES = {"onnxruntime": in_onnxruntime, "OpenVINO": in_openvino}


def print_kernels(path: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    print(dict(Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)))


def print_agreement(runners: dict[str, Runner], images: Tensor, labels: Tensor) -> None:
    logits = {name: torch.cat([run(x) for x in images.split(16)]) for name, run in runners.items()}
    expected = logits["fake-quant"]
    for name, result in logits.items():
        same = (result.argmax(1) == expected.argmax(1)).float().mean()
        right = (result.argmax(1) == labels).float().mean()
        sqnr = 10 * torch.log10(expected.square().sum() / (expected - result).square().sum())
        print(f"{name:12} same class {same:.1%}, {sqnr:.1f} dB, accuracy {right:.1%}")


def print_speed(name: str, pair: tuple[Runner, Runner], x: Tensor, rounds: int = 5) -> None:
    """The two take turns, so that a busy moment slows both."""
    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(rounds):
        for run, record in zip(pair, times, strict=True):
            time.sleep(0.1)  # lets the other's threads stop spinning
            run(x)
            for _ in range(max(16 // len(x), 2)):
                start = time.perf_counter()
                run(x)
                record.append(1000 * (time.perf_counter() - start))
    in_float, in_integers = map(statistics.median, times)
    ratio = in_float / in_integers
    print(f"{name:12} batch {len(x)}: float {in_float:.1f} ms, w8a8 {in_integers:.1f} ms, {ratio:.2f}x")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="the file that benchmarks/imagenet.py describes"
    )
    parser.add_argument("--only", choices=("agreement", "speed"))
    args, threads = parser.parse_args(), torch.get_num_threads()
    images, labels, calibration = imagenet.load(args.data)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    with tempfile.TemporaryDirectory() as folder:
        in_float, in_integers = Path(folder, "float.onnx"), Path(folder, "w8a8.onnx")
        if args.only != "agreement":
            torch.onnx.export(model, (images[:2],), in_float, dynamic_shapes=BATCH, verbose=False)
        calibrate(prepare(model), calibration.split(16))
        print(export_onnx(model, in_integers, (calibration[:2],), dynamic_shapes=BATCH))
        print(f"{in_integers.stat().st_size / 1e6:.1f} MB, {threads} threads")
        print_kernels(in_integers)
        if args.only != "speed":
            runners = {name: load(in_integers, threads) for name, load in RUNTIMES.items()}
            print_agreement({"fake-quant": model, **runners}, images, labels)
        if args.only != "agreement":
            for name, load in RUNTIMES.items():
                pair = load(in_float, threads), load(in_integers, threads)
                for size in (1, 8):
                    print_speed(name, pair, images[:size])


if __name__ == "__main__":
    main()
