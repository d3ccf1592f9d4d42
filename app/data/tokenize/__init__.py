"""This package turns text into token ids, and holds the length and supervision rules that all records share."""
