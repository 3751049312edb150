"""The implementations behind `fastdet.ops`, and the choice between them."""

from fastdet.backends.selection import available_backends, backend_problems, use_backend

__all__ = ["available_backends", "backend_problems", "use_backend"]
