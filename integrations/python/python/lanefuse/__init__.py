"""Flash attention and fused optimisers for PyTorch on AMD GPUs.

If transformers is installed, importing this package also registers `attn_implementation="lanefuse"` with it.
"""

from importlib.util import find_spec as _find_spec

from . import optim
from ._flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ._native import __version__
from ._sdpa import scaled_dot_product_attention
from ._transformers import register as _register

__all__ = [
    "__version__",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "optim",
    "scaled_dot_product_attention",
]

if _find_spec("transformers"):
    _register()
