"""Runs a batch through the stock decoder, with our attention."""

from contextlib import nullcontext

import torch

from infllm_plus.engine.batch import BatchAttention, Part
from infllm_plus.engine.decoding import decode_tokens
from infllm_plus.engine.patch import Patch
from infllm_plus.engine.sequence import Output
from infllm_plus.errors import UnsupportedModelError
from infllm_plus.models.attention_hook import decode_with
from infllm_plus.models.placement import input_device


class Runner:
    def __init__(self, patch: Patch, every_layer: bool) -> None:
        self._patch, self._every_layer = patch, every_layer

    def run(self, batch: list[Part]) -> list[Output]:
        patch, attention, device = self._patch, BatchAttention(self._patch, batch), input_device(self._patch.decoder)
        # The ids that `reread` reads again come from the host, and a caller's may lie on the device.
        place = device if len({part.inputs.device for part in batch}) > 1 else batch[0].inputs.device
        inputs = torch.cat([part.inputs.to(place) for part in batch])[None].to(device)
        positions = torch.cat([torch.arange(part.chunk.start, part.chunk.stop, device=device) for part in batch])
        # For a model that also uses positions outside its rotation. Those of `reread` are already counted in its view.
        if patch.setup.method.is_bounded and not patch.setup.method.rereads:
            positions.clamp_(max=patch.sizes.span - 1)
        is_decoding = attention.samples is None and not self._every_layer
        # Beside 8-bit products, what torch notes of each view for autograd is a fourteenth of a token's time.
        is_lean = is_decoding and patch.config.quantization == "8bit" and device.type == "cpu"
        with torch.inference_mode() if is_lean else nullcontext():
            if is_decoding and inputs.shape == (1, len(batch)):
                result = decode_tokens(patch, batch, inputs, positions, attention)
            else:
                result = decode_with(patch.stock, patch.decoder, inputs, positions, attention, self._every_layer)
        if attention.layers_seen != (layers := len(patch.setup.layers)):
            raise UnsupportedModelError(
                f"The patch took effect in {attention.layers_seen} of {layers} layers. "
                "If the model was changed after it was patched, call patch_model again."
            )
        states, samples = [result.last_hidden_state, *(result.hidden_states or ())], attention.samples
        if is_lean:
            states = [states[0].clone()]  # A caller may change an ordinary tensor, or give it to autograd.
        return [
            Output(
                part.sequence,
                part.chunk,
                [None if own is None else own[0, part.tokens] for own in states],
                type(result),
                queries,
                samples if samples is None or len(batch) == 1 else [own[part.tokens] for own in samples],
            )
            for part, queries in zip(batch, attention.queries, strict=True)
            if part.sequence.error is None
        ]
