"""One tensor's quantizer: its scale, its zero point and the statistics behind them."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from qat_plugin.config.qparams import MSE, Dynamic, Fixed, Learned, Percentile, observer_of
from qat_plugin.config.specs import QuantSpec
from qat_plugin.model.layout import Qparams, activation_tiling
from qat_plugin.model.state import ModelState
from qat_plugin.numerics.arithmetic import clipped
from qat_plugin.numerics.fake_quant import cpu
from qat_plugin.numerics.fake_quant.cpu import Fused
from qat_plugin.numerics.fake_quant.plain import fake_quantize
from qat_plugin.numerics.formats import Format
from qat_plugin.numerics.sampling import thin
from qat_plugin.numerics.scales import qparams_from_range, round_scale
from qat_plugin.numerics.tiling import Tiling
from qat_plugin.training.quantizers.observers import estimate_range

Bounds = tuple[float, float] | None  # of a clamp that follows
_MEASURED_VALUES = 4096


def _filled(shape: tuple[int, ...], value: float) -> Tensor:
    """State is float32 whatever torch's defaults are, and starts on the CPU."""
    return torch.full(shape, value, dtype=torch.float32, device="cpu")


class Quantizer:
    """Fake-quantizes with the scale that it holds, or else with one taken from the tensor itself.

    It is no Module, so that its tensors stay out of the user's optimizer, DDP's reducer and EMA copies.
    """

    # While qparams are learned: for each place that uses them, the parameters that they train with.
    owners: Sequence[Sequence[Tensor]] = ()

    def __init__(self, name: str, spec: QuantSpec, codes: Format, tiling: Tiling, state: ModelState) -> None:
        self.name, self.spec, self.codes, self.tiling, self.state = name, spec, codes, tiling, state
        self.scale: Tensor | None = None
        self.zero_point: Tensor | None = None
        self.scale_moments: Tensor | None = None  # Adam's, where qparams are learned
        self.zero_point_moments: Tensor | None = None
        self.error = _filled((3,), math.nan)  # signal power, noise power and clipped share, when measured
        self.searches = isinstance(observer_of(spec.qparams), Percentile | MSE)
        self.learned = isinstance(spec.qparams, Learned)
        self.pinned = False  # a weight's codes were chosen for this scale, so no range replaces it

    def __call__(self, x: Tensor) -> Tensor:
        return self.quantize(x)[0]

    def quantize(self, x: Tensor) -> tuple[Tensor, Qparams]:
        """Return the result, and the qparams that it was made with."""
        spec = self.spec
        own_ranges = self.scale is None and not self.searches and spec.granularity != "tensor"
        plain_scales = spec.scale_format == "float32" and (self.codes.signed or not spec.symmetric)
        if own_ranges and plain_scales and (width := cpu.row_width(x, self.codes, self.tiling)):
            result, scale, zero_point = cpu.fake_quantize_min_max(
                x, self.codes, self.tiling, width, symmetric=spec.symmetric
            )
            self._show(x, result, scale, zero_point)
            return result, (scale, zero_point)
        qparams = self.qparams(x)
        return self.apply(x, *qparams).result, qparams

    def qparams(self, x: Tensor) -> Qparams:
        """The scale and zero point that `x` is quantized with, in training and in deployment."""
        if self.error.device != x.device:
            self.move(x.device)
        if self.scale is None:
            return self.from_range(*estimate_range(x, self.spec, self.codes, self.tiling))
        scale, zero_point = self.scale, self.zero_point
        if scale.requires_grad and not self.trains:
            scale, zero_point = scale.detach(), None if zero_point is None else zero_point.detach()
        if torch.jit.is_tracing():  # to it they are constants, which must not require grad
            scale, zero_point = scale.data, None if zero_point is None else zero_point.data
        if self.learned and self.spec.scale_format != "float32":
            scale = round_scale(scale, self.spec.scale_format)
        if self.learned and zero_point is not None:
            rounded = zero_point.detach().round()
            zero_point = rounded + (zero_point - zero_point.detach()) if zero_point.requires_grad else rounded
        return scale, zero_point

    def apply(
        self, x: Tensor, scale: Tensor, zero_point: Tensor | None, bounds: Bounds = None, **extras: bool
    ) -> Fused:
        """Fake-quantize with these qparams. The `extras` are those of the fused kernel, where it runs."""
        if self.clips and (width := cpu.row_width(x, self.codes, self.tiling)):
            done = cpu.fake_quantize(x, scale, zero_point, self.codes, width, **extras)
        else:
            done = Fused(fake_quantize(x, scale, zero_point, self.codes, self.tiling, clips=self.clips))
        self._show(x, done.result, scale, zero_point, bounds)
        return done

    @property
    def trains(self) -> bool:
        """Whether no layer that uses these qparams is frozen at this moment."""
        return all(any(weight.requires_grad for weight in owner) for owner in self.owners)

    @property
    def clips(self) -> bool:
        return self.scale is not None or self.searches

    def from_range(self, low: Tensor, high: Tensor) -> Qparams:
        spec = self.spec
        return qparams_from_range(
            low, high, self.codes, symmetric=spec.symmetric, scale_format=spec.scale_format
        )

    def hold(self, scale: Tensor, zero_point: Tensor | None) -> None:
        self.move(scale.device)
        with torch.inference_mode(False):
            self.scale = scale.detach().clone()
            self.zero_point = None if zero_point is None else zero_point.detach().clone()

    def hold_for_weight(self, low: Tensor, high: Tensor) -> None:
        """A channel of zeros may yet grow, so it takes the layer's widest range, or a small one."""
        empty = (low == 0) & (high == 0)
        reach = torch.maximum(-low.amin(), high.amax())
        reach = reach.where(reach > 0, 0.01)
        self.hold(*self.from_range(low.where(~empty, -reach), high.where(~empty, reach)))

    def hold_fixed(self, shape: tuple[int, ...]) -> None:
        assert isinstance(self.spec.qparams, Fixed)
        scale = round_scale(_filled(shape, self.spec.qparams.scale), self.spec.scale_format)
        zero_point = _filled(shape, self.spec.qparams.zero_point)
        self.hold(scale, zero_point if self.spec.has_zero_point else None)

    def move(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            for key, value in vars(self).items():
                if isinstance(value, Tensor) and value.device != device:
                    setattr(self, key, value.detach().to(device).requires_grad_(value.requires_grad))

    def _show(
        self, x: Tensor, result: Tensor, scale: Tensor, zero_point: Tensor | None, bounds: Bounds = None
    ) -> None:
        state = self.state
        # Compiled code measures on every step, since a switch that flips would compile it again.
        if state.mode.in_step and (torch.compiler.is_compiling() or state.mode.measure) and x.numel():
            kept = x.detach() if bounds is None else x.detach().clamp(*bounds)  # the rest is cut off anyway
            self._measure(kept, result.detach(), scale.detach(), zero_point)
        if state.mode.on_quantize is not None:
            state.mode.on_quantize(self, x, result, scale, zero_point)

    def _measure(self, x: Tensor, result: Tensor, scale: Tensor, zero_point: Tensor | None) -> None:
        sample, rounded = (thin(t.flatten(), _MEASURED_VALUES).float() for t in (x, result))
        share = sample.new_zeros(())
        if self.clips:
            shift = None if zero_point is None else zero_point.detach()
            outside = clipped(x if scale.ndim else sample, scale, shift, self.codes, self.tiling)
            share = thin(outside.flatten(), _MEASURED_VALUES).float().mean()
        if self.error.device != x.device:
            self.move(x.device)
        self.error.copy_(torch.stack([sample.square().mean(), (sample - rounded).square().mean(), share]))


class ActivationQuantizer(Quantizer):
    """Forward only notes each batch's range; `Ranges.commit` moves the scale, between steps."""

    def __init__(
        self, name: str, spec: QuantSpec, channel_axis: int, channels: int, state: ModelState
    ) -> None:
        super().__init__(name, spec, spec.codes, activation_tiling(spec, channel_axis), state)
        shape = (channels,) if spec.granularity == "channel" else ()
        self.dynamic = isinstance(spec.qparams, Dynamic)
        self.observes = not isinstance(spec.qparams, Dynamic | Fixed)
        # Ranges are (-low, high), so that one maximum merges calls, batches and ranks.
        self.seen = _filled((2, *shape), -math.inf)
        self.range = _filled((2, *shape), 0)
        self.count = _filled((), 0)  # steps merged into the range
        self.rejected = _filled((2,), 0)  # steps left out: not finite, or all zeros before any other
        if isinstance(spec.qparams, Fixed):
            self.hold_fixed(shape)

    @property
    def ready(self) -> bool:
        return self.dynamic or self.scale is not None

    @property
    def gathers(self) -> bool:
        """Whether ranges still set the scale. A learned one leaves them once it trains."""
        return self.observes and not (self.learned and self.state.mode.quantize and self.ready)

    def run(self, x: Tensor, observe: bool, bounds: Bounds, private: bool) -> Fused:
        """Observe `x` if asked, and fake-quantize it once that is switched on."""
        state, observe = self.state, observe and self.gathers
        if state.mode.quantize and self.scale is not None:
            with_codes = torch.is_grad_enabled()
            done = self.apply(
                x,
                *self.qparams(x),
                bounds,
                with_codes=with_codes,
                private=private,
                with_ends=observe and not self.searches,
            )
        elif state.mode.quantize and self.dynamic:
            done = Fused(self(x))
        else:
            done = Fused(x)
            if state.mode.quantize and not state.mode.in_step and not torch.compiler.is_compiling():
                self._warn_of_no_range()
        if done.ends is not None:
            self._note_ends(*done.ends, bounds)
        elif observe:
            self.observe(x, bounds)
        return done

    def observe(self, x: Tensor, bounds: Bounds = None) -> None:
        """Note the range of `x`, or of `x` clamped to `bounds`. Seeing a tensor again changes nothing."""
        if not self.gathers or x.numel() == 0:
            return
        if self.seen.device != x.device:
            self.move(x.device)
        if bounds is not None and self.searches:
            x = x.detach().clamp(*bounds)
        ends = torch.stack(estimate_range(x, self.spec, self.codes, self.tiling))
        # NaN becomes inf, which survives a maximum across ranks and marks the step as unusable.
        unusable = ~ends.isfinite()
        low, high = ends if bounds is None else ends.clamp(*bounds)
        reach = torch.stack([-low, high]).clamp(min=0).masked_fill(unusable, math.inf)
        self.seen.copy_(torch.maximum(self.seen, reach))

    def _note_ends(self, low: float, high: float, bounds: Bounds) -> None:
        """What `observe` does, for extremes that the fused kernel has found on the CPU."""
        floor, ceiling = bounds or (-math.inf, math.inf)
        reach = (-max(low, floor), min(high, ceiling)) if math.isfinite(high - low) else (math.inf, math.inf)
        seen = self.seen.numpy()
        seen[:] = max(seen[0], reach[0], 0), max(seen[1], reach[1], 0)

    def _warn_of_no_range(self) -> None:
        if self.state.first_time("no range"):
            warnings.warn(
                f"{self.name} has no range yet, so it stays float. Ranges come from training batches: "
                "call calibrate(model, batches), or fit with QATCallback.",
                stacklevel=2,
            )

    def hold_range(self, low: float, high: float) -> None:
        """Take a range that is known without looking, such as a sigmoid's."""
        self.observes = self.learned = False
        self.range = self.range.new_tensor([-low, high])
        self.hold(*self.from_range(-self.range[0], self.range[1]))
