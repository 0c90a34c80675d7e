"""`fullbore.Engine`: a user's torch.nn.Module on the C++ engine.

Every rank runs the model's own forward on each microbatch, but computes no block. A block's outputs are
*handles*, which have a shape and a type and no data, and what the forward does with them is written down as a
*trace*. The trace is cut into the engine's blocks, and the executor has each one *replayed* on its rank.
"""
