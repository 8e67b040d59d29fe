"""A client for streaming input."""

from collections import defaultdict

from tests.helpers.engine import (
    assert_greedy,
    greedy,
)


class Client:
    """Talks to an in-process engine's core, so that a test decides what arrives at which step."""

    def __init__(self, llm):
        self.llm, self.core = llm, llm.llm_engine.engine_core
        self.scheduler = self.core.engine_core.scheduler
        self.inputs, self.answers = defaultdict(list), defaultdict(list)
        self.outputs, self._open = defaultdict(list), defaultdict(list)

    def send(self, name, prompt, params=None, resumable=True):
        inputs = {"type": "token", "prompt_token_ids": list(prompt)}
        process = self.llm.llm_engine.input_processor.process_inputs
        params = params or greedy(6)
        self.core.add_request(process(name, inputs, params, ("generate",), resumable=resumable))
        self.inputs[name].append(prompt)

    def step(self):
        for output in self.core.get_output().outputs:
            name = output.request_id
            self.outputs[name].append(output)
            self._open[name] += output.new_token_ids
            if output.finished:
                self.answers[name].append(self._open.pop(name))

    def run(self):
        """Until each input has its answer."""
        for _ in range(2000):
            if all(len(self.answers[name]) == len(sent) for name, sent in self.inputs.items()):
                return
            self.step()
        raise AssertionError("The engine has stalled.")

    def abort(self, name):
        self.core.abort_requests([name])
        del self.inputs[name]

    def turns(self, name):
        """Each answer, after the text that it goes on from."""
        text = []
        for prompt, answer in zip(self.inputs[name], self.answers[name], strict=True):
            text = text + prompt
            yield text, answer
            text = text + answer[:-1]  # vLLM drops the last token of an answer.

    def assert_greedy(self):
        for name in self.inputs:
            assert_greedy(self.llm.checkpoint, *zip(*self.turns(name), strict=True))

    def close(self):
        self.core.abort_requests(list(self.inputs))
        for _ in range(3):
            self.step()
