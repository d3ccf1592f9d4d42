"""The entry point of the `spanloom` command. Spanloom's code is in the package `app`."""
