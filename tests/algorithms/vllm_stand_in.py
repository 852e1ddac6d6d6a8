"""What TRL's bridge and client ask of vLLM, answered by transformers. As a script, it is the server.

Its weights are random until it is sent some, and its logits are a little off, as those of other kernels are.
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace


def sample(model, prompt, *, seed, temperature, top_k, max_tokens, stop_token_ids, skew=1.0, **_):
    import torch

    generator, tokens, logprobs = torch.Generator().manual_seed(seed or 0), [], []
    while len(tokens) < max_tokens and not set(tokens) & set(stop_token_ids):
        scores = skew * model(torch.tensor([prompt + tokens])).logits[0, -1].detach() / (temperature or 1e-6)
        if top_k:
            scores[scores < scores.topk(top_k).values[-1]] = -torch.inf
        tokens.append(int(torch.multinomial(scores.softmax(-1), 1, generator=generator)))
        logprobs.append(float(scores.log_softmax(-1)[tokens[-1]]))
    return tokens, logprobs


class LLM:
    skew = 1.0

    def __init__(self, model, **options):
        from transformers import AutoConfig, AutoModelForCausalLM

        LLM.latest, self.options, self.waiting, self.awake = self, options, [], {"weights", "kv_cache"}
        self.network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).eval()
        self.llm_engine = self.model_executor = self.driver_worker = self.model_runner = self.model = self

    def load_weights(self, named):
        assert "weights" in self.awake
        for name, weight in named:
            self.network.get_parameter(name).data.copy_(weight)

    def sleep(self, level):
        self.awake = set()
        for weight in self.network.parameters():
            weight.data.zero_()

    def wake_up(self, tags):
        self.awake.update(tags)

    def reset_prefix_cache(self):
        assert not self.waiting

    def add_request(self, request_id, prompt, params):
        self.waiting.append((request_id, prompt["prompt_token_ids"], params))

    def has_unfinished_requests(self):
        return bool(self.waiting)

    def step(self):
        assert self.awake == {"weights", "kv_cache"}
        request_id, prompt, options = self.waiting.pop()  # not in the order of asking
        tokens, logprobs = sample(self.network, prompt, **options, skew=self.skew)
        steps = [{token: SimpleNamespace(logprob=value)} for token, value in zip(tokens, logprobs, strict=True)]
        output = SimpleNamespace(token_ids=tokens, logprobs=steps)
        return [SimpleNamespace(request_id=request_id, finished=True, outputs=[output])]


class Handler(BaseHTTPRequestHandler):
    """It writes the same tokens for the same seed, and says that each had a chance of 1 in 16."""

    def do_GET(self):
        self.reply({"data": [{"id": "model"}]})

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        tokens = [2 + (asked.get("seed") or 0) // 3**at % 3 for at in range(asked.get("max_tokens", 0))]
        names = [f"token_id:{token}" for token in tokens]
        logprobs = {"tokens": names, "token_logprobs": [-2.77] * len(names), "top_logprobs": [None] * len(names)}
        self.reply({"choices": [{"prompt_token_ids": [], "token_ids": tokens, "logprobs": logprobs}]})

    def reply(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


if __name__ == "__main__":
    flags = dict(word.split("=", 1) for word in sys.argv[1:] if "=" in word)
    Path("server.json").write_text(json.dumps({"pid": os.getpid(), "flags": flags, "environment": dict(os.environ)}))
    ThreadingHTTPServer((flags["--host"], int(flags["--port"])), Handler).serve_forever()
