"""The only functions that an entry may name. A plan that calls another is made anew at each start."""

import operator

import torch

from pipetrain.codegen import microbatch_weight as weights
from pipetrain.compiler.parallel.packing import counted, host, masks, reach, tokens
from pipetrain.compiler.passes import strides
from pipetrain.compiler.passes.cpu import matmuls
from pipetrain.distributed import collectives
from pipetrain.ir import cpu, nf4

FUNCTIONS = (
    *(operator.getitem, torch.eq, torch.ne),
    *(strides.with_strides, strides.dense_rows, matmuls.widened_grouped_mm, cpu.onednn_linear, nf4.dequantize_nf4),
    *(collectives.wait, collectives.own_part),
    *(weights.count, weights.guarded, weights.labels_counted, weights.picked),
    # What the host runs to leave padding and uncounted rows out.
    *(host._traced, host._in_turn, counted._count, counted._pack, counted._counted, counted._placed),
    *(tokens._count, tokens._pack, tokens._kept, tokens._padding, tokens._require),
    *(masks._pattern, masks._hides_padding, masks._shows_a_key, masks._are_whole),
    *(reach._passing, reach._spread, reach._grid_of, reach._apply, reach._either, reach._if_any, reach._is_clear),
)
