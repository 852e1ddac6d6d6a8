"""Reward a completion for reusing experts: its hit rate in an LRU cache of the size that its prompt names."""

import re
from dataclasses import dataclass
from typing import Any

from rewards.config import ExpertCacheConfig
from rewards.experts.lru import hits_by_size
from rewards.experts.routing import Routing
from rewards.rubric import LogExtra, Pooled, Variant

_NAMED_SIZE = re.compile(r"\[CACHE_SIZE=([0-9]{1,6})\]")


def cached_layers(config: ExpertCacheConfig, layers: tuple[int, ...]) -> list[int]:
    """Those of the model's layers with experts that have a cache each."""
    if config.layers == "middle":
        return [layers[len(layers) // 2]]
    if config.layers == "all":
        return list(layers)
    return list(dict.fromkeys(config.layers)) if isinstance(config.layers, list) else [config.layers]


def hit_rates(config: ExpertCacheConfig, routing: Routing) -> list[Pooled]:
    """Item C is the share of this completion's accesses that hit in a cache of C experts."""
    hits = [
        hits_by_size(
            routing.prompt[:, at].ravel().tolist(), routing.completion[:, at].tolist(), routing.sampled, routing.experts
        )
        for at in map(routing.layers.index, cached_layers(config, routing.layers))
    ]
    accesses = sum(routing.sampled) * len(hits) * routing.completion.shape[2]
    return [Pooled(sum(found) / max(accesses, 1), accesses) for found in zip(*hits, strict=True)]


@dataclass
class CacheReward:
    section = "expert_cache"
    signals = ("routing",)
    config: ExpertCacheConfig

    def variants(self, prompt: str) -> list[Variant]:
        if named := _NAMED_SIZE.search(prompt):
            return [Variant("", {"cache_size": int(named[1])})]
        return [Variant(f"[CACHE_SIZE={size}] ", {"cache_size": size}) for size in self.config.sizes]

    def __call__(self, routing: list[Routing], cache_size: list[int], log_extra: LogExtra, **_: Any) -> list[float]:
        pooled = [
            hit_rates(self.config, one)[min(size, one.experts)] for one, size in zip(routing, cache_size, strict=True)
        ]
        rates = [float(rate) for rate in pooled]
        log_extra("cache_hit_rate", pooled)
        for size in set(cache_size):
            own = [rate if given == size else None for rate, given in zip(rates, cache_size, strict=True)]
            log_extra(f"cache_hit_rate_size{size}", own)
        return rates


@dataclass
class CacheCurve:
    """A metric: the hit rate at every size, whichever the prompt names."""

    section = "expert_cache"
    signals = ("routing",)
    config: ExpertCacheConfig

    def __call__(self, routing: list[Routing], log_extra: LogExtra, **_: Any) -> list[None]:
        curves, experts = [hit_rates(self.config, one) for one in routing], routing[0].experts
        for size in range(1, experts + 1):
            log_extra(f"cache_curve/{size:0{len(str(experts))}}", [curve[size] for curve in curves])
        return [None] * len(routing)
