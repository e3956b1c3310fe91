"""The wrappers around the model's and its decoder's forward. They feed the stock code chunk by chunk."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from infllm_plus.engine.finite import check_logits
from infllm_plus.engine.patch import Patch
from infllm_plus.engine.recovery import is_out_of_memory
from infllm_plus.errors import InputError, MemoryBudgetError
from infllm_plus.hf.cache import open_cache, state_of
from infllm_plus.hf.jobs import Request, make_jobs
from infllm_plus.hf.loss import RunningLoss
from infllm_plus.hf.run import run_jobs
from infllm_plus.hf.text_only import refuse_media
from infllm_plus.models.attention_hook import CACHE_ARGUMENT, NAME, register_attention
from infllm_plus.models.decoder import decoder_of
from infllm_plus.models.overrides import Replacement
from infllm_plus.models.placement import input_device

_IMPOSSIBLE_OUTPUTS = {
    "output_attentions": "it never forms attention matrices. Use cache.trace() to see where it looked",
    "output_router_logits": "they serve training, and it runs inference only. Leave the option out",
}

# What transformers takes through **kwargs, and the patch honours or refuses by name.
_GENERIC_KEYWORDS = {
    *_IMPOSSIBLE_OUTPUTS,
    "output_hidden_states",
    "return_dict",
    "use_cache",
    "position_ids",
    "num_items_in_batch",
    "shift_labels",
    "ignore_index",
    "token_type_ids",
    "cache_position",
}


class ModelForward(Replacement):
    """The whole model's forward. It sends the decoder a `Request`: which logits are wanted, and any labels."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._keywords = _GENERIC_KEYWORDS | set(self.__signature__.parameters)

    @torch.compiler.disable
    def __call__(self, *args: Any, read_only: bool = False, score_from: int | None = None, **kwargs: Any) -> Any:
        kwargs = self.by_name(args, kwargs)
        refuse_media(kwargs)
        inputs = _check_inputs(kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        rename_cache_argument(kwargs)
        unknown = tuple(name for name, value in kwargs.items() if value is not None and name not in self._keywords)
        keep, labels, loss = kwargs.get("logits_to_keep", 0), kwargs.get("labels"), None
        logits, keep = _count_logits(keep, inputs.shape[1]), keep if isinstance(keep, int) else 0
        if labels is not None and 0 < keep < inputs.shape[1] and kwargs.get("shift_labels") is None:
            loss = RunningLoss(kwargs.pop("labels"), inputs, self._head, kwargs.get("ignore_index"))
        request = Request(
            kwargs.get("attention_mask"), keep, read_only, score_from, unknown, logits, labels is not None, loss
        )
        request = replace(request, first_wanted=_first_wanted(request, kwargs.get("logits_to_keep"), inputs.shape[1]))
        state = state_of(kwargs.get(CACHE_ARGUMENT))
        with state.spoilt_if_advanced() if state else nullcontext():
            output = self._call_stock(kwargs, request)
            if inputs.shape[1] > 1 and hasattr(output, "logits"):
                check_logits(output.logits)
        if loss is None:
            return output
        mean = loss.mean(kwargs.get("num_items_in_batch"))
        if isinstance(output, tuple):
            return (mean.to(output[0].device), *output)
        return type(output)(loss=mean.to(output.logits.device), **output)

    def _head(self, decoded: ModelOutput) -> Tensor:
        """Families scale and cap logits in their own ways, so the stock model is run around a finished decoder."""
        ids = torch.zeros(1, 1, dtype=torch.long, device=input_device(decoder_of(self.module)))
        return self._call_stock({"input_ids": ids, "return_dict": True}, decoded).logits

    def _call_stock(self, kwargs: dict[str, Any], message: Request | ModelOutput) -> Any:
        try:
            # The mask is the one argument that every family hands on, and a dict keeps them from building their own.
            return self.stock(**{**kwargs, "attention_mask": {NAME: message}})
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise MemoryBudgetError(
                "Memory ran out in the model's head. Pass logits_to_keep=1, or leave more memory free."
            ) from error


class DecoderForward(Replacement):
    def __init__(self, module: nn.Module, patch: Patch) -> None:
        super().__init__(module)
        self._patch = patch

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        register_attention()  # torch.load may bring the model into a process that has patched nothing.

    @torch.compiler.disable
    def __call__(self, *args: Any, read_only: bool = False, score_from: int | None = None, **kwargs: Any) -> Any:
        kwargs, decoder = self.by_name(args, kwargs), self.module
        rename_cache_argument(kwargs)
        mask: Any = kwargs.get("attention_mask")
        request = mask[NAME] if isinstance(mask, dict) and NAME in mask else Request(mask, 0, read_only, score_from)
        if isinstance(request, ModelOutput):
            return request
        for option, reason in _IMPOSSIBLE_OUTPUTS.items():
            if self._option(kwargs, option):
                raise InputError(f"A patched model cannot honour {option}: {reason}.")
        inputs = _check_inputs(kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        given = kwargs.get(CACHE_ARGUMENT)
        cache, state = open_cache(given, self._patch, decoder)
        jobs = make_jobs(state, inputs, request, kwargs.get("position_ids"))
        if not any(len(job.inputs) for job in jobs):
            raise InputError("The prompt is empty: its attention mask hides every token. Pass at least one token.")

        every_layer = self._option(kwargs, "output_hidden_states")
        if every_layer:
            request = replace(request, last_columns=0, every_layer=True, first_wanted=0)
        gathered = run_jobs(self._patch, state, jobs, request, inputs.shape[1])
        last, *layers = gathered.states if gathered.is_whole else [self._no_states().expand(len(inputs), 0, -1)]
        if torch.is_grad_enabled():
            last = _NoGradient.apply(last.requires_grad_())
        returned = cache if given is not None or self._option(kwargs, "use_cache") else None
        output = (gathered.states_class or type(self._patch.no_output))(
            last_hidden_state=last, hidden_states=tuple(layers) or None, **{CACHE_ARGUMENT: returned}
        )
        return output if self._option(kwargs, "return_dict") else output.to_tuple()

    def _no_states(self) -> Tensor:
        """[1, 0, hidden], as the head takes them. The model may have been moved or cast since it was patched."""
        states, head = self._patch.no_output[0], getattr(self._patch.model.get_output_embeddings(), "weight", None)
        is_plain = isinstance(head, Tensor) and head.is_floating_point() and not head.is_meta
        return states.to(head.device, head.dtype) if head is not None and is_plain else states

    def _option(self, kwargs: dict[str, Any], name: str) -> Any:
        return getattr(self.module.config, name, False) if kwargs.get(name) is None else kwargs[name]


def run_head(model: nn.Module, decoded: ModelOutput) -> Tensor:
    """The logits of a patched `model` for its decoder's output, as in `ModelForward._head`."""
    ids = torch.zeros(1, 1, dtype=torch.long, device=input_device(decoder_of(model)))
    return type(model).forward(model, input_ids=ids, attention_mask={NAME: decoded}, return_dict=True).logits


def rename_cache_argument(kwargs: dict[str, Any]) -> None:
    """Accept both of the names that transformers has used."""
    for name in {"cache", "past_key_values"} - {CACHE_ARGUMENT}:
        if (cache := kwargs.pop(name, None)) is not None:
            if kwargs.get(CACHE_ARGUMENT) is not None:
                raise InputError("Both cache and past_key_values were given. Pass only one of them.")
            kwargs[CACHE_ARGUMENT] = cache


def _check_inputs(ids: Tensor | None, embeddings: Tensor | None) -> Tensor:
    name, inputs, axes = ("inputs_embeds", embeddings, 3) if ids is None else ("input_ids", ids, 2)
    if inputs is None or (ids is not None and embeddings is not None):
        raise InputError("Pass exactly one of input_ids and inputs_embeds.")
    if not isinstance(inputs, Tensor) or inputs.ndim != axes:
        raise InputError(f"{name} must be a {axes}D tensor, with rows first. Tokenize with return_tensors='pt'.")
    if not inputs.numel():
        raise InputError("The prompt is empty. Pass at least one token.")
    return inputs


def _count_logits(keep: Any, width: int) -> int:
    """`logits_to_keep` counts the last columns, or is an index or a mask of columns."""
    if isinstance(keep, Tensor):
        return int(keep.sum()) if keep.dtype == torch.bool else keep.numel()
    return min(keep, width) if isinstance(keep, int) and keep > 0 else width


def _first_wanted(request: Request, keep: Any, width: int) -> int | None:
    if isinstance(keep, Tensor) and not request.has_labels:
        return min(torch.arange(width, device="cpu")[keep.cpu()].tolist(), default=width - 1)
    if request.read_only and request.last_columns == 1 and not request.has_labels:
        return None  # transformers has no way to ask for no logits, so one is the least that a reader can ask for.
    first = max(0, width - (request.last_columns or width))
    return min(first, request.loss.first_column) if request.loss else first


class _NoGradient(torch.autograd.Function):
    """Makes `backward()` raise an error. It would otherwise quietly train the head alone."""

    @staticmethod
    def forward(ctx: Any, states: Tensor) -> Tensor:
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise InputError("A patched model runs inference only. Call unpatch_model(model) before you train it.")
