# VGG-16 (Simonyan and Zisserman, 2015): RF 212, jump 32.
name: VGG-16
input: {channels: 3, size: [224, 224]}
layers:
  - repeat: 2
    layers: [{name: conv1, kernel: 3, padding: 1, channels: 64}, relu]
  - {name: pool1, type: pool, kernel: 2}
  - repeat: 2
    layers: [{name: conv2, kernel: 3, padding: 1, channels: 128}, relu]
  - {name: pool2, type: pool, kernel: 2}
  - repeat: 3
    layers: [{name: conv3, kernel: 3, padding: 1, channels: 256}, relu]
  - {name: pool3, type: pool, kernel: 2}
  - repeat: 3
    layers: [{name: conv4, kernel: 3, padding: 1, channels: 512}, relu]
  - {name: pool4, type: pool, kernel: 2}
  - repeat: 3
    layers: [{name: conv5, kernel: 3, padding: 1, channels: 512}, relu]
  - {name: pool5, type: pool, kernel: 2}
  - flatten
  - repeat: 2
    layers: [{type: linear, channels: 4096}, relu, dropout]
  - {name: classes, type: linear, channels: 1000}
