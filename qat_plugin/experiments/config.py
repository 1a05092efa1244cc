"""The keys of `qat-train`, where its YAML files are, and what they mean to `QATCallback`."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, make_dataclass
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from hydra.core.config_store import ConfigStore
from hydra.utils import get_class, instantiate
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from qat_plugin import Distill, QATCallback, QuantSpec, Rule, Schedule, Scheme
from qat_plugin.config.stored import as_trained

_HERE = Path(__file__).resolve().parent
# A wheel carries both folders here; a checkout has them at its root.
_HOME = _HERE if (_HERE / "configs").is_dir() else _HERE.parents[1]
CONFIGS, RECIPES = _HOME / "configs", _HOME / "recipes"

# Keywords of QATCallback and of Rule that are passed on, and saved, only when they are not null.
OPTIONS = (
    "dirpath",
    "convert_from",
    "full_range_weights",
    "kv_cache",
    "distill",
    "equalize",
    "reconstruct",
    "verify",
)
RULE_OPTIONS = {it.name: it.type for it in fields(Rule) if it.name not in ("pattern", "scheme", "layer_type")}

RuleConfig = make_dataclass(
    "RuleConfig",
    [
        ("pattern", str, field(default=MISSING)),
        ("scheme", Any, field(default=MISSING)),
        ("layer_type", str | None, field(default=None)),  # such as torch.nn.Linear
        *((key, bool | None if it is bool else Any, field(default=None)) for key, it in RULE_OPTIONS.items()),
    ],
)
RuleConfig.__module__ = __name__  # launchers pickle the config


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
    rules: list[RuleConfig] = field(default_factory=list)  # type: ignore[valid-type]
    engine: str = "auto"
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    kv_cache: str | None = None
    compensate: bool | None = None
    dirpath: str | None = None
    convert_from: str | None = None
    full_range_weights: bool | None = None
    distill: Any = None  # a kind, or the arguments of Distill
    equalize: bool | None = None
    reconstruct: bool | None = None
    verify: bool | None = None
    model: Any = MISSING
    data: Any = MISSING
    float_checkpoint: str | None = None
    pretrain: Any = None  # a PretrainConfig; typed so, OmegaConf could not override its None
    trainer: Any = MISSING
    logger: Any = None
    checkpoint_minutes: float | None = 10
    export: Any = False  # true for the engine's own file, or onnx
    repeat: str | None = None
    resume: str | None = None


def register(*recipe_folders: Path) -> None:
    """Tell Hydra the schema and the recipes. One in a later folder replaces its namesake."""
    ConfigStore.instance().store("schema", Config)
    for folder in (RECIPES, *recipe_folders):
        paths = sorted(folder.glob("[!.]*"))  # editors and macOS leave hidden files beside the real ones
        for path in paths:
            if path.suffix == ".yaml":
                register_recipe(path.stem, read_yaml(path))
            elif path.suffix.lower() in (".yml", ".yaml"):
                try:
                    if path.with_suffix(".yaml") in paths:
                        raise ValueError(f"{path.stem}.yaml is used in place of {path}; rename one of them.")
                    register_recipe(path.stem, read_yaml(path))
                except ValueError as error:  # such a file need not be meant as a recipe
                    warnings.warn(str(error), stacklevel=2)


def register_recipe(name: str, overlay: DictConfig) -> None:
    ConfigStore.instance().store(name, overlay, group="recipe", package="_global_")


def read_yaml(path: Path) -> DictConfig:
    try:
        with path.open("rb") as file:  # as bytes, so that the parser handles a byte-order mark
            overlay = OmegaConf.load(file)
    except yaml.reader.ReaderError as error:
        raise ValueError(f"Cannot read {path}: {error}\nSave it as UTF-8.") from error
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        fix = "\nUse spaces in place of tabs." if "'\\t'" in str(error) else ""
        raise ValueError(f"Cannot read {path}: {error}{fix}") from error
    if not isinstance(overlay, DictConfig):
        raise ValueError(f"{path} holds a list; it needs keys and values, such as 'scheme: w4a4'.")
    return overlay


def resolve(config: DictConfig) -> DictConfig:
    """Return a plain copy with every interpolation filled in, or name the keys that need a value."""
    plain = with_defaults(OmegaConf.to_container(config))
    # OmegaConf.missing_keys raises on a value that interpolates a missing one.
    if missing := [key for key, value in leaves(plain) if value == MISSING]:
        raise ValueError(f"This recipe needs a value for: {' '.join(f'{key}=...' for key in missing)}")
    return OmegaConf.create(with_defaults(OmegaConf.to_container(config, resolve=True)))


def with_defaults(plain: Any) -> dict[str, Any]:
    """Fill in the top-level keys that were deleted with a tilde, or left out of a file."""
    return OmegaConf.to_container(OmegaConf.structured(Config)) | plain


def pretraining(config: DictConfig) -> DictConfig | None:
    """The config of the float stage, if there is one."""
    if config.float_checkpoint is not None or config.pretrain is None:
        return None
    changes = OmegaConf.to_container(OmegaConf.merge(PretrainConfig, config.pretrain))
    return OmegaConf.merge(config, changes)  # type: ignore[return-value]


def quantization(config: DictConfig) -> dict[str, Any]:
    """The arguments that `prepare` and `QATCallback` share."""
    stored = bool(config.resume or config.repeat)
    rules = [
        Rule(
            rule.pattern,
            _scheme(rule.scheme, stored),
            layer_type=rule.layer_type and get_class(rule.layer_type),
            **given(rule, RULE_OPTIONS),
        )
        for rule in config.rules
    ]
    shared = {"scheme": _scheme(config.scheme, stored), "rules": rules, "engine": config.engine}
    return shared | given(config, ["full_range_weights", "kv_cache"])


def callback(config: DictConfig, dirpath: Path | str) -> QATCallback:
    """`dirpath` holds unless the config has its own."""
    options: dict[str, Any] = {"dirpath": dirpath} | quantization(config) | given(config, OPTIONS)
    if isinstance(config.distill, DictConfig):
        options["distill"] = Distill(**instantiate(config.distill, _convert_="all"))
    return QATCallback(**options, schedule=Schedule(**config.schedule), compensate=config.compensate)


def given(node: DictConfig, keys: Iterable[str]) -> dict[str, Any]:
    plain: Any = OmegaConf.to_container(node, resolve=True)
    return {key: plain[key] for key in keys if plain[key] is not None}


def leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value in nested dicts and lists, after its dotted key."""
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from leaves(child, f"{key}.{name}")
    else:
        yield key[1:], node


def _scheme(node: Any, stored: bool) -> Any:
    if not isinstance(node, DictConfig):
        return node
    if set(node) != {"weight", "activation"}:
        raise ValueError(f"A scheme has the keys {list(node)}; it needs weight and activation (or null).")
    specs = instantiate(node, _convert_="all")
    for role, spec in specs.items():
        if isinstance(spec, dict):
            specs[role] = QuantSpec(**(as_trained(spec) if stored else spec))
    return Scheme(**specs)
