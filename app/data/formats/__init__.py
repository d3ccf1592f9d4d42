"""From a row's fields to a `Record`."""
