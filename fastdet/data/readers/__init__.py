"""One reader per annotation format, and what they share."""
