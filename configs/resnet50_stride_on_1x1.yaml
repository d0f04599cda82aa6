# ResNet-50 as first published (He et al., 2016), with each stage's stride on
# the first 1x1 convolution. The 3x3 after it steps twice as far: RF 483.
name: ResNet-50, stride on the 1x1
input: {channels: 3, size: [224, 224]}
layers:
  - {name: stem, kernel: 7, stride: 2, padding: 3, channels: 64, bias: false}
  - batchnorm
  - relu
  - {name: pool, type: pool, kernel: 3, stride: 2, padding: 1}

  - name: entry1
    residual:
      - {kernel: 1, channels: 64, bias: false}
      - batchnorm
      - relu
      - {kernel: 3, padding: 1, bias: false}
      - batchnorm
      - relu
      - {kernel: 1, channels: 256, bias: false}
      - batchnorm
    shortcut: [{kernel: 1, channels: 256, bias: false}, batchnorm]
  - relu
  - name: stage1
    repeat: 2
    layers:
      - residual:
          - {kernel: 1, channels: 64, bias: false}
          - batchnorm
          - relu
          - {kernel: 3, padding: 1, bias: false}
          - batchnorm
          - relu
          - {kernel: 1, channels: 256, bias: false}
          - batchnorm
      - relu

  - name: entry2
    residual:
      - {kernel: 1, stride: 2, channels: 128, bias: false}
      - batchnorm
      - relu
      - {kernel: 3, padding: 1, bias: false}
      - batchnorm
      - relu
      - {kernel: 1, channels: 512, bias: false}
      - batchnorm
    shortcut: [{kernel: 1, stride: 2, channels: 512, bias: false}, batchnorm]
  - relu
  - name: stage2
    repeat: 3
    layers:
      - residual:
          - {kernel: 1, channels: 128, bias: false}
          - batchnorm
          - relu
          - {kernel: 3, padding: 1, bias: false}
          - batchnorm
          - relu
          - {kernel: 1, channels: 512, bias: false}
          - batchnorm
      - relu

  - name: entry3
    residual:
      - {kernel: 1, stride: 2, channels: 256, bias: false}
      - batchnorm
      - relu
      - {kernel: 3, padding: 1, bias: false}
      - batchnorm
      - relu
      - {kernel: 1, channels: 1024, bias: false}
      - batchnorm
    shortcut: [{kernel: 1, stride: 2, channels: 1024, bias: false}, batchnorm]
  - relu
  - name: stage3
    repeat: 5
    layers:
      - residual:
          - {kernel: 1, channels: 256, bias: false}
          - batchnorm
          - relu
          - {kernel: 3, padding: 1, bias: false}
          - batchnorm
          - relu
          - {kernel: 1, channels: 1024, bias: false}
          - batchnorm
      - relu

  - name: entry4
    residual:
      - {kernel: 1, stride: 2, channels: 512, bias: false}
      - batchnorm
      - relu
      - {kernel: 3, padding: 1, bias: false}
      - batchnorm
      - relu
      - {kernel: 1, channels: 2048, bias: false}
      - batchnorm
    shortcut: [{kernel: 1, stride: 2, channels: 2048, bias: false}, batchnorm]
  - relu
  - name: stage4
    repeat: 2
    layers:
      - residual:
          - {kernel: 1, channels: 512, bias: false}
          - batchnorm
          - relu
          - {kernel: 3, padding: 1, bias: false}
          - batchnorm
          - relu
          - {kernel: 1, channels: 2048, bias: false}
          - batchnorm
      - relu

  - global_pool
  - flatten
  - {name: classes, type: linear, channels: 1000}
