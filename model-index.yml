Import:
  - configs/mask_rcnn/metafile.yml
  - configs/cascade_mask_rcnn/metafile.yml
  - configs/upernet/metafile.yml
  - configs/imagenet/metafile.yml
  - configs/distill/metafile.yml
