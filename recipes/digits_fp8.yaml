# 8-bit floats: stored packed, computed in float32.
defaults: [digits, _self_]

scheme: fp8
