"""A stand-in for the generation loop, so that the plans for a whole text can be tested with known replies."""

import math

from infllm_plus import Document, MemoryCache, patch_model
from infllm_plus.document.content import Content
from infllm_plus.generation.request import Logprob, Progress
from infllm_plus.text.prompt import PromptFormat
from tests.support.documents import TOKENIZER
from tests.support.tiny import tiny_model

WINDOW = 1024


def roomy_model(**settings):
    """A token is a byte here, so the plans' prompts need more room than other tests' models have."""
    model = tiny_model(vocab_size=len(TOKENIZER), max_position_embeddings=4 * WINDOW)
    sizes = {"n_init": 16, "n_local": WINDOW, "block_size": 32, "topk": 2, "exc_block_size": 128}
    return patch_model(model, **sizes | settings)


def unread(model, text, sources=()):
    """The plans use nothing that the model stores of a text."""
    content = Content(text, tuple(sources), *PromptFormat(TOKENIZER, None).encode_document(text))
    return Document(model, TOKENIZER, content, MemoryCache(model))


class Script:
    """`reply(prompt)` gives the text that follows a prompt, and `label(text)` the probabilities of its next letter.

    `nearly` has the probabilities of other first letters of a reply. Either function may raise, which fails that
    request. `prompts` lists what was asked.
    """

    def __init__(self, monkeypatch, reply=None, label=lambda case: {}):
        self.reply, self.label, self.prompts, self.is_open = reply, label, [], False
        self.nearly = {}
        monkeypatch.setattr("infllm_plus.whole.reader.Loop", lambda *arguments: self)
        monkeypatch.setattr("infllm_plus.whole.reader.Reader.first_token", lambda reader, word: _ids(word)[0])

    def generate(self, requests):
        self.is_open = True
        try:
            for request in requests:
                self.prompts.append(prompt := TOKENIZER.decode(request.prompt.ids[:]))
                assert len(request.prompt.ids) + request.most_tokens <= WINDOW
                try:
                    for reply in request.replies:
                        self._score(prompt, reply) if reply.given else self._write(prompt, request, reply)
                except Exception as error:
                    request.error = error
                yield request
        finally:
            self.is_open = False

    def _write(self, prompt, request, reply):
        deltas = reply.parser.feed([*_ids(self.reply(prompt)), TOKENIZER.eos_token_id]) + reply.parser.finish()
        reply.logprobs.append(_top(self.nearly))
        request.listener(Progress(reply, deltas, [], True))

    def _score(self, prompt, reply):
        reply.logprobs.append(_top(self.label(TOKENIZER.decode(reply.given[:-1])) | {"~": 1e-6}))


def _top(chances):
    return Logprob(0, 0.0, [(_ids(word)[0], math.log(own)) for word, own in chances.items()])


def _ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)
