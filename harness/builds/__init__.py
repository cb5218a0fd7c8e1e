"""One exact vLLM: installing it, patching it, its compile caches, and what it says of its environment."""
