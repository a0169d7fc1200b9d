"""The public optimizer, and the session behind it."""
