"""The keys of `qat-train`, where its YAML files are, and what they mean to `QATCallback`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from hydra.core.config_store import ConfigStore
from hydra.utils import get_class, instantiate
from omegaconf import MISSING, DictConfig, OmegaConf

from qat_plugin import QATCallback, QuantSpec, Rule, Schedule, Scheme

_HERE = Path(__file__).resolve().parent
# A wheel carries both folders here; a checkout has them at its root.
_HOME = _HERE if (_HERE / "configs").is_dir() else _HERE.parents[1]
CONFIGS, RECIPES = _HOME / "configs", _HOME / "recipes"


@dataclass
class RuleConfig:
    pattern: str = MISSING
    scheme: Any = MISSING
    layer_type: str | None = None  # such as torch.nn.Linear
    float_output: bool = False


@dataclass
class ScheduleConfig:
    start: Any = Schedule.start
    freeze_bn: Any = Schedule.freeze_bn
    freeze_qparams: Any = Schedule.freeze_qparams


@dataclass
class PretrainConfig:
    """How float training differs from the quantized fine-tuning."""

    model: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)


@dataclass
class Config:
    seed: int = 0
    scheme: Any = "w8a8"
    rules: list[RuleConfig] = field(default_factory=list)
    engine: str = "auto"
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    compensate: bool = False
    model: Any = MISSING
    data: Any = MISSING
    float_checkpoint: str | None = None
    pretrain: Any = None  # a PretrainConfig; typed so, OmegaConf could not override its None
    trainer: Any = MISSING
    logger: Any = None
    onnx: bool = False
    repeat: str | None = None
    resume: str | None = None


def register(*recipe_folders: Path) -> None:
    """Tell Hydra the schema and the recipes. One in a later folder replaces its namesake."""
    ConfigStore.instance().store("schema", Config)
    for folder in (RECIPES, *recipe_folders):
        for path in sorted(folder.glob("*.yaml")):
            register_recipe(path.stem, read_yaml(path))


def register_recipe(name: str, overlay: DictConfig) -> None:
    ConfigStore.instance().store(name, overlay, group="recipe", package="_global_")


def read_yaml(path: Path) -> DictConfig:
    try:
        with path.open("rb") as file:  # as bytes, so that the parser handles a byte-order mark
            overlay = OmegaConf.load(file)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
    if not isinstance(overlay, DictConfig):
        raise ValueError(f"{path} holds a list; it needs keys and values, such as 'scheme: w4a4'.")
    return overlay


def resolve(config: DictConfig) -> DictConfig:
    """Return a plain copy with every interpolation filled in, or name the keys that need a value."""
    if missing := list(_unset(OmegaConf.to_container(config))):
        raise ValueError(f"This recipe needs a value for: {' '.join(f'{key}=...' for key in missing)}")
    return OmegaConf.create(OmegaConf.to_container(config, resolve=True))  # type: ignore[return-value]


def pretraining(config: DictConfig) -> DictConfig | None:
    """The config of the float stage, if there is one."""
    if config.float_checkpoint is not None or config.pretrain is None:
        return None
    changes = OmegaConf.to_container(OmegaConf.merge(PretrainConfig, config.pretrain))
    return OmegaConf.merge(config, changes)  # type: ignore[return-value]


def quantization(config: DictConfig) -> dict[str, Any]:
    """The arguments that `prepare` and `QATCallback` share."""
    rules = [
        Rule(
            rule.pattern,
            _scheme(rule.scheme),
            layer_type=rule.layer_type and get_class(rule.layer_type),
            float_output=rule.float_output,
        )
        for rule in config.rules
    ]
    return {"scheme": _scheme(config.scheme), "rules": rules, "engine": config.engine}


def callback(config: DictConfig, dirpath: Path | str) -> QATCallback:
    schedule = Schedule(**config.schedule)
    return QATCallback(
        **quantization(config), schedule=schedule, compensate=config.compensate, dirpath=dirpath
    )


def _unset(node: Any, key: str = "") -> Iterator[str]:
    # OmegaConf.missing_keys raises on a value that interpolates a missing one.
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _unset(child, f"{key}.{name}")
    elif node == MISSING:
        yield key[1:]


def _scheme(node: Any) -> Any:
    if not isinstance(node, DictConfig):
        return node
    if set(node) != {"weight", "activation"}:
        raise ValueError(f"A scheme has the keys {list(node)}; it needs weight and activation (or null).")
    specs = instantiate(node, _convert_="all")
    return Scheme(**{role: QuantSpec(**it) if isinstance(it, dict) else it for role, it in specs.items()})
