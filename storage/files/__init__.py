"""A study's folders on disk."""
