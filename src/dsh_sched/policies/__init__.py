"""Ready-made policies. Each is added to a scope, covers the scopes below it, and returns its disposer."""

from ._errors import mask_errors, show_errors
from ._limit import limit
from ._permissions import permissions
from ._redact import redact
from ._retry import retry
from ._spill import spill

__all__ = ["limit", "mask_errors", "permissions", "redact", "retry", "show_errors", "spill"]
