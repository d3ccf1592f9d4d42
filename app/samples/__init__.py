"""This package holds the bundled sample data."""
