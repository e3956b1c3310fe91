"""The loop that takes sequences through the model."""

import torch
from torch import Tensor

from infllm_plus.engine.heads import find_heads
from infllm_plus.engine.patch import Patch
from infllm_plus.engine.reader import ModelReader
from infllm_plus.engine.recovery import recover, recover_search
from infllm_plus.engine.runner import Runner
from infllm_plus.engine.scheduler import Scheduler
from infllm_plus.engine.sequence import Output, Sequence
from infllm_plus.methods.step import Call


class Engine:
    """Sequences may join and leave between any two steps. One that fails leaves with its `error`, and the rest go on.

    `most_tokens` bounds a pass, and comes from `admit`. With `every_layer`, outputs have each layer's hidden states.
    """

    def __init__(self, patch: Patch, most_tokens: int, every_layer: bool = False) -> None:
        self._patch = patch
        self.scheduler = Scheduler(most_tokens)
        self.runner = Runner(patch, every_layer)

    def prepare(self, sequence: Sequence, call: Call) -> None:
        """Check the call, and calibrate if it needs heads. An error or an interrupt here leaves the sequence intact."""
        sequence.method.check(call)
        if sequence.setup.retriever.needs_calibration and sequence.method.needs_heads(call):
            find_heads(self._patch, sequence.setup, self.scheduler.most_tokens)

    @torch.no_grad()
    def add(self, sequence: Sequence, call: Call, inputs: Tensor) -> None:
        """Start a call that has been prepared. The sequence leaves the engine when its phase becomes None."""
        sequence.start(call, inputs)
        self.scheduler.add(sequence)

    @torch.no_grad()
    def step(self) -> list[Output]:
        """Give each sequence that indexes or searches a turn, and then run one pass for the others.

        Returns the hidden states of the calls' own tokens, except those of probe passes and failed sequences.
        """
        for sequence in self.scheduler.searching():
            try:
                sequence.search(ModelReader(self._patch, self.scheduler.most_tokens, sequence.watch))
            except Exception as error:
                recover_search(self._patch, self.scheduler, sequence, error)
        batch = self.scheduler.next_batch()
        try:
            outputs = self.runner.run(batch) if batch else []
        except Exception as error:
            outputs = []
            recover(self._patch, self.scheduler, batch, error)
        self.scheduler.advance(outputs)
        return [output.without_repeated() for output in outputs if output.chunk.is_final and not output.sequence.error]
