"""What a notebook shows of a scene."""

from base64 import b64encode

from nearfar.core.scene import Scene
from nearfar.display.draw import draw
from nearfar.display.report.thumbnails import create_placeholder, encode_jpeg, read_thumbnail
from nearfar.display.table import format_scene


def build_mime_bundle(scene: Scene) -> dict[str, str]:
    """Return the scene as a table, and drawn on its image file or else on gray."""
    image = draw(scene, read_thumbnail(scene, None) or create_placeholder(scene))
    return {"image/jpeg": b64encode(encode_jpeg(image)).decode(), "text/plain": format_scene(scene)}
