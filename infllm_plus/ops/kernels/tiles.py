"""Pieces that several kernels share. Logits are kept in base 2, in which a GPU takes powers fastest."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def product(left: tl.tensor, right: tl.tensor, addend: tl.tensor) -> tl.tensor:
    if _IS_INTERPRETED:  # Triton's interpreter multiplies the bit patterns of bfloat16.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, addend, input_precision="ieee")


@triton.jit
def load_rows(rows: tl.tensor, present: tl.tensor, HEAD_DIM: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """`rows` points at each row's first feature. What is absent is not read, and counts as zero."""
    feature = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + feature, present[:, None] & (feature < HEAD_DIM), 0.0)


@triton.jit
def store_rows(rows: tl.tensor, tile: tl.tensor, present: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    feature = tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows[:, None] + feature, tile.to(rows.dtype.element_ty), present[:, None] & (feature < HEAD_DIM))


@triton.jit
def partner_features(WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """The feature with which each of the first `WIDTH` turns."""
    feature = tl.arange(0, PADDED)[None, :]
    return feature ^ 1 if INTERLEAVED else tl.where(feature < WIDTH // 2, feature + WIDTH // 2, feature - WIDTH // 2)


@triton.jit
def turn(
    states: tl.tensor, partners: tl.tensor, cos: tl.tensor, sin: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`cos` and `sin` point at each row's line of the table."""
    feature = tl.arange(0, states.shape[1])[None, :]
    turns = present[:, None] & (feature < WIDTH)
    cosines, sines = tl.load(cos[:, None] + feature, turns, 1.0), tl.load(sin[:, None] + feature, turns, 0.0)
    return (states.to(tl.float32) * cosines + partners.to(tl.float32) * sines).to(states.dtype)


@triton.jit
def load_rotated(
    rows: tl.tensor, cos: tl.tensor, sin: tl.tensor, present: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    turns = present[:, None] & (tl.arange(0, PADDED)[None, :] < WIDTH)
    partners = tl.load(rows[:, None] + partner_features(WIDTH, INTERLEAVED, PADDED), turns, 0.0)
    return turn(load_rows(rows, present, HEAD_DIM, PADDED), partners, cos, sin, present, WIDTH)


@triton.jit
def to_logits(
    products: tl.tensor, distances: tl.tensor, scale: tl.tensor, softcap: tl.tensor, slopes: tl.tensor
) -> tl.tensor:
    """`softcap` and `slopes` may be None."""
    if softcap is None:
        logits = products * (scale * LOG2_E)
    else:
        capped = products * (scale / softcap)
        fade = tl.exp(-2 * tl.abs(capped))
        # Near zero the quotient cancels, and a short series is exact.
        series = capped * (1 - capped * capped * (1 / 3 - capped * capped * (2 / 15)))
        tanh = tl.where(tl.abs(capped) < 0.1, series, tl.where(capped < 0, fade - 1, 1 - fade) / (1 + fade))
        logits = tanh * (softcap * LOG2_E)
    if slopes is not None:
        logits -= (slopes[:, None] * LOG2_E) * distances
    return logits


@triton.jit
def absorb(
    logits: tl.tensor, factor: tl.tensor, values: tl.tensor, peak: tl.tensor, total: tl.tensor, output: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a tile to a running softmax. `logits` and `peak` are yet to be multiplied by the positive `factor`.

    The peak is subtracted first. Otherwise the compiler fuses the product into the subtraction without rounding it,
    and a huge logit then exceeds its own rounded peak by enough to overflow.
    """
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    base = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    weights, fade = tl.exp2((logits - base[:, None]) * factor), tl.exp2((peak - base) * factor)
    output = product(weights.to(values.dtype), values, output * fade[:, None])
    return new_peak, total * fade + tl.sum(weights, 1), output


@triton.jit
def conclude(peak: tl.tensor, total: tl.tensor, output: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The output and the natural log-sum-exp. With no key seen they are 0 and minus infinity."""
    total = tl.where(total == 0, 1.0, total)
    return output / total[:, None], (peak + tl.log2(total)) / LOG2_E
