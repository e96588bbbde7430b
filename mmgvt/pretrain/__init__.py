"""Makes weights for a GVT from a pretrained model, by inheriting and by distillation."""
