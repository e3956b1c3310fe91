"""The bytes that one row of a cache holds."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from infllm_plus.config.schema import RETRIEVING_TYPES
from infllm_plus.memory.buffer import buffer_capacity
from infllm_plus.memory.slabs import slabs_bytes
from infllm_plus.memory.tiers import window_tokens
from infllm_plus.methods.dense import kept_tokens
from infllm_plus.methods.setup import Setup
from infllm_plus.ops.encoding import stored_dtype, stored_feature_bytes
from infllm_plus.ops.lowbit import RANGE_BYTES
from infllm_plus.plan.shape import Shape, Share, Workload
from infllm_plus.retrieval.heads import MOST_HEADS
from infllm_plus.retrieval.index import BIAS_BYTES

_SCORE_BYTES = 4


class Stored(NamedTuple):
    window: int = 0
    block_cache: int = 0
    indexed: int = 0
    blocks: int = 0


def row_bytes(shape: Shape, setup: Setup, share: Share, tokens: int) -> Stored:
    """For the layers of `share`, once `tokens` have been read."""
    if not tokens:
        return Stored()
    layers = (setup.layers[number] for number in share.layers)
    kinds = Counter((layer.retrieves, layer.window) for layer in layers)
    parts = [_retrieval(shape, setup, share, tokens)]
    for (retrieves, window), count in kinds.items():
        if not retrieves:
            one = Stored(_dense_window(shape, setup, window, tokens))
        elif setup.config.type in RETRIEVING_TYPES:
            one = _retrieving_layer(shape, setup, tokens)
        else:
            one = Stored(_streaming_window(shape, setup, tokens))
        parts.append(Stored(*(count * size for size in one)))
    return total(parts)


def question_bytes(shape: Shape, setup: Setup, tokens: int, question: int) -> int:
    """A layer with a window of its own keeps a whole question until it has voted, and shrinks again after that."""
    windows = Counter(layer.window for layer in setup.layers if layer.window and not layer.retrieves)
    return sum(
        count * (_dense_window(shape, setup, window, tokens, question) - _dense_window(shape, setup, window, tokens))
        for window, count in windows.items()
    )


def total(parts: Iterable[Stored]) -> Stored:
    return Stored(*map(sum, zip(*parts, strict=True)))


def state_bytes(shape: Shape) -> int:
    """One token's key, or its value, in one layer."""
    return shape.kv_heads * shape.features * shape.dtype.itemsize


def block_bytes(shape: Shape, setup: Setup) -> int:
    """One layer's block, as it is stored."""
    feature = stored_feature_bytes(setup.sizes.block_size, stored_dtype(setup.config.kv_dtype, shape.dtype))
    return 2 * shape.kv_heads * shape.features * feature


def _retrieving_layer(shape: Shape, setup: Setup, tokens: int) -> Stored:
    sizes, blocks = setup.sizes, setup.sizes.evicted_blocks(tokens)
    waiting = _capacity(window_tokens(sizes), tokens, slides=blocks > 0)
    initial = 2 * sizes.n_init if blocks else 0
    if setup.config.type == "inf-llm":
        window = (2 * waiting + initial) * state_bytes(shape) + waiting * shape.heads * _SCORE_BYTES
        index_entries = [shape.heads * shape.features * shape.dtype.itemsize]
    else:
        slides = blocks > sizes.topk
        values = _capacity(window_tokens(sizes) + sizes.lead, tokens, slides)
        window = (waiting + values + _capacity(sizes.span, tokens, slides) + initial) * state_bytes(shape)
        index_entries = []
    block = block_bytes(shape, setup)
    return Stored(
        window,
        sizes.max_cached_block * block if blocks else 0,
        sum(slabs_bytes(blocks, entry, is_index=True) for entry in index_entries),
        slabs_bytes(blocks, block),
    )


def _retrieval(shape: Shape, setup: Setup, share: Share, tokens: int) -> Stored:
    """The index, and the initial queries. Heads that are yet to be found may each have a KV head of their own."""
    retriever, layers = setup.retriever, len(setup.retriever.ropes.keys() & share.layers)
    known = [] if setup.config.block_scorer is not None else retriever.known_heads
    if known is None:
        heads, kv_heads = min(MOST_HEADS, layers * shape.heads), min(MOST_HEADS, layers * shape.kv_heads)
    else:
        own = [(layer, head) for layer, head in known if layer in share.layers and head in retriever.own_heads]
        heads, kv_heads = len(own), len({(layer, head // retriever.group) for layer, head in own})
    entry = kv_heads * setup.sizes.block_size * (shape.features // 2 + RANGE_BYTES) + heads * BIAS_BYTES
    queries = layers * min(tokens, setup.opening_tokens) * shape.heads * shape.features * shape.dtype.itemsize
    return Stored(indexed=slabs_bytes(setup.sizes.evicted_blocks(tokens), entry, is_index=True), blocks=queries)


def selection_bytes(shape: Shape, setup: Setup, work: Workload) -> int:
    """What a job's selections keep on the host: a prompt's scores, and the queries of the next renewals."""
    sizes, config = setup.sizes, setup.config
    if not work.selects or not setup.retriever.ropes or sizes.evicted_blocks(work.tokens) <= sizes.topk:
        return 0
    decoded = -(-work.decoded // config.renew_every) * config.renew_queries if config.renew_every else 0
    queries = min(work.decoded, decoded + 2 * config.renew_queries * config.renew_early) * query_bytes(shape, setup)
    scored = work.tokens - sizes.n_init - min(work.new_tokens, work.question or sizes.exc_block_size)
    return len(work.reads) * (-(-scored // sizes.block_size) * _SCORE_BYTES + queries)


def query_bytes(shape: Shape, setup: Setup) -> int:
    """One token's retrieval queries."""
    retriever = setup.retriever
    layers = min(MOST_HEADS, len(retriever.ropes)) if retriever.needs_calibration else len(retriever.layers)
    layers = len(retriever.ropes) if setup.config.retrieval_heads else layers
    return layers * shape.heads * shape.features * shape.dtype.itemsize


def _dense_window(shape: Shape, setup: Setup, window: int | None, tokens: int, question: int = 0) -> int:
    if window is None:
        return 2 * buffer_capacity(tokens, None) * state_bytes(shape)
    kept, step = kept_tokens(window), setup.longest_step
    return 2 * _capacity(kept + step, tokens, tokens > kept, excess=max(0, question - step)) * state_bytes(shape)


def _streaming_window(shape: Shape, setup: Setup, tokens: int) -> int:
    n_init = setup.sizes.n_init
    initial = buffer_capacity(min(tokens, n_init), n_init) if n_init else 0
    return _dense_window(shape, setup, setup.sizes.n_local, tokens) + 2 * initial * state_bytes(shape)


def _capacity(most_tokens: int, tokens: int, slides: bool, excess: int = 0) -> int:
    """`excess` is how far what arrives between two drops can exceed a step."""
    return buffer_capacity(min(tokens, most_tokens + excess), most_tokens, slides)
