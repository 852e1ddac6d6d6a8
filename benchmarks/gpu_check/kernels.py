"""The product's kernels and shortcuts against transformers' plain forward pass, on two layers of each architecture."""

import copy
import importlib.util
import itertools
import time
from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from trl.kernels import chunked_logprob

from algorithms.config.model import LoraConfig
from algorithms.config.rollout import RolloutConfig
from algorithms.engines.builtin.engine import BuiltinEngine
from algorithms.engines.builtin.kernel_check import decoding_kernel_problem
from algorithms.engines.builtin.kv_cache import Heads
from algorithms.engines.engine import Sampling, Stop, complete
from algorithms.model_input import ModelInput
from algorithms.models import kernels
from algorithms.models.dense.family import is_dense
from algorithms.models.dense.lean_layer import use_lean_layers
from algorithms.models.experts import run_experts_directly
from algorithms.models.loading import add_adapters
from algorithms.models.lora_merging import fuse_lora_addition
from algorithms.models.packed_attention import varlen_problem
from algorithms.models.pairs import Pair
from algorithms.models.policy import Policy
from algorithms.models.recurrent.kernels import PACKAGES, delta_kernel_problem
from algorithms.system.device import has_bfloat16
from algorithms.system.transfers import Download
from benchmarks.gpu_check.catalogue import ARCHITECTURES
from benchmarks.gpu_check.models import random_model
from benchmarks.gpu_check.setting import Setting, Skipped, expect

TEMPERATURE = 0.7
FLOAT32_ERROR = 2e-3  # relative; a router may send a token elsewhere over a rounding error
BFLOAT16_FACTOR = 3  # times the error of transformers' own bfloat16 pass


def _dtypes(setting: Setting) -> list[torch.dtype]:
    return [torch.float32] + [torch.bfloat16] * (not setting.on_gpu or has_bfloat16(torch.device("cuda")))


def decoding_kernels(setting: Setting) -> str:
    """At the heads of Qwen2.5-0.5B and 7B, of GPT-2, and of Phi-3, whose size is no power of two."""
    if not setting.on_gpu:
        raise Skipped("Triton compiles only for GPUs")
    shapes = [(14, 2, 64), (28, 4, 128), (12, 12, 64), (32, 32, 96)]
    for dtype, (queries, keys, size) in itertools.product(_dtypes(setting), shapes):
        problem = decoding_kernel_problem(torch.device("cuda", 0), Heads(queries, keys, size, size, dtype))
        expect(
            problem is None, f"with {queries} heads of {size} in {dtype}, {problem}; runs would decode in plain torch"
        )
    return "attention over the cache, SwiGLU and the sampler's sums match plain torch"


def fused_head(setting: Setting) -> str:
    device = torch.device(setting.device)
    for dtype in _dtypes(setting):
        problem = kernels.fused_head_problem(device, dtype)
        expect(problem is None, f"in {dtype}, {problem}")
    if not setting.on_gpu:
        return "TRL's plain path matches a log-softmax"
    expect(chunked_logprob._TRITON_AVAILABLE, "Triton is not installed")
    return "Triton's kernels match a log-softmax"


def grouped_experts(setting: Setting) -> str:
    for dtype in _dtypes(setting):
        problem = kernels.grouped_kernel_problem(torch.device(setting.device), dtype)
        expect(problem is None, f"in {dtype}, {problem}; runs would loop over the experts")
    return "grouped_mm matches a loop, also for experts without tokens"


def varlen_attention(setting: Setting) -> str:
    if not (setting.on_gpu and has_bfloat16(device := torch.device("cuda"))):
        raise Skipped("flash attention needs a GPU with bfloat16")
    problem = varlen_problem(device)
    expect(problem is None, f"{problem}; runs would take an attention call for each completion")
    return "one call over a prefix tree matches a call for each segment, with its gradients"


def long_group(setting: Setting) -> str:
    """The math kernel would hold every attention score: 10 GB a layer here."""
    if not setting.on_gpu:
        raise Skipped("only CUDA counts a pass's memory")
    shape = {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 4}
    model = random_model(
        setting, ARCHITECTURES["Qwen2.5-7B"], _dtypes(setting)[-1], vocab_size=64, num_key_value_heads=2, **shape
    )
    policy = _sped_up(setting, model)
    torch.cuda.reset_peak_memory_stats()
    policy([Pair.of([2] * 2048, [member] + [3] * 4095) for member in range(16)]).logprobs.sum().backward()
    peak = torch.cuda.max_memory_allocated() / 2**30
    return expect(peak < 3 * model.dtype.itemsize, f"16 completions of 4,096 tokens take {peak:.1f} GB")


def recurrent_kernels(setting: Setting) -> str:
    """The gated delta rule and its convolution, with the gradient of the state that completions share."""
    if not (setting.on_gpu and all(map(importlib.util.find_spec, PACKAGES))):
        raise Skipped("they need a GPU, and the hybrid extra")
    problem = delta_kernel_problem(torch.device(setting.device))
    return expect(not problem, problem or "equal to the reference code")


def training_pass(setting: Setting, name: str) -> str:
    """Log-probabilities and the adapters' gradient. Two prompts, one of them with completions of three lengths."""
    model, prompt = _with_adapters(setting, name), [2 + index * 7 % 59 for index in range(70)]
    pairs = [Pair.of(prompt, prompt[:40]), Pair.of(prompt, [5]), Pair.of(prompt, prompt[3:20]), Pair.of([4], [6, 7])]

    def with_gradient(model: Any, parts: Iterable[Tensor]) -> list[Tensor]:
        """Part by part, since PEFT's own pass keeps a copy of all experts for each."""
        logprobs, weights = [], [weight for weight in model.parameters() if weight.requires_grad]
        for part in parts:
            part.sum().backward()
            logprobs.append(part.detach())
        gradient = torch.cat([weight.grad.flatten().float() for weight in weights])
        model.zero_grad()
        return [torch.cat(logprobs), gradient]

    def plain(model: Any) -> list[Tensor]:
        return with_gradient(model, (_chosen(_plain_logprobs(model, pair), pair) for pair in pairs))

    def error(found: list[Tensor]) -> float:
        return max(((a - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True))

    expected, measured, holds = plain(model), [], True
    for dtype in _dtypes(setting):
        limit = FLOAT32_ERROR + (dtype != torch.float32 and BFLOAT16_FACTOR * error(plain(_cast(model, dtype))))
        policy = _sped_up(setting, _cast(model, dtype))
        rows = zip(policy(pairs).logprobs, pairs, strict=True)
        ours = error(with_gradient(policy, [torch.cat([row[: len(pair.completion)] for row, pair in rows])]))
        del policy, rows
        measured.append(f"{ours:.1e} in {str(dtype)[6:]} (limit {limit:.1e})")
        holds &= ours < limit
    return expect(holds, f"relative error {' and '.join(measured)}")


@torch.no_grad()
def decoding(setting: Setting, name: str) -> str:
    """Each greedy token must be the plain pass's likeliest, up to rounding. A wrong one lies several spreads below."""
    model, measured, holds = _with_adapters(setting, name), [], True
    prompts = [[3, 4, 5, 9, 11], [3, 4, 5, 9, 11], [6], [2 + index % 59 for index in range(40)]]
    for dtype in _dtypes(setting):
        engine = BuiltinEngine(_sped_up(setting, _cast(model, dtype)), 8)
        greedy = Sampling(RolloutConfig(12), Stop(frozenset()), None, 12)
        completions = complete(engine, [(ModelInput.of(prompt), greedy) for prompt in prompts])
        gaps = []
        is_fast = (
            engine.decoder.is_ours == is_dense(engine.policy.language_model) and not engine.fused_step.graphs.is_off
        )
        expect(is_fast, f"in {dtype}, our decoder or its CUDA graph failed its check")
        for prompt, completion in zip(prompts, completions, strict=True):
            logprobs = _plain_logprobs(model, pair := Pair.of(prompt, completion.tokens))
            gaps.append((logprobs.amax(-1) - _chosen(logprobs, pair)) / logprobs.std(-1))
        gap = torch.cat(gaps).mean().item()
        measured.append(f"{gap:.1e} in {str(dtype)[6:]}")
        holds &= gap < (0.005 if dtype == torch.float32 else 0.1)
    return expect(holds, f"mean gap to the likeliest token, in standard deviations: {' and '.join(measured)}")


def cuda_graphs(setting: Setting) -> str:
    """Sampled rows of many lengths, so that seats are refilled. The graphs of a first rollout must serve a second."""
    if not setting.on_gpu:
        raise Skipped("only CUDA has graphs")
    policy = _sped_up(setting, _with_adapters(setting, ARCHITECTURES["Qwen3-0.6B"]))
    config = RolloutConfig(300, top_k=4, top_p=0.95)
    requests = [
        (ModelInput.of([2 + row // 4] * 9), Sampling(config, Stop(frozenset()), (row,), 25 * (12 - row)))
        for row in range(12)
    ]
    texts = []
    seconds = []
    for graphed in (False, True):
        engine = BuiltinEngine(policy, 8)
        graphs = engine.fused_step.graphs
        graphs.is_off = not graphed
        complete(engine, requests[-1:])
        ballast = torch.empty(2**28, device="cuda")  # so that the next KV cache is at another address
        with mock.patch.object(graphs, "capture", wraps=graphs.capture) as capture:
            start = time.perf_counter()
            texts.append([one.tokens for one in complete(engine, requests)])
            seconds.append(time.perf_counter() - start)
        del ballast
    expect(graphs.widths[-1] in graphs._replays, "our decoder, its kernels or its graph failed their check")
    expect(not capture.called, "the second rollout captured graphs again")
    same = sum(plain == replayed for plain, replayed in zip(*texts, strict=True))
    return expect(
        same >= 11, f"{same} of 12 completions are the same; {seconds[1]:.2f} s, and {seconds[0]:.2f} without"
    )


def waits_in_a_pass(setting: Setting) -> str:
    """Once it is warm, a micro-batch's forward and backward passes must not make the host wait for the GPU."""
    if not setting.on_gpu:
        raise Skipped("only CUDA reports waits")
    policy = _sped_up(setting, _cast(_with_adapters(setting, ARCHITECTURES["Qwen3-0.6B"]), _dtypes(setting)[-1]))
    pairs = [Pair.of([2, 3, 4] * 9, [member, 5, 6]) for member in range(4)]
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            loss = policy(pairs).logprobs.sum()
            loss.backward()
            on_its_way = Download(loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return expect(on_its_way.result().item() == loss.item(), "none, and the loss that is read late is the same")


def _with_adapters(setting: Setting, name: str) -> Any:
    """In float32. New adapters change nothing, so these get random values."""
    fewer = {"vocab_size": 50_000} if setting.real_shapes else {}  # a whole tile of the output head, and a part
    fewer |= {"num_experts": 16} if name == ARCHITECTURES["OLMoE"] else {}  # so that several checks fit on a GPU
    model = add_adapters(random_model(setting, name, num_hidden_layers=2, **fewer), LoraConfig(r=8))
    for key, weight in model.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(weight, std=0.005)
    return model


def _cast(model: Any, dtype: torch.dtype) -> Any:
    """A copy. Buffers such as RoPE's frequencies stay in float32, as they do in a run."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def _sped_up(setting: Setting, model: Any) -> Policy:
    """As Actor.prepare, but without its probe, which would hide a fault by falling back."""
    kernels.prepare_gpu(torch.device(setting.device), "float32")
    fuse_lora_addition(model)
    run_experts_directly(model)
    policy = Policy(model, TEMPERATURE)
    use_lean_layers(policy.language_model)
    policy.share_prefix(True)
    return policy


def _plain_logprobs(model: Any, pair: Pair) -> Tensor:
    """[completion tokens, vocabulary]"""
    ids = torch.tensor([[*pair.prompt.tokens, *pair.completion[:-1]]], device=model.device)
    return (model(input_ids=ids).logits[0, len(pair.prompt) - 1 :].float() / TEMPERATURE).log_softmax(-1)


def _chosen(logprobs: Tensor, pair: Pair) -> Tensor:
    return logprobs.gather(-1, torch.tensor(pair.completion, device=logprobs.device)[:, None])[:, 0]
