"""Clients that ask, stream, leave and send bad requests, all at once.

`python -m tests.support.mixed_load 600` keeps that up for ten minutes, and prints the memory as it goes.
A second argument names another of the `SETUPS`.
"""

import itertools
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.support.documents import TEXT
from tests.support.serving import CHAT, SETUPS, WORDY, as_messages, generated_for_one_message, model_of, served

CACHES = 4
_BAD = [{"n": 0}, {"temperature": "hot"}, {"messages": []}, {"response_format": {"type": "json"}}, {"x": 1}]


class MixedLoad:
    def __init__(self, texts, setup, is_harsh=False):
        """There are more texts than caches, so caches come and go. If it `is_harsh`, clients also stall and overask."""
        self._is_harsh, self.stalled = is_harsh, []
        self.model, self.counts = model_of(*SETUPS[setup]), Counter()
        self._prompts = [
            "Hi",
            *(f"{n} {TEXT[: 120 + 20 * n]}{end}" for n in range(texts) for end in ("Who?", "Why so?")),
        ]
        self._expected = {text: generated_for_one_message(self.model, text) for text in self._prompts}

    def run(self, server, turns, clients, pause=0.0):
        """Each client takes one action for each item of `turns()`. A wrong reply or status raises."""

        def client(seed):
            rng, actions = random.Random(seed), [self.ask, self.stream, self.leave, self.leave_a_stream, self.bad]
            actions += [self.stall, self.oversize] * self._is_harsh
            for _ in turns():
                (action := rng.choice(actions))(server, rng.choice(self._prompts), rng)
                yield action.__name__
                time.sleep(pause * rng.random())

        with ThreadPoolExecutor(clients) as pool:
            for names in pool.map(list, [client(self.counts.total() + n) for n in range(clients)]):
                self.counts.update(names)
        server.wait_for(running=0, waiting=0)
        server.wait_for(sequences=server.metrics()["idle_caches"])
        assert not server.metrics()["failures_total"]

    def ask(self, server, text, rng):
        server.reply(text)[0].assert_equals(self._expected[text])

    def stream(self, server, text, rng):
        server.reply(text, stream=True)[0].assert_equals(self._expected[text])

    def leave(self, server, text, rng):
        with closing(server.send(CHAT, {"messages": as_messages(text), "n": 2, "max_tokens": 2000})):
            time.sleep(rng.random() / 20)

    def leave_a_stream(self, server, text, rng):
        with server.chat(text, stream=True, max_tokens=2000, temperature=1) as stream:
            next(stream)

    def stall(self, server, text, rng):
        """Its socket stays open, so the server has to free the place by itself."""
        if rng.random() < 0.1:  # Each takes a hundred tokens or so to fill the kernel's buffers.
            self.stalled.append(
                server.stall({"messages": as_messages(text), "stream": True, "max_tokens": 9000} | WORDY)
            )

    def oversize(self, server, text, rng):
        wide = '{"metadata": [' + "[]," * 10**6 + "0]}"
        body, status = rng.choice([(wide, 413), ({"messages": as_messages("Call me Ishmael. " * 50_000)}, 400)])
        assert server.raw(CHAT, body)[0] == status

    def bad(self, server, text, rng):
        status, body = server.raw(CHAT, rng.choice([b"{", *({"messages": as_messages(text)} | own for own in _BAD)]))
        assert status == 400 and json.loads(body)["error"]["message"]


def main(seconds, setup="inf-llm-plus"):
    load = MixedLoad(6, setup, is_harsh=True)
    with served(load.model, caches=CACHES, prompt_tokens=9000, stall_seconds=2) as server:
        for part in range(1, 11):
            end = time.monotonic() + seconds / 10

            def turns(end=end):
                return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())

            load.run(server, turns, clients=4, pause=4.0)
            now = server.metrics()
            stored, resident = (now[name] / 2**20 for name in ("stored_bytes", "process_resident_memory_bytes"))
            print(
                f"{part * seconds / 10:4.0f} s: {load.counts.total():5} requests, {now['sequences']:.0f} sequences, "
                f"{stored:.1f} MiB stored, {resident:.1f} MiB resident",
                flush=True,
            )
        server.wait_for(requests=0)
    print(f"{len(load.stalled)} stalled clients never left, and no place is taken.")
    print(f"No wrong reply and no failure in {dict(load.counts)}")


if __name__ == "__main__":
    main(float(sys.argv[1]), *sys.argv[2:])
