"""What the callback was asked for, and holding a module to it."""

from dataclasses import dataclass

from torch import nn

from qat_plugin.config.engines import Limits
from qat_plugin.config.rules import Rule
from qat_plugin.config.schedule import Phase
from qat_plugin.config.specs import Scheme
from qat_plugin.training import compatibility, snapshot, tree
from qat_plugin.training.context import Context
from qat_plugin.training.prepare import choose, prepare_for


@dataclass(frozen=True)
class Setup:
    scheme: Scheme
    rules: tuple[Rule, ...]
    limits: Limits

    def prepare(self, module: nn.Module) -> None:
        """Prepare a float module, or check that a prepared one is prepared this way."""
        if tree.is_prepared(module):
            self.check(module, snapshot.take(module))
        else:
            prepare_for(module, self.scheme, self.rules, self.limits)
        context: Context = tree.context_of(module)
        context.limits, context.in_trainer = self.limits, True
        context.quantize = context.phase >= Phase.FAKE_QUANT

    def check(self, module: nn.Module, state: snapshot.Snapshot) -> None:
        asked = choose(module, self.scheme, self.rules, self.limits)
        compatibility.check_same_schemes(state, asked, self.limits.seven_bit_weights)
