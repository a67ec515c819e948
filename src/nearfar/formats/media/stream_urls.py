"""Stream URLs and camera devices, whose string form has no secret."""

import re
import sys
from dataclasses import dataclass
from hashlib import sha256

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "srt", "udp", "tcp")
_CAMERA = re.compile(r"camera:(.+)|(/dev/(?:video\d+|v4l/.+))")
_URL = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]*)://(?P<user_info>[^/?#]*@)?"
    r"(?P<host>(?:[\w.-]*|\[[\w:.%]+\])(?::\d{1,5})?)(?P<path>[/?#].*)?",
    re.DOTALL,
)
# Any value but a channel number may be a weak password, which a hash would help to guess.
_SECRET_VALUE = re.compile(r"=(?!\d{1,3}(?:&|$))[^&]*")
_TAG_LENGTH = 4
# A URL without its scheme, or with one slash, as in a Path. A single letter is a drive.
_MALFORMED_URL = re.compile(
    rf"(?is)(?:{'|'.join(SCHEMES)}):|[^:/\\]{{2,}}:(?:[/\\]|\d+[/\\]|.*[@=?])"
)


@dataclass(frozen=True, repr=False)
class StreamUrl:
    """A URL or camera name. Its string form has only the scheme, the host and a tag.

    The tag is 16 bits of the path's hash, which tell the streams of one recorder apart.

    >>> print(StreamUrl("rtsp://admin:p@ss@10.0.0.7/live?channel=2&token=abc"))
    rtsp://10.0.0.7#3cb2
    """

    raw: str

    def __repr__(self) -> str:
        if "://" not in self.raw:
            return self.raw
        if not (url := _URL.fullmatch(self.raw)):
            return f"{re.split(r'[^A-Za-z]', self.raw)[0]}://***"
        path = url["path"] or "/"
        if "@" in path and ":" in f"{url['user_info']}{url['host']}":
            # The @ may end a password with a slash, of which `host` would be a part.
            return f"{url['scheme']}://***"
        digest = sha256(ascii(_SECRET_VALUE.sub("", path)).encode()).hexdigest()
        return f"{url['scheme']}://{url['host']}" + f"#{digest[:_TAG_LENGTH]}" * (path != "/")

    @property
    def scheme(self) -> str:
        return self.raw.partition("://")[0].lower()

    @property
    def camera(self) -> tuple[str, str] | None:
        """FFmpeg's input format and device name, or None if this is not a camera."""
        if not (match := _CAMERA.fullmatch(self.raw)):
            return None
        name = match[1] or match[2]
        return {"darwin": ("avfoundation", name), "win32": ("dshow", f"video={name}")}.get(
            sys.platform, ("v4l2", f"/dev/video{name}" if name.isdecimal() else name)
        )


def parse_stream_url(source: object) -> StreamUrl | None:
    if isinstance(source, str) and ("://" in source or _CAMERA.fullmatch(source)):
        return StreamUrl(source)
    return source if isinstance(source, StreamUrl) else None


def format_missing_path(path: object) -> str:
    """Return the name of a missing file, redacted in case it is a malformed URL.

    >>> format_missing_path("admin:hunter2@10.0.0.7/live")
    'admin:***'
    """
    name = str(path)
    return f"{name.partition(':')[0]}:***" if _MALFORMED_URL.match(name) else name
