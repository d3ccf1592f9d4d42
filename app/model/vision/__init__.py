"""This package handles the towers of image-text and audio models."""
