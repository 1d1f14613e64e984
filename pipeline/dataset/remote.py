"""Fetches an image that is not on this machine."""

import threading
import time
from typing import Any

from mlx_batch.pipeline.errors import RowError, without_secrets
from mlx_batch.pipeline.storage import RemotePath

_SILENCE_SECONDS, _MOST_SECONDS, _RETRIES = 20, 120, 2
_threads = threading.local()


def fetch(place: str | RemotePath, most_bytes: int) -> bytes:
    """It stops a little past `most_bytes`."""
    try:
        if isinstance(place, RemotePath):
            with place.open() as file:
                return bytes(file.read(min(file.size(), most_bytes + 1)))
        deadline, data = time.monotonic() + _MOST_SECONDS, bytearray()
        with _session().get(place, stream=True, timeout=_SILENCE_SECONDS) as reply:
            if not reply.ok:
                raise OSError(f"HTTP {reply.status_code} {reply.reason}")
            while len(data) <= most_bytes and (
                piece := reply.raw.read1(1 << 20, decode_content=True)
            ):
                data += piece
                if time.monotonic() > deadline:
                    raise OSError(f"it took over {_MOST_SECONDS} seconds")
        return bytes(data)
    except Exception as error:  # The libraries have no common base class.
        raise RowError(without_secrets(f"Cannot fetch {place!s:.300}: {error!s:.300}")) from None


def _session() -> Any:
    import requests  # Most runs have no use for it.

    if not hasattr(_threads, "session"):
        _threads.session = session = requests.Session()
        session.trust_env, session.auth = True, lambda request: request  # Proxies, but no .netrc.
        retry = requests.adapters.Retry(
            _RETRIES,
            backoff_factor=0.5,
            status_forcelist=[429, 502, 503, 504],
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        for scheme in "http://", "https://":
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
    return _threads.session
