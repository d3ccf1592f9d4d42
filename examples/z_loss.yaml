# Cross-entropy with a z-loss, from z_loss.py.
objective:
  _target_: examples/z_loss.py:ZLoss
