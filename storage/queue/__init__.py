"""Who runs which trial: claims, leases and the runners that hold them."""
