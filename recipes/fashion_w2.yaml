# 2 bits, with the first and last layer at 8.
defaults: [fashion_w4, _self_]

scheme: w2a2
