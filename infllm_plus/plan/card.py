"""What only a GPU takes: scratch memory of its libraries and kernels, and the buffers that blocks pass through."""

from infllm_plus.memory.staging import BATCH_BYTES, MOST_BATCHES
from infllm_plus.memory.tiers import block_bytes
from infllm_plus.methods.setup import Setup
from infllm_plus.ops.cards import MOST_SPLIT_PROGRAMS, MOST_SPLITS
from infllm_plus.plan.shape import Shape, Share, Workload

_FLOAT32 = 4
_BLAS_WORKSPACE = 32 << 20  # torch gives one to each stream. This is an H100's; older cards take less.
_POOL_SEGMENTS = 22 << 20  # A graph's pool is its own, and starts with a small segment and a large one.
_MOST_SPLIT_QUERIES = MOST_SPLIT_PROGRAMS * 128  # The most rows that a program's tile has.
# Two batches, one being filled and one being copied. Twice that, since torch also caches each smaller size.
_STAGED_BATCHES = 4
# transformers 5.27 copies experts while that takes less time than its other way, about a millisecond on an H100.
_MOST_COPIED_BY_CHOICE = 5 << 28


def workspace_bytes(shape: Shape, setup: Setup, share: Share, work: Workload) -> int:
    """The memory of cuBLAS and of CUDA graphs, which stays taken between chunks."""
    config = setup.config
    if share.device.type != "cuda":
        return 0
    if not config.cuda_graphs or not setup.method.has_one_span or not may_have_kernels(setup):
        return _BLAS_WORKSPACE
    token = (4 * shape.hidden + shape.mlp_states) * shape.dtype.itemsize
    return 2 * _BLAS_WORKSPACE + _POOL_SEGMENTS + work.rows * token + split_bytes(shape, work.rows)


def may_have_kernels(setup: Setup) -> bool:
    return setup.config.backend not in ("torch", "reference")


def split_bytes(shape: Shape, tokens: int) -> int:
    """The partial outputs of attention, before they are joined."""
    return min(MOST_SPLITS * tokens * shape.heads, _MOST_SPLIT_QUERIES) * (shape.head_dim + 1) * _FLOAT32


def upload_bytes(shape: Shape, setup: Setup, tokens: int) -> int:
    """A layer's missing blocks go to the card in one batch."""
    if shape.on_cpu or not setup.method.stores_blocks:
        return 0
    return min(setup.sizes.topk, setup.sizes.evicted_blocks(tokens)) * _block_bytes(shape, setup)


def staging_bytes(shape: Shape, setup: Setup, tokens: int) -> int:
    """Host memory through which blocks pass that are not pinned, such as a saved document's or spilt ones."""
    config, batch = setup.config, upload_bytes(shape, setup, tokens)
    if shape.shares[0].device.type != "cuda":
        return 0
    gathered = _STAGED_BATCHES * _as_pinned(batch) if batch and config.pin_memory else batch
    return gathered + _offload_staging_bytes(shape, setup, tokens)


def _offload_staging_bytes(shape: Shape, setup: Setup, tokens: int) -> int:
    """The pinned pieces in which evicted blocks wait to be carried to unpinned or spilt slabs."""
    config, sizes, blocks = setup.config, setup.sizes, setup.sizes.evicted_blocks(tokens)
    is_staged = config.async_global_stream and (config.spill_dir or not config.pin_memory)
    if not (blocks and is_staged and setup.method.stores_blocks):
        return 0
    piece = min(blocks, -(-sizes.chunk_size // sizes.block_size)) * _block_bytes(shape, setup)
    stored = blocks * _block_bytes(shape, setup) * sum(layer.is_global for layer in setup.layers)
    # A piece is cut where a slab ends, so it may have any size, which pinning rounds up to less than twice as much.
    return 2 * min(stored, MOST_BATCHES * (BATCH_BYTES + piece))


def _block_bytes(shape: Shape, setup: Setup) -> int:
    return block_bytes(setup.sizes, shape.kv_heads * shape.head_dim, shape.dtype, setup.config.kv_dtype)


def _as_pinned(size: int) -> int:
    """torch rounds its pinned memory up to a power of two."""
    return 1 << (size - 1).bit_length()


def expert_copy_bytes(shape: Shape, rows: int, tokens: int) -> int:
    """transformers' `batched_mm` copies an expert's weights for each token that is routed to it.

    On a card it is used for decoding, and for other passes of `tokens` that are short enough to gain by it.
    """
    if shape.on_cpu and not shape.always_copies_experts:
        return 0
    if shape.always_copies_experts:
        return tokens * shape.routed_weights
    return max(rows * shape.routed_weights, min(tokens * shape.routed_weights, _MOST_COPIED_BY_CHOICE))
