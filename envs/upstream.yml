# OpenMMLab's last releases, which most users have.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.10
  - pip
  - pytorch=2.1.*=cpu*
  - torchvision
  - mmcv=2.1.0=cpu*
  - mmdet=3.3.0
  - mmengine=0.10.7
  - numpy<2
  - setuptools<81  # mmengine imports pkg_resources
