"""Split a model's heads over groups of consecutive torchrun ranks, with transformers' tensor parallelism."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.distributed import DistributedConfig
from transformers.distributed import utils as distributed_utils

from infllm_plus.config import Config
from infllm_plus.errors import ConfigError, UnsupportedModelError
from infllm_plus.loading.placement import choose_device_map
from infllm_plus.models.shapes import kv_heads


def check_tensor_parallel(hf_config: PreTrainedConfig, config: Config) -> None:
    size, text_config = config.tensor_parallel, hf_config.get_text_config()
    if config.device_map is not None:
        raise ConfigError("`tensor_parallel` and `device_map` both place the weights. Remove one of them.")
    if not text_config.base_model_tp_plan:
        raise UnsupportedModelError(
            f"transformers has no tensor-parallel plan for {text_config.model_type}. Use `device_map: auto` instead."
        )
    check_divisible(hf_config, config)
    processes = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if processes % size:
        raise ConfigError(
            f"tensor_parallel is {size}, but the number of processes is {processes}. "
            f"Start the program with `torchrun --nproc-per-node {size}`, or with a multiple of {size}."
        )


def check_divisible(hf_config: PreTrainedConfig, config: Config) -> None:
    size, heads = config.tensor_parallel, kv_heads(hf_config.get_text_config())
    if heads % size:
        raise ConfigError(f"tensor_parallel is {size}. Choose a divisor of the model's {heads} KV heads.")


@contextmanager
def tensor_parallel_options(model_class: type[PreTrainedModel], config: Config) -> Iterator[dict[str, Any]]:
    """Keywords for `model_class.from_pretrained`, which must be called inside this context."""
    size, device = config.tensor_parallel, torch.device(choose_device_map(config))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    _share_seed(size)
    options = {"distributed_config": DistributedConfig(tp_size=size)}
    if dist.get_world_size() == size:
        yield options
        return
    # transformers insists on one group that spans all ranks, so we stand in for the step that lays the ranks out.
    mesh = _mesh_of_groups(device.type, dist.get_world_size() // size, size)
    model_class.prepare_distribute_model = staticmethod(lambda plan, **_: (plan, device, mesh))
    try:
        yield options
    finally:
        del model_class.prepare_distribute_model


def _share_seed(size: int) -> None:
    """Each rank samples for itself. With different seeds they would feed different tokens to one model."""
    seeds = [0] * dist.get_world_size()
    dist.all_gather_object(seeds, int(torch.randint(2**62, (), device="cpu")))
    torch.manual_seed(seeds[dist.get_rank() // size * size])


def _mesh_of_groups(device_type: str, groups: int, size: int) -> Any:
    mesh = init_device_mesh(device_type, (1, groups, 1, size), mesh_dim_names=("pp", "dp_replicate", "fsdp", "tp"))
    # Later releases wrap the mesh, beside a second one for experts that goes unused here.
    wrapper = getattr(distributed_utils, "TransformersDeviceMesh", None)
    return wrapper(mesh, mesh) if wrapper else mesh["tp"]
