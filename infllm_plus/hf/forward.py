"""The wrappers around the model's and its decoder's forward. They feed the stock code chunk by chunk."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from infllm_plus.errors import InputError, UnsupportedModelError
from infllm_plus.hf.batch import Job, Request, commit, make_call, make_jobs
from infllm_plus.hf.cache import open_cache
from infllm_plus.hf.installed import Patch
from infllm_plus.hf.overrides import Replacement
from infllm_plus.hf.passes import Pass, passes
from infllm_plus.hf.placement import input_device, placement_of
from infllm_plus.hf.seam import CACHE_ARGUMENT, NAME, register_attention, stock_arguments
from infllm_plus.hf.state import BatchState
from infllm_plus.methods.schedule import chunks

_IMPOSSIBLE_OUTPUTS = {
    "output_attentions": "it never forms attention matrices. Use cache.trace() to see where it looked",
    "output_router_logits": "they serve training, and it runs inference only. Leave the option out",
}

# What transformers takes through **kwargs, and the patch honours or refuses by name.
_GENERIC_KEYWORDS = {
    *_IMPOSSIBLE_OUTPUTS,
    "output_hidden_states",
    "return_dict",
    "position_ids",
    "num_items_in_batch",
    "shift_labels",
    "ignore_index",
    "token_type_ids",
    "cache_position",
}


class ModelForward(Replacement):
    """Tells the decoder what only the whole model's caller knows."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._keywords = _GENERIC_KEYWORDS | set(self.__signature__.parameters)

    @torch.compiler.disable
    def __call__(self, *args: Any, read_only: bool = False, score_from: int | None = None, **kwargs: Any) -> Any:
        kwargs = self.by_name(args, kwargs)
        if kwargs.get("pixel_values") is not None or any((kwargs.get("mm_encoder_outputs") or {}).values()):
            raise InputError("A patched model reads text only. Leave the images out, or call unpatch_model(model).")
        if kwargs.get("input_ids") is not None:
            _check_inputs(kwargs["input_ids"], None)
        rename_cache_argument(kwargs)
        keep = kwargs.get("logits_to_keep", 0)
        unknown = tuple(name for name, value in kwargs.items() if value is not None and name not in self._keywords)
        last_columns = keep if isinstance(keep, int) else 0
        request = Request(kwargs.get("attention_mask"), last_columns, read_only, score_from, unknown)
        # The mask is the one argument that every family hands on, and a dict keeps them from building their own.
        return self.stock(**{**kwargs, "attention_mask": {NAME: request}})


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
        for option, reason in _IMPOSSIBLE_OUTPUTS.items():
            if self._option(kwargs, option):
                raise InputError(f"A patched model cannot honour {option}: {reason}.")
        name, inputs = _check_inputs(kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        given = kwargs.get(CACHE_ARGUMENT)
        cache, state = open_cache(given, self._patch, decoder)
        jobs = make_jobs(state, inputs, request, kwargs.get("position_ids"))
        if not any(len(job.inputs) for job in jobs):
            raise InputError("The prompt is empty: its attention mask hides every token. Pass at least one token.")

        every_layer = self._option(kwargs, "output_hidden_states")
        gathered = _Gathered(len(inputs), inputs.shape[1], 0 if every_layer else request.last_columns)
        with torch.no_grad(), state.changing():
            output_class = self._run(state, jobs, request, name, gathered, every_layer)
            commit(state, jobs, inputs.shape[1])
            state.placement = placement_of(decoder)

        last, *layers = gathered.states
        if torch.is_grad_enabled():
            last = _NoGradient.apply(last.requires_grad_())
        returned = cache if given is not None or self._option(kwargs, "use_cache") else None
        output = output_class(last_hidden_state=last, hidden_states=tuple(layers) or None, **{CACHE_ARGUMENT: returned})
        return output if self._option(kwargs, "return_dict") else output.to_tuple()

    def _run(
        self, state: BatchState, jobs: list[Job], request: Request, name: str, into: "_Gathered", every_layer: Any
    ) -> type:
        decoder, device = self.module, input_device(self.module)
        starts = {id(job): job.row.length for job in jobs}
        schedules = [(job, chunks(job.row, make_call(state, job, request))) for job in jobs]
        for current in passes(self._patch, schedules):
            spans = [
                slice(steps[0].start - starts[id(job)], steps[-1].stop - starts[id(job)])
                for job, steps in current.parts
            ]
            tokens = torch.cat([job.inputs[span] for (job, _), span in zip(current.parts, spans, strict=True)])
            output = self.stock(
                **{name: tokens[None].to(device)},
                **stock_arguments(decoder, current, current.positions(device)),
                output_hidden_states=every_layer,
            )
            if current.layers_seen != len(self._patch.setup.layers):
                raise UnsupportedModelError(
                    f"The patch took effect in {current.layers_seen} of {len(self._patch.setup.layers)} layers. "
                    "If the model was changed after it was patched, call patch_model again."
                )
            into.add(current, spans, [output.last_hidden_state, *(output.hidden_states or ())])
        return type(output)

    def _option(self, kwargs: dict[str, Any], name: str) -> Any:
        return getattr(self.module.config, name, False) if kwargs.get(name) is None else kwargs[name]


def rename_cache_argument(kwargs: dict[str, Any]) -> None:
    """Accept both of the names that transformers has used."""
    for name in {"cache", "past_key_values"} - {CACHE_ARGUMENT}:
        if (cache := kwargs.pop(name, None)) is not None:
            if kwargs.get(CACHE_ARGUMENT) is not None:
                raise InputError("Both cache and past_key_values were given. Pass only one of them.")
            kwargs[CACHE_ARGUMENT] = cache


def _check_inputs(ids: Tensor | None, embeddings: Tensor | None) -> tuple[str, Tensor]:
    name, inputs, axes = ("inputs_embeds", embeddings, 3) if ids is None else ("input_ids", ids, 2)
    if inputs is None or (ids is not None and embeddings is not None):
        raise InputError("Pass exactly one of input_ids and inputs_embeds.")
    if not isinstance(inputs, Tensor) or inputs.ndim != axes:
        raise InputError(f"{name} must be a {axes}D tensor, with rows first. Tokenize with return_tensors='pt'.")
    if not inputs.numel():
        raise InputError("The prompt is empty. Pass at least one token.")
    return name, inputs


class _Gathered:
    """Hidden states for the last columns of the call. Those of padding are zero."""

    def __init__(self, batch: int, width: int, last_columns: int) -> None:
        self._shape = (batch, min(width, last_columns or width))
        self._first_column = width - self._shape[1]
        self.states: list[Any] = []

    def add(self, current: Pass, spans: list[slice], outputs: Sequence[Tensor | None]) -> None:
        if not self.states:
            self.states = [None if out is None else out.new_zeros(*self._shape, out.shape[-1]) for out in outputs]
        end = 0
        for (job, steps), span in zip(current.parts, spans, strict=True):
            end += span.stop - span.start
            first = max(span.start, job.tokens_before(self._first_column))
            if steps[0].is_trial or first >= span.stop:
                continue
            columns: Tensor | slice = slice(first - self._first_column, span.stop - self._first_column)
            if job.columns is not None:
                columns = job.columns[first : span.stop] - self._first_column
            for state, output in zip(self.states, outputs, strict=True):
                for number in job.numbers if output is not None else ():
                    state[number, columns] = output[0, end - (span.stop - first) : end]  # type: ignore[index]


class _NoGradient(torch.autograd.Function):
    """Without this, `backward()` would quietly train the head alone."""

    @staticmethod
    def forward(ctx: Any, states: Tensor) -> Tensor:
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise InputError("A patched model runs inference only. Call unpatch_model(model) before you train it.")
