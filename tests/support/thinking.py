"""Tokenizers and templates of models that reason and call tools, and a way to dictate a reply."""

from tests.support.documents import TOKENIZER
from tests.support.tiny import tiny_model, tiny_tokenizer

THINK = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CHANNELS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>"]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": PARAMETERS}}]
# `effort` and the tools stand before the first message, and `enable_thinking` after the last.
# Reasoning is shown only for the turn that is still going on.
THINKING = (
    "{% if effort %}Effort {{ effort }}{% endif %}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content | tojson if m.role == 'tool' else m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}<|im_start|>assistant\n<think>{{ '\n' }}"
    "{% if enable_thinking is false %}{{ '\n</think>\n\n' }}{% endif %}"
)


def thinking_tokenizer(added=THINK, template=THINKING):
    """As in the real ones, `<think>` and its like are not flagged special."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(added), special_tokens=added != THINK)
    tokenizer.chat_template = template
    return tokenizer


def spelt(text):
    """One token for each byte, also of a control token."""
    return [token for character in text for token in TOKENIZER.encode(character)]


def taught_model(tokenizer, after, reply):
    """It says `reply` wherever a prompt ends in `after`."""
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=512)
    start, ids = len(tokenizer.encode(after)), tokenizer.encode(after + reply)
    model.generation_config.sequence_bias = [[ids[: end + 1], 100.0 + end] for end in range(start, len(ids))]
    return model


def prompts_of(model):
    """A list that gets the ids of each prompt."""
    prompts, generate = [], model.generate
    model.generate = lambda ids, **options: prompts.append(ids[0].tolist()) or generate(ids, **options)
    return prompts
