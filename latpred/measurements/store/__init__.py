"""The user's own measurements on disk, and finding those of one query.

`lookup` runs in every prediction, so this file imports nothing, and `lookup`, `index`, `keys` and
`batch_files` do not import pandas.
"""
