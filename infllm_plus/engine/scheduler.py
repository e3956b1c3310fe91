"""Which sequences go through the model next. They take turns, so a long prefill holds others up for only a chunk."""

from infllm_plus.engine.batch import Part
from infllm_plus.engine.sequence import Output, Sequence


class Scheduler:
    def __init__(self, most_tokens: int) -> None:
        self.most_tokens = most_tokens
        self.running: list[Sequence] = []
        self.suspects: set[Sequence] = set()  # They shared a pass that failed, so each runs its next chunk alone.

    def add(self, sequence: Sequence) -> None:
        if sequence.phase is not None:
            self.running.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """It keeps its place in its call, and goes on from there if it is added again."""
        self.running = [other for other in self.running if other is not sequence]
        self.suspects.discard(sequence)

    def next_batch(self) -> list[Part]:
        batch: list[Part] = []
        tokens = 0
        for sequence in self.running:
            chunk, inputs = sequence.next_chunk(self.most_tokens)
            if batch and (tokens + len(inputs) > self.most_tokens or self.suspects & {sequence, batch[0].sequence}):
                break
            batch.append(Part(sequence, chunk, inputs, slice(tokens, tokens + len(inputs))))
            tokens += len(inputs)
            if sequence.method.has_own_attention:  # The model's own cache holds one sequence.
                break
        self.running = self.running[len(batch) :] + self.running[: len(batch)]
        self.suspects.discard(batch[0].sequence)
        return batch

    def advance(self, outputs: list[Output]) -> None:
        for output in outputs:
            output.sequence.advance(output)
        self.running = [sequence for sequence in self.running if sequence.phase is not None]
