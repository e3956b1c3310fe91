"""Find the unpatched model's best dtype by a short trial: it differs between processors, and between the phases."""

from collections.abc import Sequence
from dataclasses import replace

from benchmark.speed.contenders import UNPATCHED, Contender, Measurement, Workload
from benchmark.speed.figures import read_seconds, token_seconds
from benchmark.speed.race import race
from infllm_plus.config import load_config

TRIAL_TOKENS = 256
TRIAL_NEW_TOKENS = 8
# A short trial cannot tell which of two close dtypes decodes faster from a long cache, so both are timed.
CLOSE = 1.25


def candidate_dtypes() -> list[str]:
    import torch

    from infllm_plus.ops.cards import is_ampere_or_later

    if not torch.cuda.is_available():
        return ["float32", "bfloat16"]
    return ["bfloat16", "float16"] if is_ampere_or_later(torch.device("cuda")) else ["float16"]


def run_trial(contender: Contender, dtypes: Sequence[str], workload: Workload) -> dict[str, Measurement]:
    short = replace(workload, length=min(workload.length, TRIAL_TOKENS), new_tokens=TRIAL_NEW_TOKENS, repeats=2)
    stock = Contender(replace(contender.setup, label=UNPATCHED, method=UNPATCHED))
    results = race([at_dtype(stock, dtype) for dtype in dtypes], short)
    return dict(zip(dtypes, results, strict=True))


def at_best_dtypes(contender: Contender, trial: dict[str, Measurement]) -> list[Contender]:
    """The dtype that reads fastest does the whole job. Any that might decode faster joins for the decoding."""
    if all(result.error for result in trial.values()):  # The run itself will then fail too, and report why.
        return [at_dtype(contender, next(iter(trial)))]
    trial = {dtype: result for dtype, result in trial.items() if not result.error}
    best = min(trial, key=lambda dtype: read_seconds(trial[dtype]))
    rivals = [d for d in trial if d != best and token_seconds(trial[d]) < CLOSE * token_seconds(trial[best])]
    decoders = [
        replace(at_dtype(contender, d), decode_only=True) for d in rivals if contender.setup.method == UNPATCHED
    ]
    return [at_dtype(contender, best), *decoders]


def at_dtype(contender: Contender, dtype: str) -> Contender:
    setup = contender.setup
    return Contender(replace(setup, label=f"{setup.label} {dtype}", config=load_config(setup.config, dtype=dtype)))
