"""SmolLM2-135M with 4-bit weights on WikiText-2, with the settings of the recipe `smollm2_w4`.

python -m benchmarks.smollm2 perplexity FOLDER    four runs of equal steps and data
python -m benchmarks.smollm2 speed                decoding at batch 1
"""

import argparse
import copy
import math
from functools import partial

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.language_models import fit, fit_ours, print_speeds, read_recipe, with_torchao
from qat_plugin import calibrate, convert, prepare
from qat_plugin.experiments.tasks import LanguageModel
from qat_plugin.experiments.text import PlainText

HELD_OUT_ROWS = 192  # the end of valid.txt, on which settings are chosen
PROMPT = torch.arange(1000, 1008)[None]


def compare_perplexity(recipe: DictConfig, folder: str, ablations: bool) -> None:
    valid, test = PlainText(folder, recipe.model.name, "valid.txt", "test.txt").datasets
    splits = {"held out": spread(valid[-HELD_OUT_ROWS:], 24), "test": spread(test, 64)}
    train, steps = valid[:-HELD_OUT_ROWS], recipe.trainer.max_steps
    loader, fresh = DataLoader(train, 2, shuffle=True), partial(LanguageModel, **recipe.model)
    results: dict[str, dict[str, float]] = {}

    def show(name: str, model: nn.Module) -> None:
        results[name] = {split: perplexity(model, rows) for split, rows in splits.items()}
        line = f"  {name:26}"
        for split, value in results[name].items():
            line += f"  {split} {value:.2f}"
            if len(results) > 2:
                best, worst = results["float"][split], results["rounded"][split]
                line += f" ({(worst - value) / (worst - best):.0%} won back)"
        print(line, flush=True)

    print(f"Perplexity after {steps} steps of 2x128 tokens")
    show("float", tuned := fit(fresh(), loader, steps))
    show("rounded", rounded(tuned, "w4"))
    if ablations:
        batches = spread(train, 2 * steps)[:, :-1].split(8)
        show("compensated by calibrate", convert(calibrate(prepare(tuned, "w4"), batches, compensate=True)))
    del tuned
    show("ours", fit_ours(fresh(), loader, recipe))
    show("torchao", fit(with_torchao(fresh()), loader, steps))
    if ablations:
        plain = OmegaConf.merge(recipe, {"compensate": False, "schedule": {"start": 0}})
        show("ours, not compensated", fit_ours(fresh(), loader, plain))


def compare_speed(recipe: DictConfig, schemes: list[str]) -> None:
    """Speed does not depend on the weights' values, so the models are only rounded."""
    model = LanguageModel(recipe.model.name).eval()
    models = {"float32": model} | {scheme: rounded(model, scheme) for scheme in schemes}
    calls = {name: partial(it.predict_step, PROMPT, 0) for name, it in models.items()}
    print_speeds(f"generate {model.NEW_TOKENS} tokens after {model.PROMPT_TOKENS}", calls, rounds=5)


def rounded(model: nn.Module, scheme: str) -> nn.Module:
    return convert(calibrate(prepare(copy.deepcopy(model), scheme), [PROMPT]))


def spread(rows: Tensor, count: int) -> Tensor:
    return rows[:: max(1, len(rows) // count)][:count]


@torch.no_grad()
def perplexity(model: nn.Module, rows: Tensor) -> float:
    total = sum(
        cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten(), reduction="sum").item()
        for batch in rows.split(8)
    )
    return math.exp(total / rows[:, 1:].numel())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    quality = commands.add_parser("perplexity")
    quality.add_argument("folder", help="holds valid.txt and test.txt")
    quality.add_argument("--ablations", action="store_true", help="add two rows that take ours apart")
    commands.add_parser("speed").add_argument("schemes", nargs="*", default=["w4"])
    arguments, recipe = parser.parse_args(), read_recipe("smollm2_w4")
    if arguments.command == "speed":
        compare_speed(recipe, arguments.schemes)
    else:
        compare_perplexity(recipe, arguments.folder, arguments.ablations)


if __name__ == "__main__":
    main()
