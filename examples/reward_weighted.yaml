# Reward-weighted regression on chats that have a `reward` column, from reward_weighted.py.
defaults:
  - override /dataset: chat

objective:
  _target_: examples/reward_weighted.py:RewardWeighted
