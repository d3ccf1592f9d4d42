"""The token store, and the two ways to build one."""
