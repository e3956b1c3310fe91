"""RMS norms in three calls of torch instead of eight. Beside 8-bit products, those calls are much of a token's time."""

from inspect import signature

import torch
from torch import Tensor, nn

from infllm_plus.models.overrides import Replacement


class QuickNorm(Replacement):
    """x / sqrt(mean(x^2) + eps) * weight, or times (1 + weight) with `adds_one`, as Gemma has it."""

    def __init__(self, module: nn.Module, eps: float, adds_one: bool) -> None:
        super().__init__(module)
        self._eps, self._adds_one, self._width = eps, adds_one, len(self.module.weight)
        self._zero = self.module.weight.new_zeros(())

    def __call__(self, states: Tensor) -> Tensor:
        if states.dtype is not torch.float32 or not states.is_cpu or torch.is_grad_enabled():
            return self.stock(states)
        weight = self.module._parameters["weight"]
        if states.numel() == self._width and not self._adds_one:
            scale = (torch.linalg.vector_norm(states).item() ** 2 / self._width + self._eps) ** -0.5
            return torch.addcmul(self._zero, states, weight, value=scale)
        squares = torch.linalg.vector_norm(states, dim=-1, keepdim=True).square_()
        scaled = states * squares.div_(self._width).add_(self._eps).rsqrt_()
        return scaled.addcmul_(scaled, weight) if self._adds_one else scaled.mul_(weight)


@torch.no_grad()
def use_quick_norms(model: nn.Module) -> None:
    """Families differ in their norms, so each one is replaced only if both give the same on a sample."""
    generator = torch.Generator().manual_seed(0)
    for module in filter(_is_rms_norm, model.modules()):
        eps, weight = getattr(module, "variance_epsilon", getattr(module, "eps", None)), module.get_parameter("weight")
        if not isinstance(eps, float) or not eps > 0 or weight.ndim != 1 or weight.dtype != torch.float32:
            continue
        # So small that eps shows, and with two heads, in case the norm takes them together.
        sample = torch.randn(1, 2, len(weight), generator=generator, dtype=weight.dtype, device="cpu") * eps**0.5
        expected = module(sample)
        for quick in (QuickNorm(module, eps, adds_one) for adds_one in (False, True)):
            if torch.allclose(quick(sample), expected, rtol=1e-4, atol=1e-6):
                module.forward = quick


def _is_rms_norm(module: nn.Module) -> bool:
    has_weight = module._parameters.get("weight") is not None
    return type(module).__name__.endswith("RMSNorm") and has_weight and len(signature(module.forward).parameters) == 1
