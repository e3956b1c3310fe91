"""Runs a copy of a stock model with its attention handed to tests/support/naive.py, and its rotation held back.

Rotation is the family's own rotary module and function. Length-dependent scalings (dynamic, longrope) are
followed only while positions stay below their threshold.
"""

import copy
import sys
from unittest import mock

import torch
from transformers import AttentionInterface


class HostModel:
    def __init__(self, model, base, distance_scale, alibi_slopes, last_position):
        self.model = copy.deepcopy(model).eval()
        self.model.set_attn_implementation("naive")
        self.distance_scale = distance_scale
        self.alibi_slopes = None if alibi_slopes is None else torch.as_tensor(alibi_slopes).float().view(-1, 1, 1)

        self.last_position = last_position
        decoder = next(
            module
            for module in self.model.modules()
            if hasattr(module, "layers")
            and hasattr(module, "get_input_embeddings")
            and hasattr(module.config, "vocab_size")
        )
        config = copy.deepcopy(decoder.config)
        self.table_for_each_layer_type = "rope_theta" not in (
            getattr(config, "rope_parameters", None) or ["rope_theta"]
        )
        if base is not None:
            tables = config.rope_parameters.values() if self.table_for_each_layer_type else [config.rope_parameters]
            for table in tables:
                table["rope_theta"] = base
        rotary = next((own for own in decoder.children() if type(own).__name__.endswith("RotaryEmbedding")), None)
        self.rotary = rotary and type(rotary)(config)
        self.family = sys.modules[type(decoder.layers[0]).__module__]
        self.rotation_name = "apply_rotary_emb" if config.model_type == "llama4_text" else "apply_rotary_pos_emb"
        self.apply_rotation = getattr(self.family, self.rotation_name)
        # Latent attention rotates only the last features of a head.
        self.unrotated_width = getattr(config, "qk_nope_head_dim", 0)
        if getattr(config, "rope_interleave", False):
            self.rotation_name = "apply_rotary_pos_emb_interleave"
        self.rotates_one_tensor = config.model_type.startswith("gemma4")
        for module in decoder.modules():
            if any(isinstance(child, torch.nn.Conv1d) for child in module.children()):
                module.forward = self._over_all_inputs(module.forward)
            if hasattr(module, "attn_temperature_tuning"):  # With no cache it would count from the start of the step.
                module.is_tuned, module.attn_temperature_tuning = module.attn_temperature_tuning, False

        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None)
        kinds = kinds or ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
        windows = {"sliding_attention": window, "chunked_attention": getattr(config, "attention_chunk_size", None)}
        self.layers = [Layer(self, kind, windows.get(kind)) for kind in kinds]
        self.attending = [layer for layer in self.layers if layer.kind in ("full_attention", *windows)]

    def _over_all_inputs(self, forward):
        """A recurrent layer keeps no state here. It runs over every input that it has ever had."""
        inputs = []

        def from_the_start(hidden_states, **ignored):
            inputs[self.start :] = hidden_states.unbind(1)
            return forward(torch.stack(inputs, 1))[:, self.start :]

        return from_the_start

    def run(self, ids, start, attend):
        """Store `ids` as the tokens from `start` on. `attend(layer)` gives their outputs, [heads, tokens, width]."""
        rotation_requests, self.start = [], start

        def hold_back_rotation(query, key, *args, **kwargs):
            rotation_requests.append(True)
            if self.rotation_name.endswith("interleave"):  # It also sorts the pairs into two halves.
                return (torch.cat([own[..., 0::2], own[..., 1::2]], -1) for own in (query, key))
            return query if self.rotates_one_tensor else (query, key)

        def attention(module, query, key, value, scaling, softcap=None, s_aux=None, **ignored):
            layer = self.layers[module.layer_idx]
            layer.rotates = bool(rotation_requests) and self.alibi_slopes is None
            rotation_requests.clear()
            if getattr(module, "is_tuned", False) and not layer.rotates:
                positions = torch.arange(start, start + query.shape[2]).clamp(max=self.last_position)[:, None]
                query = query * (1 + module.attn_scale * torch.log(1 + (positions + 1) // module.floor_scale))
            layer.scaling, layer.softcap, layer.sinks = scaling, softcap, s_aux
            layer.store(start, query[0].float(), key[0].float(), value[0].float())
            return attend(layer).transpose(0, 1)[None].to(query.dtype).contiguous(), None

        with mock.patch.object(self.family, self.rotation_name, hold_back_rotation):
            return self.model(ids, use_cache=False, naive_attention=attention).logits


class Layer:
    """One layer's history, each [query heads, tokens, width] and without rotation, and its arithmetic."""

    def __init__(self, host, kind, window):
        self.host, self.kind, self.window = host, kind, window
        self.queries = self.keys = self.values = None

    def store(self, start, queries, keys, values):
        def replace_from_start(old, new):
            new = new.repeat_interleave(len(queries) // len(new), dim=0)
            return new if old is None else torch.cat([old[:, :start], new], dim=1)

        self.queries = replace_from_start(self.queries, queries)
        self.keys = replace_from_start(self.keys, keys)
        self.values = replace_from_start(self.values, values)

    def rotate(self, vectors, places):
        """`places` is one position for each vector, or one for all."""
        if not self.rotates:
            return vectors
        positions = torch.as_tensor(places).expand(1, vectors.shape[1]) * self.host.distance_scale
        kind = [self.kind] if self.host.table_for_each_layer_type else []
        if hasattr(self.host.rotary, "mrope_section"):
            positions = positions.expand(3, 1, -1)
        table = self.host.rotary(vectors, positions, *kind)
        if self.host.rotates_one_tensor:
            return self.host.apply_rotation(vectors[None], *table)[0]
        if isinstance(table, torch.Tensor):  # Llama 4's is complex, and it wants the tokens before the heads.
            by_token = vectors.transpose(0, 1)[None].contiguous()
            return self.host.apply_rotation(by_token, by_token, table)[0][0].transpose(0, 1)
        kept, turning = vectors[None].tensor_split([self.host.unrotated_width], -1)
        return torch.cat([kept, self.host.apply_rotation(turning, turning, *table)[0]], -1)[0]

    def logits(self, first_query, query_places, tokens, key_places):
        """[heads, queries, keys], for the queries from `first_query` on and the keys of `tokens`, at those places."""
        queries = self.rotate(self.queries[:, first_query:], query_places)
        logits = queries @ self.rotate(self.keys[:, tokens], key_places).mT * self.scaling
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        distance = torch.as_tensor(query_places).view(-1, 1) - key_places
        if self.host.alibi_slopes is not None:
            logits = logits - self.host.alibi_slopes * distance
        if self.kind == "chunked_attention":
            return logits.masked_fill(query_places[:, None] // self.window != key_places // self.window, -torch.inf)
        return logits if self.window is None else logits.masked_fill(distance >= self.window, -torch.inf)

    def probabilities(self, logits):
        if self.sinks is None:
            return logits.softmax(-1)
        sinks = self.sinks.float().view(-1, 1, 1).expand(-1, logits.shape[1], 1)
        return torch.cat([logits, sinks], dim=-1).softmax(-1)[..., :-1]


def _hand_over(module, query, key, value, attention_mask, naive_attention, **kwargs):
    return naive_attention(module, query, key, value, **kwargs)


AttentionInterface.register("naive", _hand_over)
