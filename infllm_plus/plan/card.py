"""What only a GPU takes: scratch memory of its libraries and kernels, and the way of fetched blocks to it."""

from infllm_plus.config.schema import RETRIEVING_TYPES, SINGLE_SPAN_TYPES
from infllm_plus.memory.allocation import charged_bytes
from infllm_plus.methods.setup import Setup
from infllm_plus.ops.cards import MOST_SPLIT_PROGRAMS, MOST_SPLITS
from infllm_plus.plan.shape import Shape, Share, Workload
from infllm_plus.plan.stored import block_bytes

_FLOAT32 = 4
_BLAS_WORKSPACE = 32 << 20  # torch gives one to each stream. This is an H100's; older cards take less.
_POOL_SEGMENTS = 22 << 20  # A graph's pool is its own, and starts with a small segment and a large one.
_MOST_SPLIT_QUERIES = MOST_SPLIT_PROGRAMS * 128  # The most rows that a program's tile has.
# One batch is filled while another is on its way, and torch keeps those of each smaller power of two.
_STAGED_BATCHES = 4


def workspace_bytes(shape: Shape, setup: Setup, share: Share, work: Workload) -> int:
    """It stays taken between chunks."""
    config = setup.config
    if share.device.type != "cuda":
        return 0
    if not config.cuda_graphs or config.type not in SINGLE_SPAN_TYPES or not may_have_kernels(setup):
        return _BLAS_WORKSPACE
    token = (4 * shape.hidden + shape.mlp_states) * shape.dtype.itemsize
    return 2 * _BLAS_WORKSPACE + _POOL_SEGMENTS + work.rows * token + split_bytes(shape, work.rows)


def may_have_kernels(setup: Setup) -> bool:
    return setup.config.backend not in ("torch", "reference")


def split_bytes(shape: Shape, tokens: int) -> int:
    """The partial outputs of attention, before they are joined."""
    return min(MOST_SPLITS * tokens * shape.heads, _MOST_SPLIT_QUERIES) * (shape.features + 1) * _FLOAT32


def upload_bytes(shape: Shape, setup: Setup, tokens: int) -> int:
    """A layer's missing blocks go to the card in one batch."""
    if shape.on_cpu or setup.config.type not in RETRIEVING_TYPES:
        return 0
    return min(setup.sizes.topk, setup.sizes.evicted_blocks(tokens)) * block_bytes(shape, setup)


def staging_bytes(shape: Shape, setup: Setup, tokens: int) -> int:
    """Host memory in which those batches are gathered."""
    batch = upload_bytes(shape, setup, tokens)
    return _STAGED_BATCHES * charged_bytes(batch, pinned=True) if batch and setup.config.pin_memory else batch
