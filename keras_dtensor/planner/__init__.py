"""Estimates and automatic sharding, from a traced step and never from names or values.

`model.py` estimates the time and the memory of any plan, from the sums in `workload.py` and from
how the plan shares them out (`sharing.py`). Three searches make plans for it to judge:

- `sizing.py` lists the sizes of `HybridParallel`. For given sizes, `tensor.py` finds the
  tensor-parallel splits and `stages.py` the pipeline's cuts.
- `savings.py` lists the options that save memory, and `advice.py` what to do if none is enough.
- The solver lays out each weight by an integer linear program, like Alpa's intra-operator pass.
  `dataflow.py` follows the batch's rows and each value's lifetime, `folding.py` merges repeated
  blocks, `options.py` lists the ways to split each op, `costs.py` prices them, and `solving.py`
  picks one for each within the memory limit. `search.py` repeats that for each mesh and amount of
  activation checkpointing.
"""
