"""Build the model and fill it, through transformers' own loader."""

import pickle
import shutil
import tempfile
import weakref
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from infllm_plus.config import Config
from infllm_plus.errors import InfLLMError, MemoryBudgetError, MissingDependencyError, UnsupportedModelError
from infllm_plus.loading.checkpoint import Checkpoint
from infllm_plus.loading.files import read_json, read_weights
from infllm_plus.loading.int8 import Int8Config
from infllm_plus.loading.legacy.alibi import AlibiLlamaConfig, refuse_to_run_unpatched
from infllm_plus.loading.legacy.weights import native_weights
from infllm_plus.loading.placement import choose_device_map, choose_dtype
from infllm_plus.loading.quantization import keep_stored_layout, quantization_options
from infllm_plus.loading.revision import note_revision
from infllm_plus.loading.tensor_parallel import check_tensor_parallel, tensor_parallel_options
from infllm_plus.models.families import WRAPPERS

_NAMES_SHOWN = 3


def load_weights(checkpoint: Checkpoint, config: Config) -> PreTrainedModel:
    dtype = choose_dtype(config, checkpoint.hf_config)
    options = {"dtype": dtype, **quantization_options(checkpoint, config, dtype)}
    model_class = _model_class(checkpoint)
    if config.tensor_parallel > 1:
        check_tensor_parallel(checkpoint.hf_config, config)
        with tensor_parallel_options(model_class, config) as splitting:
            model = _from_pretrained(model_class, checkpoint, **options, **splitting)
    else:
        model = _load_with_offload(model_class, checkpoint, **{"device_map": choose_device_map(config), **options})
    keep_stored_layout(model)
    model.name_or_path = model.config.name_or_path = checkpoint.path
    note_revision(model, checkpoint.revision)
    # Training often leaves this off, and generate() would then read the whole prompt again for each token.
    model.generation_config.use_cache = True
    if isinstance(model.config, AlibiLlamaConfig):
        refuse_to_run_unpatched(model)
    return model


def _model_class(checkpoint: Checkpoint) -> Any:
    return AutoModelForCausalLM if checkpoint.runs_remote_code else native_class(checkpoint.hf_config)


def native_class(hf_config: PreTrainedConfig) -> Any:
    config_class = type(hf_config)
    if hf_config.model_type in WRAPPERS:  # The whole checkpoint, so that every weight is found under its own name.
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config_class]
    for candidate in config_class.__mro__:
        if candidate in MODEL_FOR_CAUSAL_LM_MAPPING:
            model_class = MODEL_FOR_CAUSAL_LM_MAPPING[candidate]
            if model_class.config_class is config_class.sub_configs.get("text_config"):
                raise UnsupportedModelError(
                    f"'{config_class.model_type}' is a multimodal checkpoint that docs/models.md does not list. Open "
                    "its text decoder with AutoModelForCausalLM, and pass that to patch_model and plan_memory."
                )
            return model_class
    raise UnsupportedModelError(
        f"{hf_config.name_or_path} is a {config_class.model_type} model. Name a causal language model."
    )


def _load_with_offload(model_class: Any, checkpoint: Checkpoint, **options: Any) -> PreTrainedModel:
    """Weights that `device_map` sends to disk need a folder, unless they can be read from the checkpoint as it is."""
    folder = tempfile.mkdtemp(prefix="infllm-plus-weights-")
    model = None
    try:
        model = _from_pretrained(model_class, checkpoint, **options, offload_folder=folder)
    finally:
        if "disk" in getattr(model, "hf_device_map", {}).values():
            weakref.finalize(model, shutil.rmtree, folder, ignore_errors=True)
        else:
            shutil.rmtree(folder)
    return model


def _from_pretrained(model_class: Any, checkpoint: Checkpoint, **options: Any) -> PreTrainedModel:
    path, layout = checkpoint.path, checkpoint.layout
    generation = read_json(path, "generation_config.json", checkpoint.revision)
    try:
        if layout and layout.converts_weights:
            options["state_dict"] = native_weights(
                read_weights(path, checkpoint.revision), layout, checkpoint.hf_config
            )
        elif isinstance(options.get("quantization_config"), Int8Config) and not checkpoint.runs_remote_code:
            options["state_dict"] = read_weights(path, checkpoint.revision, lazily=True)
        if "state_dict" in options:
            options["generation_config"] = GenerationConfig.from_dict(generation) if generation else None
        model, report = model_class.from_pretrained(
            None if "state_dict" in options else path,
            config=checkpoint.hf_config,
            revision=checkpoint.revision,
            trust_remote_code=checkpoint.runs_remote_code,
            weights_only=True,
            use_kernels=False,  # On a card, newer releases download kernels from the Hub, and fail without it.
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            output_loading_info=True,
            **options,
        )
    except InfLLMError:
        raise
    except ImportError as error:
        raise MissingDependencyError(f"Loading {path} needs another package: {error}") from error
    except torch.OutOfMemoryError as error:
        raise MemoryBudgetError(
            f"The weights of {path} do not fit the device. Set `quantization: 4bit`, or spread them with "
            "`device_map: auto` or `tensor_parallel`."
        ) from error
    except pickle.UnpicklingError as error:
        raise UnsupportedModelError(
            f"A .bin file of {path} is damaged, or holds more than tensors. Use a safetensors copy of the model."
        ) from error
    except ValueError as error:
        raise UnsupportedModelError(f"transformers cannot load {path} with these settings: {error}") from error
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        raise UnsupportedModelError(
            f"Cannot load the weights of {path}: {error}. If a file is absent or cut short, download it again."
        ) from error
    _check_complete(path, report)
    return model


def _check_complete(path: str, report: dict[str, Any]) -> None:
    """transformers only logs these, and fills the gaps with random numbers."""
    faults = {
        "missing": report["missing_keys"],
        "unexpected": report["unexpected_keys"],
        "wrongly shaped": [name for name, *_ in report["mismatched_keys"]],
    }
    found = [
        f"{len(names)} {fault} ({', '.join(sorted(names)[:_NAMES_SHOWN])}{', ...' * (len(names) > _NAMES_SHOWN)})"
        for fault, names in faults.items()
        if names
    ]
    if found:
        raise UnsupportedModelError(
            f"The weights of {path} do not match its config.json: {'; '.join(found)}. "
            "Use a complete checkpoint of a causal language model, with its own config.json."
        )
