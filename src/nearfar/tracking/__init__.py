"""Order over time: lasting tracks, and depths, ranks and relations that do not flicker."""
