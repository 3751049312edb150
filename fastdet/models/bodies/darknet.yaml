# The 24 convolutions of the YOLOv1 paper: 448 pixels become 7 x 7 x 1024.
# An entry is [kernel, out_channels, stride, padding], M (a 2 x 2 max pool) or [convolution, convolution, times].
yolov1_architecture:
  - [7, 64, 2, 3]
  - M
  - [3, 192, 1, 1]
  - M
  - [1, 128, 1, 0]
  - [3, 256, 1, 1]
  - [1, 256, 1, 0]
  - [3, 512, 1, 1]
  - M
  - [[1, 256, 1, 0], [3, 512, 1, 1], 4]
  - [1, 512, 1, 0]
  - [3, 1024, 1, 1]
  - M
  - [[1, 512, 1, 0], [3, 1024, 1, 1], 2]
  - [3, 1024, 1, 1]
  - [3, 1024, 2, 1]
  - [3, 1024, 1, 1]
  - [3, 1024, 1, 1]
