"""Rotary positions: the frequencies that a config.json asks for."""

from __future__ import annotations

import math

import numpy as np

from ..base import _checks
from ..base._config import Config
from ..engine import _description as d


def _llama3_ramp(settings: Config, frequencies: np.ndarray, trained: int) -> np.ndarray:
    slow, fast = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    if fast <= slow:
        raise ValueError(
            f"{settings.name('high_freq_factor')} is {fast}; it must exceed low_freq_factor, {slow}"
        )
    return np.interp(trained * frequencies / (2 * math.pi), [slow, fast], [1, 0])


def _yarn_ramp(settings: Config, theta: float, pairs: int, trained: int) -> np.ndarray:
    def pair_with_rotations(times: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * times), theta)

    first = pair_with_rotations(settings.positive("beta_fast", 32))
    last = pair_with_rotations(settings.positive("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)


def _yarn_scale(settings: Config, factor: float) -> float:
    def growth(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(factor, 1))

    above, below = settings.real("mscale", 0), settings.real("mscale_all_dim", 0)
    usual = growth(above) / growth(below) if above and below else growth(1)
    return settings.positive("attention_factor", usual)


def _sections(settings: Config, pairs: int) -> tuple[int, ...] | None:
    """Returns how many frequencies follow each of a token's three positions, if it has three."""
    if settings.get("mrope_section", None) is None:
        return None
    settings.choice("mrope_interleaved", [False], False)
    name = settings.name("mrope_section")
    sizes = [
        _checks.integer(name, n) for n in _checks.sequence(name, settings.get("mrope_section"))
    ]
    if len(sizes) != 3 or sum(sizes) != pairs:
        raise ValueError(
            f"{name} is {sizes}; it must be 3 sizes that add up to half a head, {pairs}"
        )
    return tuple(sizes)


def rotation(config: Config, settings: Config, theta: float) -> d.Fields:
    """Returns an attention's rotary fields. `settings` has the scaling, and may replace theta."""
    size = config.size("head_dim")
    if size % 2:
        raise ValueError(f"{config.name('head_dim')} is {size}; rotary positions need it even")
    for place in (config, settings):
        place.choice("partial_rotary_factor", [1], 1)
    theta = settings.positive("rope_theta", theta)
    # This rounds as training did: at position 8,191 one bit of a frequency moves the angle by 5e-4.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)

    kinds = ["default", "dynamic", "linear", "llama3", "yarn", "mrope"]
    kind = settings.choice("rope_type", kinds, settings.get("type", "default"))
    limit, scale = config.size("max_position_embeddings"), None
    # Dynamic scaling starts only past the limit, which no position may pass.
    if kind not in ("default", "dynamic", "mrope"):
        key = "original_max_position_embeddings"
        trained = config.size(key, settings.size(key, limit))
        factor = settings.positive("factor")
        slowed: np.ndarray | int = 1  # the share of each frequency that the factor divides
        if kind == "llama3":
            slowed = _llama3_ramp(settings, frequencies, trained)
        elif kind == "yarn":
            slowed = _yarn_ramp(settings, theta, size // 2, trained)
            scale = _yarn_scale(settings, factor)
        frequencies = frequencies * (1 - slowed) + frequencies / factor * slowed
    rotary, sections = d.Array((), (), lambda: frequencies), _sections(settings, size // 2)
    return {"rotary": rotary, "rotary_scale": scale, "rotary_sections": sections}


def shared_rotation(config: Config) -> d.Fields:
    """Returns the rotary fields that all layers share. transformers 5 renamed the key."""
    key = "rope_scaling" if config.get("rope_scaling", None) else "rope_parameters"
    return rotation(config, config.section(key), config.positive("rope_theta", 1e4))
