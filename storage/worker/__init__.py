"""The storage inside a worker, which buffers and retries its writes."""
