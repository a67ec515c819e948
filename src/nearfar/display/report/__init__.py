"""Self-contained HTML reports, and the notebook view of a scene."""

from nearfar.display.report.document import Report
from nearfar.display.report.notebook import build_mime_bundle

__all__ = ["Report", "build_mime_bundle"]
