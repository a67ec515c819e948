"""Fetching the parts of an HLS stream with Python, where FFmpeg cannot verify their server.

FFmpeg passes `ca_file` to the first request only, and PyAV's Linux wheel otherwise looks for
certificates only where Red Hat keeps them.
"""

import errno
import sys
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from nearfar.formats.media.stream_urls import StreamUrl

_WHEEL_CA_FILE = Path("/etc/pki/tls/cert.pem")


def needs_python_https(url: StreamUrl) -> bool:
    is_playlist = url.scheme == "https" and ".m3u8" in url.raw.lower()
    return is_playlist and sys.platform == "linux" and not _WHEEL_CA_FILE.exists()


def open_https(timeout_s: float, url: str, _: int, options: Mapping[str, str]) -> Any:
    """PyAV's `io_open` callback. Its errors omit the URL."""
    if not url.lower().startswith("https://"):
        raise OSError(errno.EPROTONOSUPPORT, "a segment is encrypted, or not served by https")
    headers = {}
    if "end_offset" in options:
        headers["Range"] = f"bytes={options['offset']}-{int(options['end_offset']) - 1}"
    try:
        return urlopen(Request(url, headers=headers), timeout=timeout_s)
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", type(error).__name__)
        raise OSError(errno.EIO, f"a request failed: {cause}") from None
