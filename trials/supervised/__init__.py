"""``fit`` and ``evaluate``: the usual supervised loop."""
