"""The bytes that one sequence holds."""

from collections.abc import Iterable

from infllm_plus.index.heads import MOST_HEADS
from infllm_plus.index.keys import BIAS_BYTES, BLOCKS_IN_A_SLAB
from infllm_plus.memory.slabs import slabs_bytes
from infllm_plus.memory.token_ids import token_ids_bytes
from infllm_plus.methods.context import LayerSetup
from infllm_plus.methods.dense import DenseLayer
from infllm_plus.methods.layer import Stored
from infllm_plus.methods.setup import Setup
from infllm_plus.methods.view import widening
from infllm_plus.ops.lowbit import RANGE_BYTES
from infllm_plus.plan.shape import Shape, Share, Workload

_SCORE_BYTES = 4


def sequence_bytes(shape: Shape, setup: Setup, share: Share, tokens: int) -> Stored:
    """What one sequence of `tokens` holds in the layers that `share` computes."""
    if not tokens:
        return Stored()
    parts = [_retrieval(shape, setup, share, tokens)]
    for layer, count in _kinds(setup.layers[number] for number in share.layers):
        parts += count * [setup.method.planned_bytes(setup, layer, shape.heads_of(layer), tokens)]
    return total(parts)


def question_bytes(shape: Shape, setup: Setup, tokens: int, question: int) -> int:
    """The extra bytes that sliding and recurrent layers hold during a probe pass, so that it can be undone."""
    if setup.method.rereads:
        return 0
    taken = 0
    for layer, count in _kinds(own for own in setup.layers if not own.is_global):
        own, heads = setup.method.layer_for(setup, layer), shape.heads_of(layer)
        usual = own.planned_bytes(heads, tokens).window
        # A window holds the whole question. A recurrent layer's old state stays beside the new one.
        during = own.planned_bytes(heads, tokens, question).window if isinstance(own, DenseLayer) else 2 * usual
        taken += count * (during - usual)
    return taken


def opening_bytes(shape: Shape, setup: Setup, opening: int) -> int:
    """The keys and values by which a long `opening` widens one view of `reread`, with the buffers' spare quarter."""
    tokens = widening(setup, opening) if setup.method.rereads else 0
    return tokens * sum(layer.is_global for layer in setup.layers) * 2 * shape.of_heads.key_bytes * 5 // 4


def total(parts: Iterable[Stored]) -> Stored:
    return Stored(*map(sum, zip(*parts, strict=True)))


def _kinds(layers: Iterable[LayerSetup]) -> list[tuple[LayerSetup, int]]:
    """One of each kind of layer, and how many there are of it."""
    alike: dict[object, list[LayerSetup]] = {}
    for layer in layers:
        alike.setdefault((layer.is_global, layer.window, layer.state), []).append(layer)
    return [(same[0], len(same)) for same in alike.values()]


def _retrieval(shape: Shape, setup: Setup, share: Share, tokens: int) -> Stored:
    """The index, the ids and the initial queries. Heads that are yet to be found are taken to share no KV head."""
    retriever, layers = setup.retriever, len(setup.retriever.ropes.keys() & share.layers)
    known = [] if setup.config.block_scorer is not None or not retriever.ropes else retriever.known_heads
    if known is None:
        heads, kv_heads = min(MOST_HEADS, layers * shape.heads), min(MOST_HEADS, layers * shape.kv_heads)
    else:
        own = [(layer, head) for layer, head in known if layer in share.layers and head in retriever.own_heads]
        heads, kv_heads = len(own), len({(layer, head // retriever.group) for layer, head in own})
    entry = kv_heads * setup.sizes.block_size * (shape.head_dim // 2 + RANGE_BYTES) + heads * BIAS_BYTES
    queries = layers * min(tokens, setup.initial_queries) * shape.heads * shape.head_dim * shape.dtype.itemsize
    ids = token_ids_bytes(tokens) if setup.method.selects_by_heads and share is shape.shares[0] else 0
    blocks = setup.method.indexed_blocks(setup.sizes, tokens)
    return Stored(indexed=slabs_bytes(blocks, entry, is_index=True, most=BLOCKS_IN_A_SLAB), blocks=queries + ids)


def selection_bytes(shape: Shape, setup: Setup, work: Workload) -> int:
    """What a job's selections keep on the host: a prompt's scores, and the queries of the next renewals."""
    sizes, config = setup.sizes, setup.config
    if (
        not work.selects
        or not setup.retriever.ropes
        or setup.method.rereads
        or sizes.evicted_blocks(work.tokens) <= sizes.topk
    ):
        return 0
    decoded = -(-work.decoded // config.renew_every) * config.renew_queries if config.renew_every else 0
    queries = min(work.decoded, decoded + 2 * config.renew_queries * config.renew_early) * query_bytes(shape, setup)
    scored = work.tokens - sizes.n_init - min(work.new_tokens, work.question or sizes.exc_block_size)
    return len(work.reads) * (-(-scored // sizes.block_size) * _SCORE_BYTES + queries)


def query_bytes(shape: Shape, setup: Setup) -> int:
    """The bytes of one token's queries, over the layers that have a retrieval head."""
    retriever = setup.retriever
    layers = min(MOST_HEADS, len(retriever.ropes)) if retriever.needs_heads else len(retriever.layers)
    layers = len(retriever.ropes) if setup.config.retrieval_heads else layers
    return layers * shape.heads * shape.head_dim * shape.dtype.itemsize
