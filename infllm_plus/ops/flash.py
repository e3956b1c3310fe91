"""Attention through the flash-attn package, for the bands that its masks can express."""

from torch import Tensor

from infllm_plus.ops.partial import Attend, Band, Partial, Scoring


def attend(otherwise: Attend, queries: Tensor, keys: Tensor, values: Tensor, band: Band, scoring: Scoring) -> Partial:
    from flash_attn import flash_attn_func

    count, total = queries.shape[1], keys.shape[1]
    sees_all = len(band.seen_by_all(count, total)) == total
    stop = total if sees_all else band.offset + count - band.nearest  # Its causal mask ends at the last key.
    width = None if band.window is None else band.window - band.nearest
    everyone_sees_a_key = total > 0 and (sees_all or (count <= stop <= total and (width is None or width > 0)))
    # It gives a query without keys an infinite log-sum-exp, and under a causal mask it shifts each row's ALiBi bias.
    if not everyone_sees_a_key or scoring.slopes is not None:
        return otherwise(queries, keys, values, band, scoring)
    output, lse, _ = flash_attn_func(
        *(states.transpose(0, 1)[None] for states in (queries, keys[:, :stop], values[:, :stop])),
        softmax_scale=scoring.scale,
        causal=not sees_all,
        window_size=(-1, -1) if sees_all or width is None else (width - 1, 0),
        softcap=scoring.softcap or 0.0,
        return_attn_probs=True,  # Without dropout this adds only the log-sum-exp.
    )
    return Partial(output[0].transpose(0, 1), lse[0])
