"""An estimate of the memory that is taken and given back while a chunk goes through the model."""

from collections import Counter

from infllm_plus.index.heads import MOST_HEADS, NULL_QUERIES
from infllm_plus.index.keys import BLOCKS_IN_A_SLAB, blocks_in_a_tile
from infllm_plus.index.pieces import piece_sizes
from infllm_plus.index.reader import EMBEDDINGS_AT_ONCE
from infllm_plus.index.rerank_heads import RERANK_HEADS
from infllm_plus.memory.slabs import slab_entries
from infllm_plus.memory.tiers import window_tokens
from infllm_plus.methods.setup import Setup
from infllm_plus.ops.cards import cpu_has_int8
from infllm_plus.ops.lowbit import RANGE_BYTES
from infllm_plus.ops.reference import tile_width
from infllm_plus.plan.card import expert_copy_bytes, may_have_kernels, split_bytes, upload_bytes
from infllm_plus.plan.shape import Shape, Workload
from infllm_plus.plan.stored import opening_bytes, query_bytes, question_bytes, sequence_bytes
from infllm_plus.search.rerank import rerank_sizes
from infllm_plus.search.scoring import queries_at_once

_FLOAT32 = 4
# The most that search/scoring.py holds at once: while it scans the index, and then while it pools.
_LOGITS_IN_SCAN, _LOGITS_IN_POOLING, _COPIES_OF_SCORES = 4, 7, 12
_ID_BYTES = 6 * 8  # generate() holds the ids, a mask and positions. transformers 5.17 keeps a second copy of each.


def activation_bytes(shape: Shape, setup: Setup, work: Workload, chunk: int) -> int:
    """The peak of a pass of `chunk` tokens, or of a selection if that takes more."""
    sizes, seen = setup.sizes, work.tokens
    step = min(work.new_tokens, sizes.exc_block_size if setup.method.is_bounded else chunk)
    tokens = max(step, min(chunk, work.new_tokens))
    if setup.method.rereads:  # A chunk is one step, and however few tokens are new, pieces and the view are read.
        is_long, seen = seen > sizes.span, min(seen, sizes.span)
        piece = piece_sizes(sizes).tokens if is_long and setup.retriever.ropes else 0
        tokens = step = max(min(chunk, max(work.new_tokens, seen)), piece)
    kept, scoring = scoring_bytes(shape, setup, work)
    peak = max(_pass_bytes(shape, setup, work, seen, step, tokens), scoring, _reranking_bytes(shape, setup, work))
    row = question_bytes(shape, setup, work.tokens, work.question) + opening_bytes(shape, setup, work.opening)
    ids = work.rows * work.tokens if work.generates else work.new_tokens
    return peak + kept + work.rows * row + ids * _ID_BYTES


def _pass_bytes(shape: Shape, setup: Setup, work: Workload, seen: int, step: int, tokens: int) -> int:
    """The residual stream and a layer's largest stage, for a pass of `tokens` in a sequence of `seen`."""
    size = shape.dtype.itemsize
    queries, states = shape.heads * shape.head_dim * size, shape.of_heads.key_bytes
    residual = tokens * 3 * shape.hidden * size  # The embeddings, a layer's input, and its normed copy.
    # Each step keeps its cosines and sines for all layers. Those of inf-llm cover its whole window.
    windows = tokens // step * min(seen, setup.sizes.n_local + step) if setup.method.selects_at_each_step else 0
    residual += (tokens + windows) * 2 * shape.head_dim * _FLOAT32
    norm = tokens * shape.hidden * (size + 2 * _FLOAT32)
    mlp = tokens * (shape.hidden + shape.mlp_states) * size + shape.unpacked_weight
    mlp += expert_copy_bytes(shape, work.rows, max(tokens, work.rows))
    projections = tokens * (4 * queries + 3 * states)  # With the temporaries of the model's own rotation.
    attention = tokens * (2 * queries + 2 * states + shape.is_latent * (queries + 2 * states))
    attention += _step_bytes(shape, setup, seen, step, tokens)
    mixer = tokens * max((layer.state.working for layer in setup.layers if layer.state), default=0) * _FLOAT32
    return residual + max(norm, mlp, projections, attention, mixer)


def _reranking_bytes(shape: Shape, setup: Setup, work: Workload) -> int:
    """What a search of `reread` takes beyond the keys and values of its view, which are dropped before it."""
    if not setup.retriever.rerank_ropes or work.tokens <= setup.sizes.span:
        return 0
    shortlist, longest = rerank_sizes(setup.retriever.trained_window)
    asked = min(longest, work.question or setup.sizes.exc_block_size)
    tokens, states = min(shortlist, work.tokens) + asked, shape.of_heads.key_bytes
    # Each reranking layer's queries and keys outlive the pass. Then one layer's attention at a time is formed.
    layers = min(RERANK_HEADS, len(setup.retriever.rerank_ropes))
    kept = tokens * (shape.heads * shape.head_dim * shape.dtype.itemsize + 2 * states)
    during = (layers - 1) * kept + _pass_bytes(shape, setup, work, tokens, tokens, tokens)
    after = layers * kept + 3 * shape.heads * asked * tokens * _FLOAT32
    similar = (3 * min(EMBEDDINGS_AT_ONCE, shape.vocabulary) * shape.hidden + 2 * asked * shape.vocabulary) * _FLOAT32
    view = min(sequence_bytes(shape, setup, share, work.tokens).window for share in shape.shares)
    return max(during, after, similar) - view


def logit_bytes(shape: Shape, work: Workload) -> int:
    sampling = 2 * shape.vocabulary * _FLOAT32 if work.logits else 0
    outputs = work.logits * shape.vocabulary + work.hidden_states * shape.hidden
    return work.rows * (outputs * shape.dtype.itemsize + sampling) + work.scored * shape.vocabulary * 3 * _FLOAT32


def _step_bytes(shape: Shape, setup: Setup, tokens: int, step: int, chunk: int) -> int:
    """The scratch memory of one layer's attention, for steps of `step` queries in a sequence of `tokens`."""
    sizes, method, states = setup.sizes, setup.method, shape.of_heads.key_bytes
    rotating = 2 * states + shape.kv_heads * shape.head_dim * _FLOAT32
    far = 0 if method.rereads else min(sizes.topk, sizes.evicted_blocks(tokens)) * sizes.block_size
    joined = step if method.selects_at_each_step else chunk
    # Rotated queries. Without our kernels, also the outputs of two groups of keys, which are merged in float32.
    size = shape.dtype.itemsize
    number = size if shape.has_kernels and method.has_one_span else 4 * _FLOAT32
    kept = joined * shape.heads * shape.head_dim * number
    if method.selects_at_each_step:
        seen = min(tokens, sizes.n_local + step)
        copies = 2 * shape.heads // shape.kv_heads if setup.config.perhead else 1
        kept += (seen + 2 * far * copies) * states
        passing = seen * (rotating - states)
    else:
        seen = min(tokens, sizes.span) if method.is_bounded else tokens
        placing = 0 if shape.has_kernels else far * (2 * states + rotating)
        passing = max(placing, seen * states)  # A new span, or a buffer's copy while it grows.
        if method.is_bounded:  # For the time of a chunk, a layer's buffers hold all of it. Its blocks leave together.
            kept += (chunk - step) * (5 if method.stores_blocks else 2) * states
    if setup.config.kv_dtype == "int8" and (
        method.selects_at_each_step or not shape.has_kernels
    ):  # Decoded in float32.
        passing = max(passing, far * 2 * (shape.kv_heads * shape.head_dim * (1 + _FLOAT32) + states))
    if not shape.on_cpu and may_have_kernels(setup):
        passing = max(passing, split_bytes(shape, step))
    if not shape.has_kernels and (
        method.selects_at_each_step or setup.config.backend == "reference" or not shape.fuses_attention
    ):
        logits = shape.heads * step * min(seen, tile_width(shape.heads * step, shape.on_cpu))
        passing = max(passing, 2 * logits * _FLOAT32)
    return kept + passing + upload_bytes(shape, setup, tokens)  # Uploads' stream cannot reuse the others' memory.


def scoring_bytes(shape: Shape, setup: Setup, work: Workload) -> tuple[int, int]:
    """Bytes of the retrieval queries, and of those together with the scratch memory that scoring takes."""
    config, sizes, evicted = setup.config, setup.sizes, setup.sizes.evicted_blocks(work.tokens)
    if not setup.retriever.ropes or evicted <= sizes.topk:
        return 0, 0
    renewing = config.renew_queries if config.renew_every else 0
    recorded = max(min(work.new_tokens, sizes.exc_block_size), work.question, renewing)
    asking = max(recorded, setup.initial_queries)
    blocks = -(-work.tokens // sizes.block_size)
    together = min(asking, queries_at_once(config, blocks))
    width = max(together, NULL_QUERIES, shape.head_dim)
    tile = min(blocks, blocks_in_a_tile(width, sizes.block_size, shape.on_cpu, config.device_memory))
    slab = slab_entries(evicted, 0, is_index=True, most=BLOCKS_IN_A_SLAB)
    keys = min(tile, max(slab, sizes.blocks_in_view)) * sizes.block_size
    in_view = sizes.blocks_in_view * sizes.block_size
    # A plan may be for a card that is not here to be asked, so any card is taken to have int8.
    may_scan_in_int8 = shape.dtype.itemsize == 2 and (not shape.on_cpu or cpu_has_int8())
    products = 2 if may_scan_in_int8 else 1  # The int8 scan holds them unscaled too.
    tiles = max(keys * (products * together + shape.head_dim), in_view * (products * NULL_QUERIES + shape.head_dim))
    tiles = 0 if shape.has_kernels else tiles * _FLOAT32
    if not shape.on_cpu:  # A piece of the index arrives from the host while the one before it is still held.
        tiles += 2 * keys * (shape.head_dim // 2 + RANGE_BYTES)
    # The window's keys are cut into blocks and rounded to 4 bits, a layer at a time.
    kv_heads = {(layer, head // setup.retriever.group) for layer, head in setup.retriever.known_heads or ()}
    indexed = max(Counter(layer for layer, _ in kv_heads).values(), default=MOST_HEADS)
    rounded = 2 * min(indexed, shape.kv_heads) * shape.head_dim * _FLOAT32
    tiles = max(tiles, in_view * (shape.of_heads.key_bytes + rounded))
    logits, other_rows = blocks * together * _FLOAT32, (work.rows - 1) * renewing
    scan = max(tiles + _LOGITS_IN_SCAN * logits, _LOGITS_IN_POOLING * logits) + blocks * _COPIES_OF_SCORES * _FLOAT32
    if asking > sizes.exc_block_size:  # Undoing a long question's probe pass rebuilds the window.
        scan = max(scan, 6 * window_tokens(sizes) * shape.of_heads.key_bytes)
    query = query_bytes(shape, setup)
    return query * (recorded + other_rows), query * (asking + other_rows) + scan
