"""The process behind ``run``: it starts workers, renews their leases and draws the display."""
