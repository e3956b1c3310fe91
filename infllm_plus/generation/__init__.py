"""From messages to replies, for `Document`, `Chat` and the server alike.

prompt = chat_prompt(form, sizes, turns("Who?"))  # prompt.py: the tokens, and where the question lies
request = make_request(model, prompt, {"max_new_tokens": 8})  # request.py: the prompt with its options
for done in Loop(model, tokenizer).generate([request]):  # loop.py: batches of requests on the engine
    print(done.result().parser.text)
"""

from infllm_plus.generation.loop import Loop
from infllm_plus.generation.prompt import Prompt, chat_prompt
from infllm_plus.generation.request import Reply, Request, make_request

__all__ = ["Loop", "Prompt", "Reply", "Request", "chat_prompt", "make_request"]
