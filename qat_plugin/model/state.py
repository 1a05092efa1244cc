"""The state that all quantizers of one model share."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from qat_plugin.config.schedule import Phase, Time
from qat_plugin.config.targets import Target

# What holds for one batch only, and so must not live on in a copy made during it.
_BETWEEN_BATCHES = {
    **dict.fromkeys(("observe", "in_step", "measure"), False),
    **dict.fromkeys(("probe", "watch", "recorder")),
}


@dataclass(eq=False)
class ModelState:
    target: Target
    # Switches, which forward reads.
    quantize: bool = True
    observe: bool = False
    in_step: bool = False
    in_trainer: bool = False  # checkpoints then bring the quantizer state, apart from the state_dict
    measure: bool = False
    probe: Callable[..., None] | None = None  # called with (quantizer, x, result, scale, zero_point)
    watch: Callable[..., None] | None = None  # called with (weight op, x, output) after each product
    recorder: Any = None
    # Progress.
    phase: Phase = Phase.FLOAT
    origin: Time | None = None  # the point of the Trainer's run that the schedule counts from
    generation: int = 0  # goes up whenever quantizers are replaced
    planned: bool = False
    observed_steps: int = 0
    float_products: dict[str, int] = field(default_factory=dict)  # multiply-adds outside any QAT layer
    notes: list[str] = field(default_factory=list)  # for the plan: what was equalized or compensated
    range_notes: tuple[str, ...] = ()  # for the plan: which ranges were left out, or erase something
    warned: set[str] = field(default_factory=set)
    converted_unseen: bool = False  # `convert` came before a first call
    # Copies.
    copy_depth: int = 0  # 0 in the model that was prepared, 1 in a copy of it, and so on
    times_copied: int = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModelState":
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self) | _BETWEEN_BATCHES, memo), copy_depth=self.copy_depth + 1)
        self.times_copied += 1
        return twin

    def first_time(self, topic: str) -> bool:
        """True once for each topic, so that a warning is not repeated on every step."""
        new = topic not in self.warned
        self.warned.add(topic)
        return new
