"""The sizes in force: those that the user set, and the rest derived from `span` or the model's trained window."""

from collections.abc import Iterable
from dataclasses import dataclass

from infllm_plus.config.schema import Config
from infllm_plus.config.types import TYPES
from infllm_plus.errors import ConfigError

LARGEST_DERIVED_SPAN = 8192
DEFAULT_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class Sizes:
    """A step sees `[n_init | topk blocks | n_local | itself]`. `topk` and `max_cached_block` count blocks."""

    n_init: int
    n_local: int
    block_size: int
    topk: int
    exc_block_size: int
    repr_topk: int
    max_cached_block: int
    chunk_size: int

    @property
    def span(self) -> int:
        """The most tokens that one step attends to. The window grows by up to a block before it evicts one."""
        return self.lead + self.n_local + self.block_size + self.exc_block_size

    @property
    def lead(self) -> int:
        """The tokens that stand before the window in a span: the initial ones and the selected blocks."""
        return self.n_init + self.topk * self.block_size

    @property
    def initial_blocks(self) -> int:
        """The initial tokens, counted in blocks and rounded up."""
        return -(-self.n_init // self.block_size)

    @property
    def blocks_in_view(self) -> int:
        """The initial tokens and the window at its longest, counted in blocks and rounded up."""
        return self.initial_blocks + -(-self.n_local // self.block_size) + 1

    def evicted_blocks(self, tokens_seen: int) -> int:
        return max(0, tokens_seen - self.n_local - self.n_init) // self.block_size

    def window_at(self, tokens_seen: int) -> int:
        """The first token after the evicted blocks."""
        return self.block_start(self.evicted_blocks(tokens_seen))

    def whole_blocks(self, tokens: int) -> int:
        """The blocks that the first `tokens` fill, which is also the number of the block that holds the next token."""
        return max(0, tokens - self.n_init) // self.block_size

    def begun_blocks(self, tokens: int) -> int:
        return self.whole_blocks(tokens + self.block_size - 1)

    def block_start(self, block: int) -> int:
        return self.n_init + block * self.block_size

    def ranges(self, blocks: Iterable[int]) -> list[tuple[int, int]]:
        return [(self.block_start(block), self.block_start(block + 1)) for block in blocks]


def derive_sizes(config: Config, trained_window: int) -> Sizes:
    """Fill in the unset sizes to fit `config.span`, or else `trained_window`. Nothing depends on the machine."""
    retrieves, rereads = TYPES[config.type].selects_blocks, TYPES[config.type].rereads
    largest = LARGEST_DERIVED_SPAN // 2 if rereads else LARGEST_DERIVED_SPAN
    budget = config.span or min(trained_window, largest)
    # A longer span goes to the window and the selection: larger blocks and steps would make selecting coarser.
    scale = min(budget, largest)

    n_init = _set_or(config.n_init, max(1, scale // 64))
    block_size = _set_or(config.block_size, max(2, scale // 128, config.repr_topk or 0))
    step = _set_or(config.exc_block_size, max(2, scale // 32))
    if rereads and config.exc_block_size is None:  # A step is then an answer's length before the view is reread.
        step = min(max(2, budget // 8), config.n_local or budget)
    room = budget - n_init - block_size - step
    if not retrieves:
        n_local = room
    elif config.topk is None:
        n_local = min(budget // (8 if rereads else 2), room - block_size)
    else:
        n_local = room - config.topk * block_size
    n_local = _set_or(config.n_local, max(n_local, step))
    topk = _set_or(config.topk, max(1, (room - n_local) // block_size)) if retrieves else 0

    sizes = Sizes(
        n_init=n_init,
        n_local=n_local,
        block_size=block_size,
        topk=topk,
        exc_block_size=min(step, n_local),
        repr_topk=_set_or(config.repr_topk, min(4, block_size)),
        max_cached_block=_set_or(config.max_cached_block, 2 * topk),
        chunk_size=_set_or(config.chunk_size, DEFAULT_CHUNK_SIZE),
    )
    if config.span and TYPES[config.type].has_span:
        _check_span(config, config.span, sizes)
    if sizes.topk > sizes.max_cached_block:
        raise ConfigError(
            f"topk is {sizes.topk} blocks for this model, but max_cached_block holds only {sizes.max_cached_block}. "
            "Raise max_cached_block, or set a lower topk."
        )
    return sizes


def is_span_fixed(config: Config) -> bool:
    """Whether the user set `n_local` and, for a type that selects, `topk`, so that `span` has nothing to decide."""
    return config.n_local is not None and (config.topk is not None or not TYPES[config.type].selects_blocks)


def _check_span(config: Config, span: int, sizes: Sizes) -> None:
    falls_short = is_span_fixed(config) and sizes.span + sizes.block_size <= span
    if sizes.span <= span and not falls_short:
        return
    keys = ("n_init", "n_local", "block_size", "topk", "exc_block_size", "repr_topk")
    if given := [f"{key}={getattr(config, key)}" for key in keys if getattr(config, key) is not None]:
        raise ConfigError(
            f"span is {span:,} tokens, but with {', '.join(given)} it would be {sizes.span:,}. "
            "Leave out span, or leave out those sizes (key=null unsets one), so that they follow from it."
        )
    raise ConfigError(f"span is {span} tokens, which cannot hold a block and a step. Raise it, as in span=4k.")


def _set_or(value: int | None, derived: int) -> int:
    return derived if value is None else value
