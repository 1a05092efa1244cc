"""What the callback was asked for, and holding a module to it."""

from dataclasses import dataclass

from torch import nn

from qat_plugin.config.rules import Rule, lineage
from qat_plugin.config.schedule import Phase
from qat_plugin.config.specs import Scheme
from qat_plugin.config.targets import Target
from qat_plugin.model import tree
from qat_plugin.model.state import ModelState
from qat_plugin.training import snapshot, snapshot_checks
from qat_plugin.training.after_prepare import changes
from qat_plugin.training.prepare import choose, prepare_for


@dataclass(frozen=True)
class Setup:
    scheme: Scheme
    rules: tuple[Rule, ...]
    target: Target

    def prepare(self, module: nn.Module) -> None:
        """Prepare a float module, or check that a prepared one is prepared this way."""
        if tree.is_prepared(module):
            changes.check_layers(module)
            self.check(module, snapshot.take(module))
        else:
            prepare_for(module, self.scheme, self.rules, self.target)
        state: ModelState = tree.state_of(module)
        state.target, state.in_trainer = self.target, True
        state.quantize = state.phase >= Phase.FAKE_QUANT

    def check(self, module: nn.Module, saved: snapshot.Snapshot) -> None:
        asked = choose(module, self.scheme, self.rules, self.target)
        copies = {*tree.copies(module), *saved.get("copies", ())}  # these have their sources' schemes
        asked = {name: choice for name, choice in asked.items() if copies.isdisjoint(lineage(name))}
        if added := [name for name in changes.added_layers(module) if name in asked and asked[name].scheme]:
            raise ValueError(changes.describe_added(added))
        snapshot_checks.check_same_schemes(saved, asked, self.target.seven_bit_weights)
