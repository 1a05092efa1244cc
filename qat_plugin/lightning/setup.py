"""What the callback was asked for, and holding a module to it."""

from dataclasses import dataclass

from torch import nn

from qat_plugin.config.engines import Limits
from qat_plugin.config.rules import Rule, lineage
from qat_plugin.config.schedule import Phase
from qat_plugin.config.specs import Scheme
from qat_plugin.training import changes, compatibility, snapshot, tree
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
            changes.check_layers(module)
            self.check(module, snapshot.take(module))
        else:
            prepare_for(module, self.scheme, self.rules, self.limits)
        context: Context = tree.context_of(module)
        context.limits, context.in_trainer = self.limits, True
        context.quantize = context.phase >= Phase.FAKE_QUANT

    def check(self, module: nn.Module, state: snapshot.Snapshot) -> None:
        asked = choose(module, self.scheme, self.rules, self.limits)
        copies = {*tree.copies(module), *state.get("copies", ())}  # these have their sources' schemes
        asked = {name: choice for name, choice in asked.items() if copies.isdisjoint(lineage(name))}
        if added := [name for name in changes.added_layers(module) if name in asked and asked[name].scheme]:
            raise ValueError(changes.describe_added(added))
        compatibility.check_same_schemes(state, asked, self.limits.seven_bit_weights)
