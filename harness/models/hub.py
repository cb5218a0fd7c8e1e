"""Checks access to a scenario's models, and fetches their weights before any boot is timed."""

import os
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING

from harness.base.errors import UntestableError
from harness.base.terms import Say
from harness.scenario.schema import Server

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_OTHER_FORMATS = ["*.h5", "*.msgpack", "*.ot", "*.tflite", "*.onnx*", "*.mlmodel", "*.mlpackage/*"]
_SPARE_COPIES = ["original/*", "metal/*", "onnx/*", "coreml/*"]
_PICKLES = ["*.bin", "*.pt", "*.pth", "*.gguf"]


def models(server: Server) -> Iterator[tuple[str, str | None]]:
    """Yield each model that a server loads, with its revision: the target first, then any draft."""
    revision = server.args.get("revision")
    yield server.model, revision and str(revision)
    draft = server.draft or {}
    if draft.get("model") not in (None, "ngram", "[ngram]") and draft.get("method") != "custom_class":
        yield draft["model"], draft.get("revision")


def token(server: Server | None = None) -> str | None:
    """Return the Hugging Face token that the server's settings give, or else the user's own."""
    from huggingface_hub import get_token

    env = server.env if server else {}
    given = server.args.get("hf-token") if server else None
    own = given if isinstance(given, str) else env.get("HF_TOKEN") or env.get("HUGGING_FACE_HUB_TOKEN")
    return own or get_token()


def default_cache() -> Path:
    """Return the folder in which Hugging Face keeps models for this user."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


def own_cache(server: Server) -> str | None:
    """Return the folder in which the scenario tells vLLM to keep models, or None."""
    home = server.env.get("HF_HOME")
    return server.args.get("download-dir") or server.env.get("HF_HUB_CACHE") or (home and f"{home}/hub")


def is_hub_name(model: str) -> bool:
    """Return True if `model` is a name on the Hub, and not an absolute path or a URL."""
    return not model.startswith("/") and ":" not in model


def is_offline(server: Server) -> bool:
    """Return True if HF_HUB_OFFLINE is on, in the server's variables or else in this process's."""
    return (os.environ | server.env).get("HF_HUB_OFFLINE", "").lower() in {"1", "true", "on", "yes"}


def fetch(server: Server, cache: Path | None, say: Say) -> None:
    """Download a server's models into `cache`. If `cache` is None, only check that they are accessible."""
    names = [(model, revision) for model, revision in models(server) if is_hub_name(model)]
    if not names or is_offline(server) or server.env.get("VLLM_USE_MODELSCOPE"):
        return
    # Check access to every model first, so that a gated draft is found before 60 GB of the target are downloaded.
    listings = [listing(server, model, revision, say) for model, revision in names]
    for (model, revision), files in zip(names, listings, strict=True):
        if cache and files:
            _download(server, model, revision, files, cache, say)


def config_file(server: Server, model: str, revision: str | None) -> Path:
    """Fetch only the config.json of a Hub model, and return its path. Raise UntestableError if that fails."""
    from huggingface_hub import errors
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    cache = own_cache(server)
    host_path = server.container.host_path(cache) if cache else None
    cache_on_host = host_path or (cache if cache and Path(cache).is_dir() else None)
    try:
        with disable_progress_bars():
            file = _api(server).hf_hub_download(
                model, "config.json", revision=revision, cache_dir=cache_on_host, local_files_only=is_offline(server)
            )
    except errors.GatedRepoError:
        raise UntestableError("it is gated; accept its terms, then run `hf auth login`") from None
    except errors.LocalEntryNotFoundError:
        raise UntestableError("it is not in the cache, and the Hub is offline or does not provide it") from None
    except Exception as error:
        raise UntestableError(f"it is not a local folder, and the Hub raised {type(error).__name__}") from None
    return Path(file)


def listing(server: Server, model: str, revision: str | None, say: Say) -> dict[str, int]:
    """Return the size of each file of a model that vLLM may load, or {} if the Hub cannot be reached.

    Raise UntestableError if the model is gated, private or missing.
    """
    from huggingface_hub import errors
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    say(f"checking access to {model}")
    api = _api(server)
    try:
        info = api.model_info(model, revision=revision, files_metadata=True, timeout=30)
        if info.gated:
            api.auth_check(model)
    except errors.GatedRepoError:
        raise UntestableError(
            f"{model} is gated: accept its terms at https://huggingface.co/{model}, then run `hf auth login`"
        ) from None
    except errors.RevisionNotFoundError:
        raise UntestableError(f"{model} has no revision {revision}") from None
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in {401, 403, 404} or isinstance(error, errors.HFValidationError):
            raise UntestableError(
                f"the model {model} is not a folder beside the scenario, and the Hub does not provide it; "
                "check its name, or run `hf auth login` if it is private"
            ) from None
        say(f"the Hub cannot be reached, so vLLM must find {model} in its cache")
        return {}

    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    skipped = _OTHER_FORMATS + _SPARE_COPIES
    if server.args.get("load-format") == "dummy":
        skipped += [*_PICKLES, "*.safetensors"]
    elif any(name.endswith(".safetensors") for name in sizes):
        skipped += _PICKLES
    if "model.safetensors.index.json" in sizes and server.args.get("load-format") != "mistral":
        skipped.append("consolidated*")
    return {name: sizes[name] for name in filter_repo_objects(sizes, ignore_patterns=skipped)}


def _api(server: Server) -> "HfApi":
    """Return a client for the Hub, with the endpoint and the token that the server would use."""
    from huggingface_hub import HfApi

    return HfApi(endpoint=server.env.get("HF_ENDPOINT"), token=token(server))


def _download(server: Server, model: str, revision: str | None, files: dict[str, int], cache: Path, say: Say) -> None:
    """Download a model's `files` in a background thread, and report the progress meanwhile."""
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    done: Future[None] = Future()

    def download() -> None:
        try:
            with disable_progress_bars():
                _api(server).snapshot_download(model, revision=revision, allow_patterns=list(files), cache_dir=cache)
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    Thread(target=download, daemon=True).start()
    blobs = cache / f"models--{model.replace('/', '--')}" / "blobs"
    total = sum(files.values())
    while not wait([done], timeout=0.5).done:
        say(f"fetching {model}: {min(_bytes_on_disk(blobs), total) / 1e9:.1f} of {total / 1e9:.1f} GB")
    if error := done.exception():
        raise UntestableError(f"could not fetch {model} into {cache}: {error}")


def _bytes_on_disk(folder: Path) -> int:
    try:
        return sum(file.stat().st_blocks * 512 for file in folder.iterdir())
    except OSError:  # a file was renamed as it finished
        return 0
