custom_imports = dict(imports=['mmgvt'])
runner_type = 'GVTRunner'  # the toolboxes' own scripts honour it too
amp = 'auto'  # mixed precision on a GPU, and float32 on a CPU; False, or --no-amp, gives float32 everywhere

env_cfg = dict(mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0), dist_cfg=dict(backend='nccl'))
log_level = 'INFO'
load_from = None
resume = False
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
