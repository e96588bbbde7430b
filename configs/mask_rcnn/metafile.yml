# No model here has been trained to the end, so none lists results or weights.
Collections:
  - Name: GVT Mask R-CNN
    Metadata: {Training Data: COCO}
    Paper: {Title: Group Vision Transformer}
Models:
  - Name: mask-rcnn_gvt-caformer-m_fpn_1x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-caformer-m_fpn_1x_coco.py
  - Name: mask-rcnn_gvt-caformer-m_fpn_ms-3x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-caformer-m_fpn_ms-3x_coco.py
  - Name: mask-rcnn_gvt-caformer-t_fpn_1x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-caformer-t_fpn_1x_coco.py
  - Name: mask-rcnn_gvt-caformer-t_fpn_ms-3x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-caformer-t_fpn_ms-3x_coco.py
  - Name: mask-rcnn_gvt-nat-b_fpn_1x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-nat-b_fpn_1x_coco.py
  - Name: mask-rcnn_gvt-nat-b_fpn_ms-3x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-nat-b_fpn_ms-3x_coco.py
  - Name: mask-rcnn_gvt-nat-s_fpn_1x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-nat-s_fpn_1x_coco.py
  - Name: mask-rcnn_gvt-nat-s_fpn_ms-3x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-nat-s_fpn_ms-3x_coco.py
  - Name: mask-rcnn_gvt-nat-t_fpn_1x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-nat-t_fpn_1x_coco.py
  - Name: mask-rcnn_gvt-nat-t_fpn_ms-3x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-nat-t_fpn_ms-3x_coco.py
  - Name: mask-rcnn_gvt-stvit-b_fpn_1x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-stvit-b_fpn_1x_coco.py
  - Name: mask-rcnn_gvt-stvit-b_fpn_ms-3x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-stvit-b_fpn_ms-3x_coco.py
  - Name: mask-rcnn_gvt-stvit-s_fpn_1x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-stvit-s_fpn_1x_coco.py
  - Name: mask-rcnn_gvt-stvit-s_fpn_ms-3x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-stvit-s_fpn_ms-3x_coco.py
  - Name: mask-rcnn_gvt-stvit-t_fpn_1x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-stvit-t_fpn_1x_coco.py
  - Name: mask-rcnn_gvt-stvit-t_fpn_ms-3x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-stvit-t_fpn_ms-3x_coco.py
  - Name: mask-rcnn_swin-t_fpn_1x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_swin-t_fpn_1x_coco.py
  - Name: mask-rcnn_gvt-nat-nano_fpn-lite_1x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_gvt-nat-nano_fpn-lite_1x_coco.py
  - Name: mask-rcnn_swin-t_fpn-lite_1x_coco
    In Collection: GVT Mask R-CNN
    Config: configs/mask_rcnn/mask-rcnn_swin-t_fpn-lite_1x_coco.py
