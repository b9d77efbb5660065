"""Every change to a graph that keeps its function. Each is one file, and one line below."""

from autotune.rewrites.base import REWRITES, Rewrite, Stage, register, rewrites_of
from autotune.rewrites.centre_keys import CentreKeys
from autotune.rewrites.draft import Draft
from autotune.rewrites.fold_attention_biases import FoldAttentionBiases
from autotune.rewrites.fold_attention_scales import FoldAttentionScales
from autotune.rewrites.fold_batch_norms import FoldBatchNorms
from autotune.rewrites.fold_constants import FoldConstants
from autotune.rewrites.lowering.passes import Lower
from autotune.rewrites.merge_products import MergeProducts
from autotune.rewrites.move_key_scales import MoveKeyScales
from autotune.rewrites.multiply_long_kernels import MultiplyLongKernels
from autotune.rewrites.multiply_patches import MultiplyPatches
from autotune.rewrites.multiply_windows import MULTIPLY_WINDOWS
from autotune.rewrites.rescale import RESCALE
from autotune.rewrites.split_gemms import SplitGemms
from autotune.rewrites.split_projections import SplitProjections

__all__ = ["REWRITES", "Draft", "Rewrite", "Stage", "register", "rewrites_of"]

register(FoldConstants())
register(SplitGemms())
register(FoldBatchNorms())
register(MultiplyPatches())
register(MultiplyLongKernels())
register(SplitProjections())
register(FoldAttentionScales())
register(CentreKeys())
register(FoldAttentionBiases())
register(RESCALE)
register(MoveKeyScales())
register(MergeProducts())
register(MULTIPLY_WINDOWS)
register(Lower())
