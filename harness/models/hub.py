"""Talks to the Hugging Face Hub, with the login, the endpoint and the cache that a server would use."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING, Any, TypeVar

from harness.base.errors import UntestableError
from harness.base.files import require_path
from harness.models import mirror
from harness.scenario.schema import Server

if TYPE_CHECKING:
    from huggingface_hub import HfApi

LARGEST_CONFIG = 16 * 2**20
_MOST_SECONDS = 60  # for a listing or a config
_ENDPOINT, _DEFAULT_ENDPOINT = "HF_ENDPOINT", "https://huggingface.co"
_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_Answer = TypeVar("_Answer")


def models(server: Server) -> Iterator[tuple[str, str | None]]:
    """Yield the name and the revision of each model that a server loads: the target first, then any draft.

    Speculation by n-grams or by a custom class may have a `model` too, but that names no checkpoint.
    """
    revision = server.args.get("revision")
    yield server.model, revision and str(revision)
    draft = server.draft or {}
    if draft.get("model") not in (None, "ngram", "[ngram]") and draft.get("method") != "custom_class":
        yield draft["model"], draft.get("revision")


def require_local(server: Server) -> None:
    """Raise UntestableError if a model that the server names by its path does not exist."""
    for model, _ in models(server):
        require_path(model, "the model")


def token(server: Server) -> str | None:
    """Return the token to send to a server's Hub, or None.

    A token in the server's flags or variables comes first. The user's own login goes only to the user's own Hub.
    """
    flag = server.args.get("hf-token")
    server_token = flag if isinstance(flag, str) else next(filter(None, map(server.env.get, _TOKEN_VARIABLES)), None)
    if server_token or not uses_own_hub(server):
        return server_token or None
    user_token, _ = login()
    return user_token


def uses_own_hub(server: Server) -> bool:
    """Return True if a server uses the same Hugging Face Hub as the user's shell, going by HF_ENDPOINT.

    A command or an entrypoint that mentions HF_ENDPOINT may set it to anything, and so counts as another Hub.
    """
    if any(_ENDPOINT in word for word in (*server.command, *(server.container.entrypoint or ()))):
        return False
    user_endpoint = os.environ.get(_ENDPOINT) or _DEFAULT_ENDPOINT
    return server.env.get(_ENDPOINT, user_endpoint).rstrip("/") == user_endpoint.rstrip("/")


def without_login(server: Server) -> dict[str, str]:
    """Return the variables that keep the user's login from a server that talks to another Hub.

    The server could otherwise inherit the token, or read its file. What the scenario sets by name is left alone.
    """
    if uses_own_hub(server):
        return {}
    blank = dict.fromkeys(_TOKEN_VARIABLES, "") | {"HF_TOKEN_PATH": os.devnull}
    return {name: value for name, value in blank.items() if name not in server.env}


def login() -> tuple[str | None, str | None]:
    """Return the user's token, and why it cannot be read. Both are None if the user has not logged in."""
    from huggingface_hub import constants, get_token

    try:
        return get_token(), None
    except (OSError, UnicodeError) as error:
        return None, f"{constants.HF_TOKEN_PATH} cannot be read: {getattr(error, 'strerror', 'it is not text')}"


def default_cache() -> Path:
    """Return the folder in which Hugging Face keeps models for this user."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).absolute()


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


def config_file(server: Server, model: str, revision: str | None) -> Path:
    """Fetch only the config.json of a Hub model, and return its path. Raise UntestableError if that fails.

    If the cache cannot be written, a writable mirror of it is used, unless --download-dir names the folder. If the Hub
    gives an unexpected error or is too slow, a copy that is cached already will do.
    """
    from huggingface_hub import errors
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    cache = _cache_on_host(server)

    def get(*, offline: bool) -> Path:
        """Return the path of the model's config.json in the cache. Unless `offline`, check its size and download it."""
        folder = cache if "download-dir" in server.args else mirror.writable_cache(cache, model)
        with disable_progress_bars():
            download: Any = partial(
                _api(server).hf_hub_download, model, "config.json", revision=revision, cache_dir=folder
            )
            if not offline and (download(dry_run=True).file_size or 0) > LARGEST_CONFIG:
                raise UntestableError(f"its config.json is over {LARGEST_CONFIG >> 20} MiB")
            return Path(download(local_files_only=offline))

    try:
        return _in_time(partial(get, offline=is_offline(server)))
    except UntestableError:
        raise
    except errors.GatedRepoError:
        raise UntestableError("it is gated", cure=f"accept its terms, then {_how_to_log_in(server)}") from None
    except errors.LocalEntryNotFoundError:
        raise UntestableError("it is not in the cache, and the Hub is offline or does not provide it") from None
    except Exception as error:
        with suppress(Exception):  # the library does not look in the cache when a proxy refuses
            return get(offline=True)
        raise UntestableError(f"it is not a local folder, and the Hub raised {type(error).__name__}") from None


def _cache_on_host(server: Server) -> Path:
    """Return the folder on this host in which to keep a server's models.

    That is the cache that the scenario names, if it is mounted from this host or exists here. Otherwise it is the
    user's.
    """
    scenario_cache = own_cache(server)
    if scenario_cache and (mounted := server.container.host_path(scenario_cache)):
        return mounted
    return Path(scenario_cache) if scenario_cache and os.path.isdir(scenario_cache) else default_cache()  # noqa: PTH112


def listing(server: Server, model: str, revision: str | None) -> dict[str, int] | None:
    """Return the size of each file of a model, or None if the Hub cannot be reached.

    Raise UntestableError if the model is gated, private or missing.
    """
    from huggingface_hub import errors

    api = _api(server)
    try:
        info = _in_time(lambda: api.model_info(model, revision=revision, files_metadata=True, timeout=30))
        if info.gated:
            _in_time(lambda: api.auth_check(model))
    except errors.GatedRepoError:
        raise UntestableError(
            f"{model} is gated: accept its terms at https://huggingface.co/{model}, then {_how_to_log_in(server)}"
        ) from None
    except errors.RevisionNotFoundError:
        raise UntestableError(f"{model} has no revision {revision}") from None
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in {401, 403, 404} or isinstance(error, errors.HFValidationError):
            raise UntestableError(
                f"the model {model} is not a folder beside the scenario, and the Hub does not provide it",
                cure=f"check its name, or {_how_to_log_in(server)} if it is private",
            ) from None
        return None
    return {file.rfilename: file.size or 0 for file in info.siblings or ()}


def download(server: Server, model: str, revision: str | None, files: list[str], cache: Path) -> None:
    """Download those of a model's `files` that the cache lacks."""
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    with disable_progress_bars():
        _api(server).snapshot_download(model, revision=revision, allow_patterns=files, cache_dir=cache)


def cached_snapshot(server: Server, model: str, revision: str | None, cache: Path) -> Path | None:
    """Return the folder in which a cache has some files of a model's revision, or None."""
    try:
        # This downloads nothing, and asks for no file. It only finds the revision's folder.
        snapshot = _api(server).snapshot_download(
            model, revision=revision, cache_dir=cache, local_files_only=True, ignore_patterns="*"
        )
    except OSError:
        return None
    return Path(snapshot)


def _how_to_log_in(server: Server) -> str:
    """Say how a server's Hub gets a token."""
    if uses_own_hub(server):
        return "run `hf auth login`"
    return f"give the scenario's {_ENDPOINT} a token with `HF_TOKEN: ${{HF_TOKEN}}` in server.env"


def in_background(work: Callable[[], _Answer]) -> Future[_Answer]:
    """Start `work` in a thread that does not keep the program from ending, and return its future result."""
    done = Future[_Answer]()

    def run() -> None:
        """Put the result or the error into the future."""
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    Thread(target=run, daemon=True).start()
    return done


def _in_time(ask: Callable[[], _Answer]) -> _Answer:
    """Return the Hub's answer, or raise TimeoutError. Its library limits only each read, and not the whole."""
    return in_background(ask).result(_MOST_SECONDS)


def _api(server: Server) -> "HfApi":
    """Return a client for the Hub, with the endpoint and the token that the server would use."""
    from huggingface_hub import HfApi

    # With None for a token, the library would look for one again.
    return HfApi(endpoint=server.env.get(_ENDPOINT), token=token(server) or False)
