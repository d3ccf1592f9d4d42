"""This package reads rows from local files, Arrow tables, the hub and files of tokens."""
