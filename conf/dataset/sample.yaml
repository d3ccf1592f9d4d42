# The bundled, generated chat sample: cafe orders to kitchen tickets. See app/samples/README.md.
kind: chat
path: bundled:orders
# Each of these is null for your own dataset.path or dataset.eval_path.
shuffle_seed: ${if_bundled:42,${.path}}
split: ${if_bundled:'train[32:]',${.path}}
eval_split: ${if_bundled:'train[:32]',${.path},${.eval_path}}
