"""The HTTP server: access control, routes, the batching queue and metrics."""
