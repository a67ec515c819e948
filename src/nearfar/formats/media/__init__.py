"""Images, videos, streams and depth maps."""
