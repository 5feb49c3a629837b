"""Launches on streams: what every workload is lowered to, priced as, and played as."""
