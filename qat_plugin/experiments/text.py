"""Text data modules."""

import csv
import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from qat_plugin.experiments.splits import Splits
from qat_plugin.extras import require


class SST2(Splits):
    """Sentences labelled 0 or 1, from `train*.tsv` and `dev.tsv` in `root`. The dev set is the test set."""

    MOST_TOKENS = 128

    def __init__(self, root: str | Path, tokenizer: str, batch_size: int = 16) -> None:
        super().__init__(batch_size)
        self.root, self.tokenizer = Path(root).expanduser(), _tokenizer(tokenizer)

    def read(self) -> tuple[list[tuple[str, int]], list[tuple[str, int]]]:
        train = sorted(self.root.glob("train*.tsv")) or [self.root / "train.tsv"]
        if len(train) > 1:
            raise ValueError(f"{self.root} holds {' and '.join(p.name for p in train)}; keep one of them.")
        return read_sentences(train[0]), read_sentences(self.root / "dev.tsv")

    def loader(self, dataset: Any, **options: Any) -> DataLoader:
        return super().loader(dataset, collate_fn=self._collate, **options)

    def _collate(self, rows: list[tuple[str, int]]) -> list[Tensor]:
        sentences, labels = zip(*rows, strict=True)
        encoded = self.tokenizer(
            list(sentences), padding=True, truncation=True, max_length=self.MOST_TOKENS, return_tensors="pt"
        )
        return [encoded["input_ids"], encoded["attention_mask"], torch.tensor(labels)]


class PlainText(Splits):
    """Two text files in `root`, cut into rows that each have `context` tokens to predict."""

    def __init__(
        self,
        root: str | Path,
        tokenizer: str,
        train_file: str,
        test_file: str,
        context: int = 128,
        batch_size: int = 2,
    ) -> None:
        super().__init__(batch_size)
        self.root, self.tokenizer = Path(root).expanduser(), _tokenizer(tokenizer)
        self.train_file, self.test_file, self.context = train_file, test_file, context

    def read(self) -> tuple[Tensor, Tensor]:
        return self._rows(self.root / self.train_file), self._rows(self.root / self.test_file)

    def _rows(self, path: Path) -> Tensor:
        tokens = self.tokenizer(read_prose(path), add_special_tokens=False, verbose=False)["input_ids"]
        if len(tokens) <= self.context:
            raise ValueError(
                f"{path} has {len(tokens)} tokens, too few for data.context={self.context}. "
                "Give more text or a shorter context."
            )
        return torch.tensor(tokens).unfold(0, self.context + 1, self.context)


def read_sentences(path: Path) -> list[tuple[str, int]]:
    """Read the columns `sentence` and `label` of a tab-separated file."""
    reader = csv.reader(io.StringIO(_read(path)), delimiter="\t", strict=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise ValueError(
            f'{path}, line {reader.line_num}: {error}. A sentence that starts with " must be quoted '
            "as a whole, with its own quotes doubled."
        ) from error
    header = [cell.lower() for cell in rows[0][1]] if rows else []
    if header.count("sentence") != 1 or header.count("label") != 1:
        raise ValueError(f"{path} starts with {header}; it needs the tab-separated header: sentence, label.")
    if len(rows) == 1:
        raise ValueError(f"{path} has a header and no sentences.")
    sentences = []
    for line, cells in rows[1:]:
        row = dict(zip(header, cells, strict=False))
        if not row.get("sentence") or row.get("label") not in ("0", "1") or any(cells[len(header) :]):
            raise ValueError(f"{path}, line {line} is {cells}; it needs a sentence and the label 0 or 1.")
        sentences.append((row["sentence"], int(row["label"])))
    return sentences


def read_prose(path: Path) -> str:
    """Read a text without its blank lines and the space around the others."""
    return "\n".join(line.strip() for line in _read(path).split("\n") if line.strip())


def _read(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(f"Put {path.name} into {path.parent}, or name its folder: data.root=FOLDER.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error


def _tokenizer(name: str) -> Any:
    return require("transformers", extra="hf").AutoTokenizer.from_pretrained(name)
