# No model here has been trained to the end, so none lists results or weights.
Collections:
  - Name: GVT UperNet
    Metadata: {Training Data: ADE20K}
    Paper: {Title: Group Vision Transformer}
Models:
  - Name: upernet_gvt-caformer-b_8xb2-160k_ade20k-512x512
    In Collection: GVT UperNet
    Config: configs/upernet/upernet_gvt-caformer-b_8xb2-160k_ade20k-512x512.py
  - Name: upernet_gvt-caformer-m_8xb2-160k_ade20k-512x512
    In Collection: GVT UperNet
    Config: configs/upernet/upernet_gvt-caformer-m_8xb2-160k_ade20k-512x512.py
  - Name: upernet_gvt-caformer-s_8xb2-160k_ade20k-512x512
    In Collection: GVT UperNet
    Config: configs/upernet/upernet_gvt-caformer-s_8xb2-160k_ade20k-512x512.py
  - Name: upernet_gvt-caformer-t_8xb2-160k_ade20k-512x512
    In Collection: GVT UperNet
    Config: configs/upernet/upernet_gvt-caformer-t_8xb2-160k_ade20k-512x512.py
  - Name: upernet_gvt-nat-b_8xb2-160k_ade20k-512x512
    In Collection: GVT UperNet
    Config: configs/upernet/upernet_gvt-nat-b_8xb2-160k_ade20k-512x512.py
  - Name: upernet_gvt-nat-m_8xb2-160k_ade20k-512x512
    In Collection: GVT UperNet
    Config: configs/upernet/upernet_gvt-nat-m_8xb2-160k_ade20k-512x512.py
  - Name: upernet_gvt-nat-s_8xb2-160k_ade20k-512x512
    In Collection: GVT UperNet
    Config: configs/upernet/upernet_gvt-nat-s_8xb2-160k_ade20k-512x512.py
  - Name: upernet_gvt-nat-t_8xb2-160k_ade20k-512x512
    In Collection: GVT UperNet
    Config: configs/upernet/upernet_gvt-nat-t_8xb2-160k_ade20k-512x512.py
  - Name: upernet_gvt-nat-t_8xb2-160k_ade20k-512x512_slide
    In Collection: GVT UperNet
    Config: configs/upernet/upernet_gvt-nat-t_8xb2-160k_ade20k-512x512_slide.py
  - Name: upernet_swin-t_8xb2-160k_ade20k-512x512
    In Collection: GVT UperNet
    Config: configs/upernet/upernet_swin-t_8xb2-160k_ade20k-512x512.py
  - Name: upernet-lite_gvt-nat-nano_8xb2-160k_ade20k-512x512
    In Collection: GVT UperNet
    Config: configs/upernet/upernet-lite_gvt-nat-nano_8xb2-160k_ade20k-512x512.py
  - Name: upernet-lite_swin-t_8xb2-160k_ade20k-512x512
    In Collection: GVT UperNet
    Config: configs/upernet/upernet-lite_swin-t_8xb2-160k_ade20k-512x512.py
