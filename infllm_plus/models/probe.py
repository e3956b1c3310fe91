"""A pass of a few tokens that shows what a decoder's layers hand to their attention, and what the decoder returns."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from infllm_plus.methods.recurrent import Mixer
from infllm_plus.models import families
from infllm_plus.models.attention_hook import NoAttender, stock_arguments
from infllm_plus.models.placement import input_device
from infllm_plus.models.shapes import head_dim, kv_heads
from infllm_plus.ops.partial import Scoring

PROBE_TOKENS = 6


class Probed(NamedTuple):
    states: dict[int, Tensor]  # For each layer that attends, its queries and then its keys: [heads, tokens, head_dim].
    output: Any


@torch.no_grad()
def probe(decoder: PreTrainedModel) -> Probed:
    """Call it before the decoder's own forward is replaced."""
    recorder, positions = _Recorder(decoder.config), torch.arange(PROBE_TOKENS, device=input_device(decoder))
    # From the middle of the vocabulary: special tokens may have no embedding.
    ids = (positions + decoder.config.vocab_size // 2) % decoder.config.vocab_size
    try:
        output = decoder(input_ids=ids[None], **stock_arguments(decoder, recorder, positions))
    except NoAttender:
        raise families.refusal(decoder.config, "its layers pass no keywords on to their attention") from None
    return Probed(recorder.states, output)


def output_for_no_tokens(decoder: PreTrainedModel) -> Any:
    """A decoder cannot run on none, and each family's head expects its own class of output."""
    output = probe(decoder).output
    return type(output)(last_hidden_state=output.last_hidden_state[:, :0])


class _Recorder:
    """Answers with zeros, so that a layer gets the same input whatever the layers below it rotated."""

    def __init__(self, hf_config: Any) -> None:
        self._config = hf_config
        self.states: dict[int, Tensor] = {}

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        config = self._config
        if layer in self.states:
            raise families.refusal(config, "it attends more than once in a layer")
        group = config.num_attention_heads // kv_heads(config, layer)
        if (len(queries), keys.shape[-1]) != (group * len(keys), head_dim(config, layer)):
            raise families.refusal(config, "its heads do not have the number and size that its config gives")
        if values.shape[-1] != keys.shape[-1]:
            raise families.refusal(config, "its values and keys differ in size")
        self.states[layer] = torch.cat([queries, keys]).float()
        return queries.new_zeros(queries.shape[1], len(queries), values.shape[-1])

    def mix(self, layer: int, inputs: Tensor, mixer: Mixer) -> Tensor:
        return torch.zeros_like(inputs)
