"""DistilBERT on SST-2, with the settings of the recipe `distilbert_sst2`.

python -m benchmarks.distilbert accuracy FOLDER    fine-tune each contender, and score it on the dev set
python -m benchmarks.distilbert speed FOLDER       float32 against int8, at batch 1 and 16
"""

import argparse
import copy
import itertools
from functools import partial
from statistics import fmean

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.language_models import fit, fit_ours, print_speeds, read_recipe, with_torchao
from qat_plugin import calibrate, convert, prepare
from qat_plugin.experiments.tasks import TextClassifier
from qat_plugin.experiments.text import SST2

CONTENDERS = {"accuracy": ["w8a8-dynamic", "w4", "w4+compensate", "torchao"], "speed": ["w8a8-dynamic"]}
SEEDS = (0, 1, 2)


def compare_accuracy(recipe: DictConfig, data: SST2, contenders: list[str]) -> None:
    """A contender is a preset, perhaps with `+compensate`; `torchao`, at 4 bits; or `float`."""
    fresh = partial(TextClassifier, **recipe.model)
    dev = list(data.loader(sorted(data.datasets[1], key=lambda row: len(row[0]))))  # less padding
    labels = torch.cat([batch[-1] for batch in dev])
    published = logits(fresh().eval(), dev)

    def show(name: str, runs: list[Tensor]) -> None:
        accuracies = [100 * float((run.argmax(1) == labels).float().mean()) for run in runs]
        changed = fmean(int((run.argmax(1) != published.argmax(1)).sum()) for run in runs)
        print(
            f"{name:16} accuracy {fmean(accuracies):.2f} ({', '.join(f'{it:.2f}' for it in accuracies)}), "
            f"loss {fmean(cross_entropy(run, labels) for run in runs):.4f}, {changed:.1f} answers changed",
            flush=True,
        )

    def fitted(name: str, seed: int) -> nn.Module:
        if name in ("float", "torchao"):
            model = with_torchao(fresh()) if name == "torchao" else fresh()
            return fit(model, data.train_dataloader(), recipe.trainer.max_steps, seed=seed)
        scheme, _, option = name.partition("+")
        changes = {"scheme": scheme, "seed": seed, **({option: True} if option else {})}
        return fit_ours(fresh(), data.train_dataloader(), OmegaConf.merge(recipe, changes))

    show("published", [published])
    for name in contenders:
        show(name, [logits(fitted(name, seed), dev) for seed in SEEDS])


def compare_speed(recipe: DictConfig, data: SST2, schemes: list[str]) -> None:
    """Speed does not depend on the weights' values, so the models are only calibrated."""
    model = TextClassifier(recipe.model.name).eval()
    inputs = [batch[:-1] for batch in itertools.islice(data.train_dataloader(), 1)]
    models = {"float32": model}
    models |= {name: convert(calibrate(prepare(copy.deepcopy(model), name), inputs)) for name in schemes}
    for data.batch_size in (1, 16):
        batches = list(data.loader(data.datasets[1][:16]))
        calls = {name: partial(logits, it, batches) for name, it in models.items()}
        print_speeds(f"16 dev sentences at batch {data.batch_size}", calls, rounds=5)


@torch.no_grad()
def logits(model: nn.Module, batches: list[list[Tensor]]) -> Tensor:
    return torch.cat([model(*batch[:-1]) for batch in batches])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=CONTENDERS)
    parser.add_argument("folder", help="holds train*.tsv and dev.tsv")
    parser.add_argument("contenders", nargs="*")
    arguments, recipe = parser.parse_args(), read_recipe("distilbert_sst2")
    compare = compare_accuracy if arguments.command == "accuracy" else compare_speed
    data = SST2(arguments.folder, recipe.model.name)
    compare(recipe, data, arguments.contenders or CONTENDERS[arguments.command])


if __name__ == "__main__":
    main()
