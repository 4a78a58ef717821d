"""MLP blocks, found by their structure and run as fused kernels.

Once for each `forward`, `dataflow` turns it into a graph, `patterns` finds the sites that have a block's shape, and
`program` lays both out for running. At each call, `members` sees whether a site can be fused just now, and `fusion`
fuses it. `module` is the class that does all this in the place of the original `forward`. In inference, `whole`
is a shorter way for a module that is one block and nothing else.
"""
