# No model here has been trained to the end, so none lists results or weights.
Collections:
  - Name: GVT distillation
    Paper: {Title: Group Vision Transformer}
Models:
  - Name: distill_gvt-nat-t_20k_own-images
    In Collection: GVT distillation
    Config: configs/distill/distill_gvt-nat-t_20k_own-images.py
  - Name: distill_gvt-nat-t_8xb128-125k_in1k
    In Collection: GVT distillation
    Config: configs/distill/distill_gvt-nat-t_8xb128-125k_in1k.py
