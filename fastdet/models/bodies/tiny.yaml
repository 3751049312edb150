# Small enough to train from scratch on a CPU. Its stride is 32; the head brings the map to the grid's size.
yolov1_architecture:
  - [3, 16, 2, 1]
  - [3, 32, 2, 1]
  - [3, 64, 2, 1]
  - [3, 64, 1, 1]
  - [3, 128, 2, 1]
  - [3, 128, 1, 1]
  - [3, 128, 2, 1]
  - [3, 128, 1, 1]
