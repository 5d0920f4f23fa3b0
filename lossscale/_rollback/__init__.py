"""Finding, saving and restoring the variables that a forward pass writes.

A traced forward pass is read from its graph (`traced`). In eager code, the first step finds the variables
(`discovery`), and later steps observe those alone (`watch`). `rollback` chooses the values to restore.
`metrics` restores the metrics of a traced `fit`.
"""
