# 4 bits, but for the first and last layer: they are small, and the most easily hurt.
defaults: [fashion_w8, _self_]

scheme: w4a4
rules:
  - {pattern: net.stem, scheme: w8a8}
  - {pattern: net.head, scheme: w8a8}
