# No model here has been trained to the end, so none lists results or weights.
Collections:
  - Name: GVT Cascade Mask R-CNN
    Metadata: {Training Data: COCO}
    Paper: {Title: Group Vision Transformer}
Models:
  - Name: cascade-mask-rcnn_gvt-caformer-b_fpn_ms-3x_coco
    In Collection: GVT Cascade Mask R-CNN
    Config: configs/cascade_mask_rcnn/cascade-mask-rcnn_gvt-caformer-b_fpn_ms-3x_coco.py
  - Name: cascade-mask-rcnn_gvt-caformer-m_fpn_ms-3x_coco
    In Collection: GVT Cascade Mask R-CNN
    Config: configs/cascade_mask_rcnn/cascade-mask-rcnn_gvt-caformer-m_fpn_ms-3x_coco.py
  - Name: cascade-mask-rcnn_gvt-caformer-s_fpn_ms-3x_coco
    In Collection: GVT Cascade Mask R-CNN
    Config: configs/cascade_mask_rcnn/cascade-mask-rcnn_gvt-caformer-s_fpn_ms-3x_coco.py
  - Name: cascade-mask-rcnn_gvt-nat-b_fpn_ms-3x_coco
    In Collection: GVT Cascade Mask R-CNN
    Config: configs/cascade_mask_rcnn/cascade-mask-rcnn_gvt-nat-b_fpn_ms-3x_coco.py
  - Name: cascade-mask-rcnn_gvt-nat-m_fpn_ms-3x_coco
    In Collection: GVT Cascade Mask R-CNN
    Config: configs/cascade_mask_rcnn/cascade-mask-rcnn_gvt-nat-m_fpn_ms-3x_coco.py
  - Name: cascade-mask-rcnn_gvt-nat-t_fpn_ms-3x_coco
    In Collection: GVT Cascade Mask R-CNN
    Config: configs/cascade_mask_rcnn/cascade-mask-rcnn_gvt-nat-t_fpn_ms-3x_coco.py
  - Name: cascade-mask-rcnn_gvt-stvit-s_fpn_ms-3x_coco
    In Collection: GVT Cascade Mask R-CNN
    Config: configs/cascade_mask_rcnn/cascade-mask-rcnn_gvt-stvit-s_fpn_ms-3x_coco.py
