"""Stock `generate()`, given a `MemoryCache` that knows where the prompt ends."""

from typing import Any

from torch import nn
from transformers import GenerationMixin, MaxLengthCriteria, PreTrainedModel

from infllm_plus.engine.patch import Patch
from infllm_plus.errors import InputError
from infllm_plus.hf.cache import MemoryCache, open_cache
from infllm_plus.hf.forward import rename_cache_argument
from infllm_plus.hf.state import Generation
from infllm_plus.hf.text_only import refuse_media
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.models.decoder import decoder_of
from infllm_plus.models.overrides import Overrides, Replacement

# These only name the ordinary growing cache.
_ORDINARY_CACHES = (None, "dynamic", "dynamic_full", "hybrid")
_CANNOT_HONOUR = {
    "token_healing": "it changes the prompt after its end has been noted",
    "assistant_early_exit": "it drafts with part of the layers, and a step goes through all of them",
}


def patch_generation(model: PreTrainedModel, patch: Patch, overrides: Overrides) -> None:
    overrides.install(_Generate(model, patch))
    overrides.install(_PrepareCache(model))
    overrides.install(_StoppingCriteria(model))
    overrides.install(_GenerateBatch(model))
    overrides.install(_PrepareInputs(model, patch))


class _Generate(Replacement):
    method = "generate"

    def __init__(self, module: nn.Module, patch: Patch) -> None:
        super().__init__(module)
        self._patch = patch

    def __call__(self, *args: Any, question_tokens: int | None = None, **kwargs: Any) -> Any:
        kwargs = self.by_name(args, kwargs)
        rename_cache_argument(kwargs)
        refuse_media(kwargs)
        self._check_options(kwargs)
        cache, state = open_cache(kwargs.get(CACHE_ARGUMENT), self._patch, decoder_of(self.module))
        prompt_end, is_whole = _prompt_end(kwargs, cache)
        self._check_question(question_tokens, prompt_end - cache.get_seq_length())
        if getattr(kwargs.get("generation_config"), "is_assistant", False):
            # What an assistant has yet to see was generated. transformers 5.17 crops its last prompt token too.
            prompt_end = cache.get_seq_length() or prompt_end - 1

        state.generation = Generation(prompt_end, question_tokens, is_whole)
        try:
            output = self.stock(**{**kwargs, CACHE_ARGUMENT: cache})
        except RuntimeError as error:
            if "`nan`" in str(error):  # torch refuses to sample, and cannot say where they came from.
                state.check_decoded(self.module.get_output_embeddings())
            raise
        finally:
            state.generation = state.undo_from = None
        state.check_decoded()
        return output

    def _check_options(self, kwargs: dict[str, Any]) -> None:
        own = self.module.generation_config

        def option(name: str) -> Any:
            configs = (kwargs.get("generation_config"), own)
            return kwargs.get(name, next(filter(None, (getattr(config, name, None) for config in configs)), None))

        # The checkpoint's choice of cache was made for its stock attention, so only a caller's is refused.
        kind = option("cache_implementation")
        if kind not in _ORDINARY_CACHES and ("cache_implementation" in kwargs or kind != own.cache_implementation):
            raise InputError(
                f"A patched model keeps its own cache, and cannot use cache_implementation={kind!r}. Set it to None."
            )
        for name, reason in _CANNOT_HONOUR.items():
            if option(name):
                where = "Remove it from the model's generation_config.json" if getattr(own, name) else "Leave it out"
                raise InputError(f"A patched model cannot honour {name}: {reason}. {where}.")

    def _check_question(self, question_tokens: int | None, new_tokens: int) -> None:
        most = min(self._patch.sizes.n_local, new_tokens)
        if question_tokens is not None and not (isinstance(question_tokens, int) and 0 < question_tokens <= most):
            raise InputError(
                f"question_tokens is {question_tokens!r}, but a question must have 1 to {most} tokens: it must fit "
                "n_local, and must not be in the cache yet. Shorten it, or raise n_local."
            )


def _prompt_end(kwargs: dict[str, Any], cache: MemoryCache) -> tuple[int, bool]:
    """Where the prompt ends, and whether the input holds all of it."""
    given = [kwargs[name] for name in ("inputs_embeds", "inputs", "input_ids") if kwargs.get(name) is not None]
    if not given:
        return cache.get_seq_length() + 1, False  # generate() starts from the BOS token.
    mask = kwargs.get("attention_mask")
    if any(getattr(tensor, "ndim", 0) < 2 for tensor in given):
        raise InputError("The prompt must be a tensor of [rows, tokens]. Tokenize with return_tensors='pt'.")
    if not given[0].numel():
        raise InputError("The prompt is empty. Pass at least one token.")
    if mask is not None and mask.ndim != 2:
        raise InputError(f"generate() cannot use a {mask.ndim}D attention mask. Pass the tokenizer's 2D one.")
    end = (given[0] if mask is None else mask).shape[1]
    if end <= cache.get_seq_length():
        raise InputError(
            f"The cache already holds {cache.get_seq_length()} tokens, and the prompt has {end}. "
            "Pass the whole sequence, with at least one new token after those in the cache."
        )
    return end, end == given[0].shape[1]


class _PrepareCache(Replacement):
    """Turns transformers' own caches off. Here the generation options are first merged, in a copy that is ours."""

    method = "_prepare_cache_for_generation"

    def __call__(self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        generation_config.cache_implementation = None
        # Neither changes the output. The prompt is read in chunks anyway, and the cache is what bounds the memory.
        generation_config.prefill_chunk_size = None
        generation_config.use_cache = True
        if generation_config.is_assistant:
            model_kwargs[CACHE_ARGUMENT].activate_past_recording()
        return self.stock(generation_config, model_kwargs, *args, **kwargs)


class _StoppingCriteria(Replacement):
    """Drops the warning that the trained length has been passed."""

    method = "_get_stopping_criteria"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        criteria = self.stock(*args, **kwargs)
        for criterion in criteria:
            if isinstance(criterion, MaxLengthCriteria):
                criterion.max_position_embeddings = None
        return criteria


class _GenerateBatch(Replacement):
    method = "generate_batch"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError("Continuous batching keeps a cache of its own. Call generate() with a padded batch instead.")


class _PrepareInputs(Replacement):
    method = "prepare_inputs_for_generation"

    def __init__(self, module: nn.Module, patch: Patch) -> None:
        super().__init__(module)
        self._patch = patch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs = self.by_name(args, kwargs)
        cache = kwargs.get(CACHE_ARGUMENT)
        if isinstance(cache, MemoryCache) and cache.get_seq_length() and kwargs.get("next_sequence_length") is None:
            # The first pass of assisted decoding would feed the cached tokens a second time.
            generation = open_cache(cache, self._patch, decoder_of(self.module))[1].generation
            if generation is not None and generation.repeats_cached_tokens:
                kwargs["next_sequence_length"] = kwargs["input_ids"].shape[1] - cache.get_seq_length()
        if self.module.config.model_type == "phi3":
            # Phi-3 throws its cache away where its rotation changes. The patch rotates the keys again instead.
            return GenerationMixin.prepare_inputs_for_generation(self.module, **kwargs)
        return self.stock(**kwargs)
