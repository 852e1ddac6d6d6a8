"""What CI has in place of vLLM, answered by transformers. The tests in tests/vllm take the real one.

Its weights are random until it is sent some, and its logits can be made a little off, as those of other kernels are.
"""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from algorithms.engines.vllm.backend import Sampled
from algorithms.engines.vllm.weights import merged_weights


def sample(model, prompt, *, seed, temperature, top_k, max_tokens, stop_token_ids, skew=1.0, **_):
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
        self.llm_engine = self

    def collective_rpc(self, method, kwargs):
        self.load_weights(kwargs["weights_iterator"])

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

    def step(self):
        assert self.awake == {"weights", "kv_cache"}
        request_id, prompt, options = self.waiting.pop()  # not in the order of asking
        tokens, logprobs = sample(self.network, prompt, **options, skew=self.skew)
        flat = SimpleNamespace(logprobs=logprobs, start_indices=range(len(tokens)))
        output = SimpleNamespace(token_ids=tokens, logprobs=flat, routed_experts=None)
        return [SimpleNamespace(request_id=request_id, finished=True, outputs=[output])]


class Sampler:
    """Samples on a thread of its own from the weights that it was last sent, as a server does."""

    def __init__(self, actor, *_):
        self.policy = actor.policy
        self.thread = ThreadPoolExecutor(1)
        self.latest = LLM(actor.files.weights)
        self.loaded_version = -1

    @contextlib.contextmanager
    def serving(self, policy_version):
        latest = copy.deepcopy(self.latest)
        latest.load_weights(merged_weights(self.policy))
        self.latest = latest
        self.loaded_version = policy_version
        yield

    def submit(self, request):
        network = self.latest.network
        return self.thread.submit(lambda: Sampled(*sample(network, request.prompt, **request.options)))

    def advance(self):
        return False

    def close(self):
        self.thread.shutdown(cancel_futures=True)
