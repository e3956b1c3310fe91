"""A tiny model whose tokenizer has a token for each word of a given text, as real ones do for common words."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from infllm_plus import patch_model
from infllm_plus.engine.patch import require_patch
from infllm_plus.index.index import Index
from infllm_plus.index.sentences import spelling_of
from tests.support.tiny import tiny_model, tiny_tokenizer

SIZES = {"n_init": 4, "n_local": 96, "block_size": 8, "topk": 6, "exc_block_size": 16}


def tokenizer_for(text):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.train_from_iterator([text], trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet()))
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=tiny_tokenizer().chat_template)


def model_for(tokenizer, **settings):
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=256)
    return patch_model(model, **SIZES | {"type": "reread"} | settings)


def index_of(model, ids, tokenizer=None):
    setup = require_patch(model).setup
    (index := Index(setup.retriever, setup.allocator, setup.backend)).extend(ids)
    index.index_words(tokenizer and spelling_of(tokenizer))
    return index
