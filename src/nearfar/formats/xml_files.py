"""Reading XML files, with limits on size and nesting."""

from pathlib import Path
from xml.etree import ElementTree

from nearfar.core.errors import InputError
from nearfar.formats.text import read_bytes

MAX_XML_NESTING = 50


def read_xml(file: Path, max_bytes: int) -> ElementTree.Element:
    content = read_bytes(file, max_bytes).lstrip()
    if b"<!ENTITY" in content.replace(b"\0", b""):  # UTF-16 pads ASCII with null bytes.
        raise InputError(f"{file} declares entities, which can expand to gigabytes: inline them")
    try:
        level = [root := ElementTree.fromstring(content)]
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        # The parser has one message for a byte of another encoding and for an unescaped &.
        is_encoding_error = "invalid token" in str(error) or "encoding" in str(error)
        hint = ": save it as UTF-8, with & as &amp;" if is_encoding_error else ""
        raise InputError(f"{file} is not valid XML: {error}{hint}") from None
    for _ in range(MAX_XML_NESTING):
        if not (level := [child for parent in level for child in parent]):
            return root
    raise InputError(f"{file} is nested over {MAX_XML_NESTING} deep")
