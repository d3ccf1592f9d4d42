"""Where rows come from: files, tables, the hub and files of tokens."""
