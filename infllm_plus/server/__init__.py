"""The OpenAI-compatible server. A request goes from `app` through `bodies` and `prompts` to the `worker`'s thread."""
