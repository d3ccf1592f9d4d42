# Rows with an `order` and a `ticket`, from a format outside Spanloom. Set dataset.path.
defaults:
  - override /dataset: chat

dataset:
  _target_: examples/tickets.py:read
  system: Turn the order into a kitchen ticket.
