"""The spellings of vLLM's flags."""

from harness.releases import facts
from harness.releases.facts import Sort


def flag_name(typed: str) -> str:
    """Return a flag's standard name: `block-size` for `--block_size`. A config key after a dot is unchanged."""
    flag, dot, rest = typed.lstrip("-").partition(".")
    return facts.short_flags().get(flag, flag.replace("_", "-")) + dot + rest


def turned_round(flag: str) -> str | None:
    """Return the switch of vLLM that this flag is the opposite of: `x` for `no-x`, or `enable-x` for `disable-x`.

    Return None if there is none, if some release of vLLM has the flag under this very name, or if it has a dot and so
    sets a key of a config.
    """
    if flag in facts.ever(Sort.FLAG) or "." in flag:
        return None
    if flag.startswith("no-"):
        return flag.removeprefix("no-")
    inverse = facts.inverse(flag)
    return inverse if inverse in facts.ever(Sort.SWITCH) else None
