# No model here has been trained to the end, so none lists results or weights.
Collections:
  - Name: GVT
    Metadata: {Training Data: ImageNet-1K}
    Paper: {Title: Group Vision Transformer}
Models:
  - Name: gvt-biformer-b_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-biformer-b_8xb128-300e_in1k.py
  - Name: gvt-biformer-s_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-biformer-s_8xb128-300e_in1k.py
  - Name: gvt-biformer-t_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-biformer-t_8xb128-300e_in1k.py
  - Name: gvt-caformer-b_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-caformer-b_8xb128-300e_in1k.py
  - Name: gvt-caformer-m_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-caformer-m_8xb128-300e_in1k.py
  - Name: gvt-caformer-s_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-caformer-s_8xb128-300e_in1k.py
  - Name: gvt-caformer-t_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-caformer-t_8xb128-300e_in1k.py
  - Name: gvt-nat-b_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-nat-b_8xb128-300e_in1k.py
  - Name: gvt-nat-m_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-nat-m_8xb128-300e_in1k.py
  - Name: gvt-nat-s_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-nat-s_8xb128-300e_in1k.py
  - Name: gvt-nat-t_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-nat-t_8xb128-300e_in1k.py
  - Name: gvt-stvit-b_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-stvit-b_8xb128-300e_in1k.py
  - Name: gvt-stvit-s_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-stvit-s_8xb128-300e_in1k.py
  - Name: gvt-stvit-t_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-stvit-t_8xb128-300e_in1k.py
  - Name: gvt-swin-b_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-swin-b_8xb128-300e_in1k.py
  - Name: gvt-swin-s_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-swin-s_8xb128-300e_in1k.py
  - Name: gvt-swin-t_8xb128-300e_in1k
    In Collection: GVT
    Config: configs/imagenet/gvt-swin-t_8xb128-300e_in1k.py
