"""This package compares runs on their held-out records, for `app.compare` and at the end of a sweep."""
