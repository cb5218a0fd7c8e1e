"""The twin's models: the original configs, cut as far as `reduce` would cut them, and then made narrow."""

from harness.commands.twin.scale import Scale
from harness.models import cuts, layers, widths
from harness.models.configs import Config, ServerLimits
from harness.models.limits import overridden
from harness.models.sections import nested, size, text_section

_WINDOW_KEYS = ("sliding_window", "attention_chunk_size")
_LOST_KEYS = {"quantization_config": "quantization", "compression_config": "quantization", "auto_map": "own code"}
_IDLE_KEYS = ("_name_or_path", "transformers_version")


def tiny_configs(
    target: Config, draft: Config | None, limits: ServerLimits, scale: Scale, lost: list[str]
) -> tuple[Config, Config | None]:
    """Return whole configs for a tiny target and its draft, with their lengths put through `scale`."""
    target, draft = _with_first(cuts.layer_cuts(target, draft, limits.method), target, draft)
    target, draft = _with_first(cuts.expert_cuts(target, draft), target, draft)
    path, text = text_section(draft or {})
    # A short hybrid has KV cache groups of one layer, and some releases need all of the draft's in one group.
    if draft and (kept := layers.fewest_of_every_kind(text)):
        draft = overridden(draft, nested(path, layers.first_layers(text, kept)))
    if widths.can_narrow(target):
        target, draft = widths.narrowed(target, draft)
    else:
        lost.append("speed: the target's layers could not be made narrow, so it may need much memory")
    lengths = (each.length if each else None for each in (limits.target, limits.draft))
    configs = zip(("target", "draft"), (target, draft), lengths, strict=True)
    small_target, small_draft = (each and _finished(role, each, length, scale, lost) for role, each, length in configs)
    return small_target or {}, small_draft


def _with_first(found: list[cuts.Cut], target: Config, draft: Config | None) -> tuple[Config, Config | None]:
    """Return the two configs with the first and smallest of some cuts, if there is one."""
    if not found:
        return target, draft
    return overridden(target, found[0].target), draft and overridden(draft, found[0].draft)


def _finished(role: str, config: Config, length: int | None, scale: Scale, lost: list[str]) -> Config:
    """Return one model's config with its `length` and its windows scaled, a small vocabulary, and plain weights."""
    if length and scale(length) < length:
        if (shorter := cuts.position_cut(config, scale(length))) is None:
            lost.append(f"the {role}'s limit of {length} positions is not scaled, so no request reaches it")
        config = overridden(config, shorter)
    path, text = text_section(config)
    windows = {key: scale(window) for key in _WINDOW_KEYS if (window := size(text, key))}
    config = widths.with_small_vocabulary(overridden(config, nested(path, windows)))
    lost += (f"the {role}'s {what}" for key, what in _LOST_KEYS.items() if config.get(key) or text.get(key))
    return _without(config, {*_LOST_KEYS, *_IDLE_KEYS})


def _without(settings: Config, keys: set[str]) -> Config:
    """Return some settings without these keys, at any depth."""
    kept = {key: value for key, value in settings.items() if key not in keys}
    return {key: _without(value, keys) if isinstance(value, dict) else value for key, value in kept.items()}
