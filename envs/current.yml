# The maintained stack. conda-forge supplies torch and mmcv, whose operators come prebuilt there.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pip
  - pytorch=2.10.0=cpu_mkl*
  - torchvision=0.26.0
  - mmcv=2.2.0=cpu*
  - numpy=2.2
