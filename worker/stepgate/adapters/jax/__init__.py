"""The JAX adapter, behind `stepgate.watch`.

The `watcher` calls the script's compiled step and checks what it returns. The step's jaxpr, made
flat by `program`, tells `layout` which results are the state and the loss, and `replay` runs it
one primitive at a time.
"""
