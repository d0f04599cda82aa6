# LeNet-5 (LeCun et al., 1998). The last pool sees 16 of the 32 pixels;
# the dense layers after it are the classifier's head.
name: LeNet-5
input: {channels: 1, size: [32, 32]}
layers:
  - {name: c1, kernel: 5, channels: 6}
  - tanh
  - {name: s2, type: pool, kernel: 2}
  - {name: c3, kernel: 5, channels: 16}
  - tanh
  - {name: s4, type: pool, kernel: 2}
  - flatten
  - {name: c5, type: linear, channels: 120}
  - tanh
  - {name: f6, type: linear, channels: 84}
  - tanh
  - {name: classes, type: linear, channels: 10}
