"""Moves the target's layers whose hidden states a draft reads (its taps) into a target with fewer layers."""

from typing import Any

from harness.models.sections import indexes, section, size

_EAGLE = "eagle_aux_hidden_state_layer_ids"
# DFlash's keys name the layer that a state comes from. EAGLE-3's name the layer that it goes into, which is one more.
_OFFSETS = {
    "target_layer_ids": 0,
    "dspark_target_layer_ids": 0,
    _EAGLE: 1,
    "aux_hidden_state_layer_ids": 1,
    "layer_ids": 1,
}
_SECTIONS = ("dflash_config", "eagle_config")
_EAGLE3_TAPS = 3  # where the config names none


def has_taps(draft: dict[str, Any], method: str | None) -> bool:
    """Return True if the draft reads hidden states from inside the target."""
    return bool(_tap_count(draft) or _is_eagle3(draft, method))


def fewest_layers(draft: dict[str, Any], method: str | None) -> int:
    """Return the fewest layers that the target must keep. An EAGLE-3 draft needs all of its taps."""
    return (_tap_count(draft) or _EAGLE3_TAPS) if _is_eagle3(draft, method) else 1


def moved_taps(draft: dict[str, Any], method: str | None, layers: int) -> dict[str, Any]:
    """Return the overrides of a draft's config that make it fit a target that is cut to `layers` layers.

    The draft's taps are the target's layers whose hidden states it reads. They are spread evenly from the first layer
    to the last, and there are fewer of them if the target has too few layers.
    """
    old_count = _tap_count(draft) or _EAGLE3_TAPS
    new_count = min(old_count, layers)
    taps = [layers - 1] if new_count == 1 else [tap * (layers - 1) // (new_count - 1) for tap in range(new_count)]
    eagle3 = _is_eagle3(draft, method)

    def moved(settings: dict[str, Any]) -> dict[str, Any]:
        """Return new values for the keys that list or count taps in `settings`, which is one part of the config.

        Some keys name the layer that a state goes into, and not the one that it comes from, so their offset is 1.
        """
        # An EAGLE-3 draft gets no offset, because many models cannot give the state after their last layer.
        changes: dict[str, Any] = {
            key: [tap + (0 if eagle3 else offset) for tap in taps]
            for key, offset in _OFFSETS.items()
            if indexes(settings.get(key))
        }
        if old_value := size(settings, "num_target_layers"):
            counts_taps = old_value == old_count  # in some drafts this key counts the taps, and not the layers
            changes["num_target_layers"] = new_count if counts_taps else layers
        return changes

    changes = moved(draft)
    for key in _SECTIONS:
        if inner := moved(section(draft, key)):
            changes[key] = draft[key] | inner
    if eagle3:
        # Always name the taps, since vLLM's default ones are distinct only in a target of 7 layers or more.
        changes[_EAGLE] = taps
    return changes


def _is_eagle3(draft: dict[str, Any], method: str | None) -> bool:
    """Return True if the speculative method is EAGLE-3 or, without a method, if the draft's config says so."""
    names = method or f"{draft.get('speculators_model_type')} {draft.get('architectures')}"
    return "eagle3" in names.lower()


def _tap_count(draft: dict[str, Any]) -> int | None:
    """Return how many of the target's layers a draft reads hidden states from, or None if its config does not say."""
    for place in (draft, *(section(draft, key) for key in _SECTIONS)):
        for key in _OFFSETS:
            if taps := indexes(place.get(key)):
                return len(taps)
    return size(draft, "num_aux_hidden_states")
