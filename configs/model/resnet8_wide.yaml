# Wide enough that arithmetic, not Python, sets the latency.
defaults:
  - resnet8
  - _self_

net:
  width: 64
